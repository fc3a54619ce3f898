"""The packs that a home keeps: listing them, and removing those that nothing uses."""

import fcntl
import os
import re
import shutil
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from lumabri.disk import disk_errors
from lumabri.engine.pack.layout import DESCRIPTION_FILE, PACK_VERSION
from lumabri.engine.packing.provenance import Provenance, read_provenance
from lumabri.store.hash_memos import HashMemos

# Packing, updating and removing each work in a hidden folder beside the pack.
_WORK_FOLDER = re.compile(r"\.+(.+?)(?:\.(?:unfinished|new|old|removed))+")


@dataclass(frozen=True)
class StoredPack:
    """`folder` is where the pack is or will be, and `parts` are the folders that it has now."""

    folder: Path
    parts: tuple[Path, ...]
    disk_bytes: int
    is_whole: bool
    in_use: bool
    provenance: Provenance | None

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def quant(self) -> str:
        return self.name.rpartition("-")[2]


def stored_packs(home: Path) -> list[StoredPack]:
    """In order of name. An interrupted pack is listed too, since it takes room."""
    store, parts = home / "packs" / f"v{PACK_VERSION}", defaultdict(list)
    with disk_errors(store):
        for path in filter(Path.is_dir, store.glob("*")):
            if work := _WORK_FOLDER.fullmatch(path.name):
                parts[work[1]].append(path)
            elif not path.name.startswith("."):
                parts[path.name].append(path)
        return [_describe(store / name, tuple(parts[name])) for name in sorted(parts)]


def remove_pack(pack: StoredPack, home: Path) -> bool:
    """Returns false, and removes nothing, if any process reads or writes the pack."""
    with disk_errors(pack.folder), _alone_with(pack.parts) as is_alone:
        if not is_alone:
            return False
        for part in pack.parts:
            if part != pack.folder:
                _delete(part)
        if pack.folder.is_symlink():
            _delete(pack.folder)
        elif pack.folder in pack.parts and pack.folder.exists():
            for file in pack.folder.resolve().iterdir():
                HashMemos(home).forget(file)
            # It loses its name first, so that a crash leaves nothing that passes for a pack.
            _delete(pack.folder.rename(pack.folder.with_name(f".{pack.name}.removed")))
    return True


def _delete(folder: Path) -> None:
    """What a link leads to is its user's, and stays."""
    if folder.is_symlink():
        folder.unlink()
    elif folder.exists():
        shutil.rmtree(folder)


def _describe(folder: Path, parts: tuple[Path, ...]) -> StoredPack:
    with _alone_with(parts) as is_alone:
        in_use = not is_alone
    size_bytes = sum(size for part in parts for size in _allocated(part))
    is_whole = (folder / DESCRIPTION_FILE).is_file()
    return StoredPack(folder, parts, size_bytes, is_whole, in_use, read_provenance(folder))


def _allocated(folder: Path) -> Iterator[int]:
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(FileNotFoundError):
                yield Path(parent, name).lstat().st_blocks * 512


@contextmanager
def _alone_with(parts: tuple[Path, ...]) -> Iterator[bool]:
    """Keep others out, if none is in. A writer locks a folder, and a reader its first file.

    Another file may have been the first when a reader came, so the rest are tried too.
    """
    with ExitStack() as held:
        try:
            for part in parts:
                files = sorted(filter(Path.is_file, part.glob("[!.]*")))
                for path in (part, *files[:1]):
                    _lock(path, held)
                for path in files[1:]:
                    with ExitStack() as tried:
                        _lock(path, tried)
            is_alone = True
        except BlockingIOError:
            is_alone = False
        yield is_alone


def _lock(path: Path, stack: ExitStack) -> None:
    with suppress(FileNotFoundError):
        stack.callback(os.close, descriptor := os.open(path, os.O_RDONLY))
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
