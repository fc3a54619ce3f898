"""All that differs between systems: cores and memory, the network, files, and processes.

Each job has a form for Linux, and one for macOS, which the tests run on Linux too. Two things have
only the first, and are never reached elsewhere: `mount/`, and the counters in `rpc/sockets.py`.
"""

import ctypes
import fcntl
import mmap
import os
import resource
import select
import socket
import struct
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from lumabri.settings import Settings

IS_LINUX = sys.platform == "linux"
HUGE_PAGE_BYTES = 2 << 20

_LIBC = ctypes.CDLL(None)
_MADV_POPULATE_READ = 22  # from <linux/mman.h>
_ROOT = Path("/")
_OWNER_SHARE = 0.25  # of all RAM, left to whoever owns the machine
_LAST_SHARE = 0.05  # and the part of it that stays free whatever the settings say
PROCESS_BYTES = 300_000_000  # the interpreter and its libraries
_MEMORY_POLL_S = 0.01
_M_ARENA_MAX = -8  # from glibc's malloc.h
_F_NOCACHE, _F_PUNCHHOLE = 48, 99  # from macOS's fcntl.h
_OPEN_MAX = 10_240  # from macOS's syslimits.h

_range_locks: dict[int, tuple[int, range]] = {}  # Each descriptor's inode, and what it has locked.
_range_locks_guard = threading.Lock()


class InterfaceAddress(NamedTuple):
    host: str
    has_default_route: bool


# Cores and memory


def usable_cores() -> int:
    """The physical cores that this process may run on, capped by its control group's quota.

    A second thread on one core gains nothing, and threads past a quota get everybody throttled.
    """
    if not IS_LINUX:
        return psutil.cpu_count(logical=False) or 1
    cpus = os.sched_getaffinity(0)
    cores = len(cpus)
    with suppress(OSError):
        topology = (_ROOT / f"sys/devices/system/cpu/cpu{cpu}/topology" for cpu in cpus)
        cores = len({(folder / "thread_siblings_list").read_text() for folder in topology})
    for group in _control_groups("cpu"):
        version_2 = _numbers(group, "cpu.max")
        quota = version_2 or _numbers(group, "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if quota:
            quota_us, period_us = quota
            cores = min(cores, quota_us // period_us)
    return max(1, cores)


def spare_ram_bytes(settings: Settings) -> int:
    """The RAM that may be filled: `LUMABRI_RAM_GB`, or what is free beyond the owner's share."""
    if settings.ram_bytes is not None:
        return settings.ram_bytes
    memory = psutil.virtual_memory()
    free_bytes = memory.available - int(_OWNER_SHARE * memory.total)
    # On a machine that is already short, a little is better than nothing.
    return min(max(free_bytes - PROCESS_BYTES, memory.available // 8), available_ram_bytes())


def ram_headroom_bytes() -> int:
    """How much more may be filled before the machine is about to run out. It can be negative."""
    memory = psutil.virtual_memory()
    return int(memory.available - _LAST_SHARE * memory.total)


def available_ram_bytes() -> int:
    """The most that the page cache could keep for this process, which counts the owner's share.

    Past `memory.high` a process is throttled rather than killed, which is as much to be avoided.
    """
    available_bytes = psutil.virtual_memory().available
    for group in _control_groups("memory"):
        for file in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            for limit_bytes in _numbers(group, file):
                available_bytes = min(available_bytes, limit_bytes - PROCESS_BYTES)
    return max(0, available_bytes)


def huge_pages(size: int) -> mmap.mmap:
    """Memory for weights, which takes RAM only as it is written to, and is not in core dumps.

    In huge pages a direct read is a piece or two for the disk, and in small ones it is hundreds.
    """
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    if IS_LINUX:
        memory.madvise(mmap.MADV_DONTDUMP)
        with suppress(OSError):  # A kernel may be built without them.
            memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def cache_in_huge_pages(descriptor: int, offset: int, size: int) -> None:
    """Read what the page cache lacks of this part of a file in huge pages, where the system can.

    Any mapping of the file then uses them as they are, so they take no second copy. An ordinary
    read would bring small pages. A failure is left for such a read to find.
    """
    start = offset - offset % HUGE_PAGE_BYTES
    stop = min(offset + size + -(offset + size) % HUGE_PAGE_BYTES, os.fstat(descriptor).st_size)
    if not IS_LINUX or start >= stop:
        return
    with (
        suppress(OSError, ValueError),
        mmap.mmap(descriptor, stop - start, access=mmap.ACCESS_COPY, offset=start) as view,
    ):
        view.madvise(mmap.MADV_HUGEPAGE)
        view.madvise(mmap.MADV_RANDOM)  # This stops it from reading further ahead.
        address = ctypes.addressof(ctypes.c_char.from_buffer(view))
        for page in range(address, address + len(view), HUGE_PAGE_BYTES):
            # Unlike `view.madvise`, this lets other threads run while the disk works.
            _LIBC.madvise(ctypes.c_void_p(page), ctypes.c_size_t(1), _MADV_POPULATE_READ)


def keep_two_heaps() -> None:
    """glibc gives threads up to eight heaps a core, each of which stays as large as it has been."""
    if "MALLOC_ARENA_MAX" not in os.environ and hasattr(_LIBC, "mallopt"):
        _LIBC.mallopt(_M_ARENA_MAX, 2)


def clear_pages(memory: mmap.mmap, offset: int, size: int) -> None:
    """Give the RAM of these pages back. The mapping is anonymous, and they then read as zeros."""
    if IS_LINUX:
        memory.madvise(mmap.MADV_DONTNEED, offset, size)
    else:  # A page keeps what it holds until the system wants it.
        memory[offset : offset + size] = bytes(size)
        memory.madvise(mmap.MADV_FREE, offset, size)


def fence_advice() -> tuple[int, int] | None:
    """The advice that makes a range of a mapping an area of its own, and that which undoes it."""
    return (mmap.MADV_DONTDUMP, mmap.MADV_DODUMP) if IS_LINUX else None


# The network


def interface_addresses() -> list[InterfaceAddress]:
    """The addresses of the interfaces that are up, from the kernel's tables. Nothing is sent."""
    up = {interface for interface, state in psutil.net_if_stats().items() if state.isup}
    if IS_LINUX:
        routes = [line.split() for line in (_ROOT / "proc/net/route").read_text().splitlines()]
        gateways = {name for name, destination, *_ in routes if destination == "00000000"}
    else:  # Ethernet and Wi-Fi have such names, and tunnels and virtual machines' bridges do not.
        gateways = {name for name in up if name.startswith("en")}
    return [
        InterfaceAddress(entry.address, interface in gateways)
        for interface, entries in psutil.net_if_addrs().items()
        for entry in entries
        if interface in up
    ]


def allow_many_connections() -> None:
    """Each is a descriptor, and a shell's usual allowance of 1,024 is far below our own limits."""
    allowed, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    # macOS says that it has no limit, and refuses to set none.
    wanted = most if IS_LINUX else max(allowed, min(most, _OPEN_MAX))
    resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, most))


def drop_stalled_clients(listener: socket.socket, after_s: int) -> None:
    """Have the kernel end a connection whose client takes nothing for so long. Only Linux can."""
    if IS_LINUX:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * after_s)


def has_loopback_aliases() -> bool:
    """Whether all of 127.0.0.0/8 is this machine's. On macOS, only 127.0.0.1 is."""
    return IS_LINUX


def countable_descriptors() -> range:
    """The descriptors that may be sockets with Linux's TCP counters."""
    if not IS_LINUX:
        return range(0)
    status = (_ROOT / "proc/self/status").read_bytes()
    return range(int(status.partition(b"\nFDSize:")[2].split()[0]))


# Files


def sync_data(descriptor: int) -> None:
    (os.fdatasync if IS_LINUX else os.fsync)(descriptor)


def bypass_page_cache(descriptor: int) -> None:
    """Have reads go straight from the disk to their buffers, if the file system lets them.

    Each read's offset, and each buffer's address and size, must then be whole pages.
    """
    if not IS_LINUX:
        with suppress(OSError):
            fcntl.fcntl(descriptor, _F_NOCACHE, 1)
        return
    flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETFL, flags | os.O_DIRECT)
        os.preadv(descriptor, [mmap.mmap(-1, mmap.PAGESIZE)], mmap.PAGESIZE)
    except OSError:  # Some refuse the flag, and others the read.
        fcntl.fcntl(descriptor, fcntl.F_SETFL, flags)


def punch_hole(descriptor: int, offset: int, size: int) -> None:
    """Give back the disk under a range that begins on a page. The file is open as O_RDWR."""
    if IS_LINUX:
        with mmap.mmap(descriptor, 0) as data:
            data.madvise(mmap.MADV_REMOVE, offset, size)
    elif whole_size := size - size % mmap.PAGESIZE:  # macOS refuses a part of a block.
        fcntl.fcntl(descriptor, _F_PUNCHHOLE, struct.pack("IIqq", 0, 0, offset, whole_size))


def lock_range(descriptor: int, span: range) -> bool:
    """Take these bytes of a file for this descriptor, unless another has some. It never waits.

    Call `unlock_range` before closing it. Only on Linux does this keep other processes out too:
    POSIX's locks belong to a whole process, and on macOS they collide with `flock`.
    """
    if IS_LINUX:
        request = struct.pack("hhqqi4x", fcntl.F_WRLCK, os.SEEK_SET, span.start, len(span), 0)
        with suppress(BlockingIOError):
            fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, request)
            return True
        return False
    inode = os.fstat(descriptor).st_ino
    with _range_locks_guard:
        taken = (other for file, other in _range_locks.values() if file == inode)
        if any(other.start < span.stop and span.start < other.stop for other in taken):
            return False
        _range_locks[descriptor] = inode, span
        return True


def unlock_range(descriptor: int) -> None:
    """Linux's lock needs nothing, since it ends with its descriptor."""
    with _range_locks_guard:
        _range_locks.pop(descriptor, None)


# Processes


def command_line_address() -> int | None:
    """Where the words that `ps` shows of this process lie in its memory, back to back."""
    if IS_LINUX:
        return ctypes.c_void_p.in_dll(_LIBC, "program_invocation_name").value
    if not hasattr(_LIBC, "_NSGetArgv"):
        return None
    _LIBC._NSGetArgv.restype = ctypes.POINTER(ctypes.POINTER(ctypes.c_void_p))
    return int(_LIBC._NSGetArgv()[0][0])


def enforces_memory_limits() -> bool:
    """Whether a process can bound itself with RLIMIT_AS. On macOS, each begins with gigabytes."""
    return IS_LINUX


def watch_memory(process: subprocess.Popen[str], most_bytes: int) -> None:
    """Until the process writes something, kill it if it grows past a limit that it cannot set."""
    if enforces_memory_limits():
        return
    assert process.stdout
    output = select.poll()
    output.register(process.stdout, select.POLLIN)
    with suppress(psutil.Error):
        while not output.poll(1000 * _MEMORY_POLL_S):
            if psutil.Process(process.pid).memory_info().rss > most_bytes:
                process.kill()


# Linux's control groups


def _control_groups(controller: str) -> list[Path]:
    """The folders of this process's control group and of its ancestors, whose limits all apply.

    Version 2 has one tree, whose line names no controller, and version 1 a tree for each. Inside
    a container some of the folders may be missing, because its own group is mounted as the top.
    """
    folders: list[Path] = []
    with suppress(OSError):
        for line in (_ROOT / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                tree = _ROOT / "sys/fs/cgroup" / (controller if controllers else "")
                group = Path(path.lstrip("/"))
                folders += (tree / folder for folder in (group, *group.parents))
    return folders


def _numbers(group: Path, *files: str) -> list[int]:
    """The numbers in these files, or none if a file is missing or says "no limit" (max or -1)."""
    try:
        words = [word for file in files for word in (group / file).read_text().split()]
    except OSError:
        return []
    return [int(word) for word in words] if all(map(str.isdecimal, words)) else []
