"""How much of this machine's RAM a chatter or an executor may fill with weights."""

from contextlib import suppress
from pathlib import Path

import psutil

from lumabri.settings import Settings

_OWNER_SHARE = 0.25  # of all RAM, left to whoever owns the machine
_PROCESS_BYTES = 300_000_000  # the interpreter, and calls in flight
_CGROUPS = Path("/sys/fs/cgroup")


def spare_ram_bytes(settings: Settings) -> int:
    """The RAM for weights: `LUMABRI_RAM_GB`, or else what is free beyond the owner's share."""
    if settings.ram_bytes is not None:
        return settings.ram_bytes
    memory = psutil.virtual_memory()
    free_bytes = memory.available - int(_OWNER_SHARE * memory.total)
    # On a machine that is already short, a little is better than nothing.
    free_bytes = max(free_bytes - _PROCESS_BYTES, memory.available // 8)
    return max(0, min(free_bytes, *(limit - _PROCESS_BYTES for limit in _limits()), memory.total))


def _limits() -> list[int]:
    """The memory limits of this process's control group and its ancestors, as in a container."""
    limits = []
    with suppress(OSError):
        group = Path(Path("/proc/self/cgroup").read_text().rpartition("0::/")[2].strip())
        for folder in (group, *group.parents):
            with suppress(OSError, ValueError):
                limits.append(int((_CGROUPS / folder / "memory.max").read_text()))
    return limits
