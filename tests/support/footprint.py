"""What a process takes of RAM and disk, as the kernel counts it."""

import mmap
import os
import random
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from lumabri.limits import MIB

MEASURED = (
    sys.executable,
    "-Sc",
    "import os, sys; child = os.spawnvp(os.P_NOWAIT, sys.argv[1], sys.argv[1:]);"
    "_, status, usage = os.wait4(child, 0);"
    "print('\\npeak', usage.ru_maxrss, file=sys.stderr);"
    "sys.exit(os.waitstatus_to_exitcode(status))",
)
"""A prefix for a command. A child's peak starts at its parent's size, so this parent is tiny."""

_READ_BYTES, _DEPTHS = 4 * MIB, (1, 4, 16)


def reported_peak_bytes(stderr):
    """Of a command that ran under `MEASURED`."""
    return 1024 * int(stderr.rpartition("\npeak ")[2])


def peak_bytes(pid):
    """The largest resident set of a running process, mapped weights included."""
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


def disk_read_bytes(*pids):
    """What came from the disk itself, and not from the page cache."""
    return sum(psutil.Process(pid).io_counters().read_bytes for pid in pids)


def drop_unmapped(files):
    """Empty the page cache of whatever no process has mapped, as a lack of RAM would."""
    for file in files:
        with file.open("rb") as opened:
            os.fdatasync(opened)
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def disk_bandwidth_bytes_s(files, seconds=2.0):
    """The best of large direct reads at several queue depths. No block is read twice."""
    places = [(f, at) for f in files for at in range(0, f.stat().st_size, _READ_BYTES)]
    random.Random(0).shuffle(places)
    speeds = []
    for number, depth in enumerate(_DEPTHS):
        queue, started = iter(places[number :: len(_DEPTHS)]), time.perf_counter()
        with ThreadPoolExecutor(depth) as pool:
            sizes = pool.map(_read_until, [queue] * depth, [started + seconds] * depth)
            speeds.append(sum(sizes) / (time.perf_counter() - started))
    return max(speeds)


def _read_until(places, deadline):
    buffer, total = mmap.mmap(-1, _READ_BYTES, flags=mmap.MAP_PRIVATE), 0
    buffer.madvise(mmap.MADV_HUGEPAGE)  # so that a read is one piece for the device
    for file, offset in places:
        descriptor = os.open(file, os.O_RDONLY | os.O_DIRECT)
        try:
            total += os.preadv(descriptor, [buffer], offset)
        finally:
            os.close(descriptor)
        if time.perf_counter() > deadline:
            break
    return total
