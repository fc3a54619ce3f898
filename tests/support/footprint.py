"""What a process takes of RAM and disk, as the kernel counts it."""

import os
import random
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import cycle
from pathlib import Path

import psutil

from lumabri.limits import MIB
from lumabri.machine import huge_pages

MEASURED = (
    sys.executable,
    "-Sc",
    "import os, sys; child = os.spawnvp(os.P_NOWAIT, sys.argv[1], sys.argv[1:]);"
    "_, status, usage = os.wait4(child, 0);"
    "print('\\npeak', usage.ru_maxrss, file=sys.stderr);"
    "sys.exit(os.waitstatus_to_exitcode(status))",
)
"""A prefix for a command. A child's peak starts at its parent's size, so this parent is tiny."""

_DEPTHS = 1, 4, 16


def reported_peak_bytes(stderr):
    """Of a command that ran under `MEASURED`."""
    return 1024 * int(stderr.rpartition("\npeak ")[2])


def peak_bytes(pid):
    """The largest resident set of a running process, mapped weights included."""
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


def weights_bytes(pid, files=".safetensors"):
    """The RAM behind mapped files with such a name, and behind `huge_pages`."""
    areas = re.split(r"\n(?=[0-9a-f]+-)", Path(f"/proc/{pid}/smaps").read_text())
    return sum(
        1024 * int(re.search(r"\nRss:\s*(\d+)", area)[1])
        for area in areas
        if files in area.partition("\n")[0] or re.search(r"VmFlags:.* wr .* dd ", area)
    )


def disk_read_bytes(*pids):
    """What came from the disk itself, and not from the page cache."""
    return sum(psutil.Process(pid).io_counters().read_bytes for pid in pids)


def drop_unmapped(files):
    """Empty the page cache of whatever no process has mapped, as a lack of RAM would."""
    for file in files:
        with file.open("rb") as opened:
            os.fdatasync(opened)
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def disk_bytes_s(files, size_bytes, seconds=0.5):
    """The best speed of direct reads of this size, at random places and several queue depths."""
    places = [(f, at) for f in files for at in range(0, f.stat().st_size - size_bytes, size_bytes)]
    random.Random(0).shuffle(places)
    queue, speeds = cycle(places), []
    for depth in _DEPTHS:
        buffers = [huge_pages(size_bytes + -size_bytes % (2 * MIB)) for _ in range(depth)]
        for buffer in buffers:
            buffer.write(bytes(size_bytes))  # Faults are not the disk's doing.
        started = time.perf_counter()
        read = partial(_read_until, queue, started + seconds)
        with ThreadPoolExecutor(depth) as pool:
            total_bytes = sum(pool.map(read, (memoryview(b)[:size_bytes] for b in buffers)))
        speeds.append(total_bytes / (time.perf_counter() - started))
    return max(speeds)


def _read_until(places, deadline, buffer):
    total_bytes = 0
    while time.perf_counter() < deadline:
        file, offset = next(places)
        descriptor = os.open(file, os.O_RDONLY | os.O_DIRECT)
        try:
            total_bytes += os.preadv(descriptor, [buffer], offset)
        finally:
            os.close(descriptor)
    return total_bytes
