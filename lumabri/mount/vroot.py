"""The folder that a program sees: an entry for each model file, among the program's side files."""

import fcntl
import os
import stat
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path

from lumabri.errors import BadInput
from lumabri.settings import Settings

# Nobody could connect to a socket with this mode, so one that has it is ours.
_ENTRY_MODE = stat.S_IFSOCK | 0o444


@contextmanager
def claimed_vroot(settings: Settings, root: bytes) -> Iterator[Path]:
    """A folder that no other run is using.

    By default it is the same one each time, so that an engine finds its side files again.
    """
    usual = settings.home / "mounts" / root.hex()[:16]
    spares = (usual.with_suffix(f".{number}") if number else usual for number in count())
    for folder in [settings.vroot] if settings.vroot else spares:
        folder.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            descriptor = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                continue
            yield folder.absolute()
            return
    raise BadInput(f"another run is using {settings.vroot}; choose another --vroot, or give none")


@contextmanager
def entries(vroot: Path, targets: Mapping[str, Path | None]) -> Iterator[None]:
    """Give each file its name: a link to its target, or else a socket, which nothing can open."""
    for file in targets:
        if os.path.lexists(vroot / file) and not _is_entry(vroot / file):
            raise BadInput(
                f"{vroot / file} has the name of a model file; move it, or choose another --vroot"
            )
    folders = {vroot / parent for file in targets for parent in Path(file).parents}
    new_folders = sorted(folder for folder in folders if not folder.exists())
    try:
        for folder in new_folders:
            folder.mkdir()
        for file, target in targets.items():
            (vroot / file).unlink(missing_ok=True)  # A run that was killed may have left it.
            if target:
                (vroot / file).symlink_to(target)
            else:
                os.mknod(vroot / file, _ENTRY_MODE)
                (vroot / file).chmod(_ENTRY_MODE)  # The umask may have changed it.
        yield
    finally:
        for file in targets:
            if _is_entry(vroot / file):
                (vroot / file).unlink()
        for folder in reversed(new_folders):
            with suppress(OSError):  # A folder that holds side files stays.
                folder.rmdir()


def _is_entry(path: Path) -> bool:
    if path.is_symlink():
        return path.readlink().match("mounts/*/data/*")
    return path.is_socket() and path.stat().st_mode == _ENTRY_MODE
