"""Holding a command's memory down from outside it, page cache included, with a control group."""

import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

_VERSION_1 = Path("/sys/fs/cgroup/memory")


@contextmanager
def memory_limit(size_bytes):
    """Yields a prefix for commands. Exits, and says why, if this machine allows no such limit."""
    with (_child_group if _VERSION_1.is_dir() else _systemd_scope)(size_bytes) as prefix:
        asking = "from lumabri import machine; print(machine.available_ram_bytes())"
        answer = subprocess.run([*prefix, sys.executable, "-c", asking], stdout=subprocess.PIPE)
        if answer.returncode or int(answer.stdout) > size_bytes:
            raise SystemExit("cannot limit memory here; systemd must delegate it to your user")
        yield prefix


@contextmanager
def _child_group(size_bytes):
    """Version 1 lets a group with processes have children, so this one stays beneath our own."""
    lines = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    own = next(path for _, controllers, path in lines if "memory" in controllers.split(","))
    group = _VERSION_1 / own.lstrip("/") / f"lumabri-{os.getpid()}"
    try:
        group.mkdir()
    except OSError as error:
        raise SystemExit(f"cannot limit memory here: {error}; run as root") from None
    try:
        (group / "memory.limit_in_bytes").write_text(str(size_bytes))
        (group / "memory.swappiness").write_text("0")
        yield "sh", "-ec", 'echo $$ > "$0"; exec "$@"', str(group / "cgroup.procs")
    finally:
        group.rmdir()


@contextmanager
def _systemd_scope(size_bytes):
    """Version 2 does not, so its manager is asked for a group."""
    limits = f"--property=MemoryMax={size_bytes}", "--property=MemorySwapMax=0"
    yield "env", "systemd-run", *["--user"] * bool(os.getuid()), "--scope", "--quiet", *limits
