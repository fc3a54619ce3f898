"""This machine's cores, memory, network interfaces and limits: all that differs between systems."""

import os
import resource
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from lumabri.settings import Settings

_ROOT = Path("/")
_OWNER_SHARE = 0.25  # of all RAM, left to whoever owns the machine
_PROCESS_BYTES = 300_000_000  # the interpreter and its libraries


class InterfaceAddress(NamedTuple):
    host: str
    has_default_route: bool


def usable_cores() -> int:
    """The physical cores that this process may run on, capped by its control group's quota.

    A second thread on one core gains nothing, and threads past a quota get everybody throttled.
    """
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
    """The RAM that may be filled: `LUMABRI_RAM_GB`, or else what is free beyond the owner's share.

    Past `memory.high` a process is throttled rather than killed, which is as much to be avoided.
    """
    if settings.ram_bytes is not None:
        return settings.ram_bytes
    memory = psutil.virtual_memory()
    free_bytes = memory.available - int(_OWNER_SHARE * memory.total)
    # On a machine that is already short, a little is better than nothing.
    spare_bytes = max(free_bytes - _PROCESS_BYTES, memory.available // 8)
    for group in _control_groups("memory"):
        for file in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            for limit_bytes in _numbers(group, file):
                spare_bytes = min(spare_bytes, limit_bytes - _PROCESS_BYTES)
    return max(0, spare_bytes)


def interface_addresses() -> list[InterfaceAddress]:
    """The addresses of the interfaces that are up, from the kernel's tables. Nothing is sent."""
    routes = [line.split() for line in (_ROOT / "proc/net/route").read_text().splitlines()]
    gateways = {interface for interface, destination, *_ in routes if destination == "00000000"}
    up = {interface for interface, state in psutil.net_if_stats().items() if state.isup}
    return [
        InterfaceAddress(entry.address, interface in gateways)
        for interface, entries in psutil.net_if_addrs().items()
        for entry in entries
        if interface in up
    ]


def allow_many_connections() -> None:
    """Each is a descriptor, and a shell's usual allowance of 1,024 is far below our own limits."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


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
