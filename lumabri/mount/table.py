"""The private folder through which the shim learns about a model. preload/table.c reads it."""

import os
import shutil
import stat
import struct
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from lumabri.disk import locked
from lumabri.store.mirror import Mirror
from lumabri.store.sparse import is_in_use
from lumabri.v1.maintainer_pb2 import ReadRangeRequest

_MAGIC = b"LUMOUNT2"
_HEADER = struct.Struct("=8s3Q")  # magic, closed, time, file count
_FILE = struct.Struct("=6Q")
_INODE = struct.Struct("=4Q")


@contextmanager
def private_folder(mirror: Mirror) -> Iterator[Path]:
    """Make the folder, with all but the two tables in it, and clear away those of killed runs.

    It has a random name inside the mirror. So if the mirror is removed and made anew, a program
    that outlived its proxy has no path by which to read the new holes under the old marks.
    """
    with ExitStack() as stack:
        parent = mirror.folder / "mounts"
        with locked(parent):
            for stale in parent.iterdir():
                if not is_in_use(stale):
                    _remove(stale)
            folder = Path(tempfile.mkdtemp(dir=parent)).absolute()
            stack.enter_context(locked(folder))
        try:
            (folder / "present").symlink_to((mirror.folder / "present").absolute())
            _make_handles(folder, len(mirror.sizes))
            (folder / "data").mkdir()
            for number, file in enumerate(mirror.sizes):
                data_link(folder, number).symlink_to(mirror.path(file).absolute())
            yield folder
        finally:
            with locked(parent):
                _remove(folder)


def _make_handles(folder: Path, count: int) -> None:
    """A handle must not look empty, or a static program that measures it would never try to read.

    On btrfs a directory has a size once it has an entry. On XFS a new one ends at 0 regardless,
    so there the handles go to tmpfs, which refuses to say where a directory ends.
    """
    if _ends_at_zero(folder):
        (folder / "handles").symlink_to(tempfile.mkdtemp(prefix="lumabri-", dir="/dev/shm"))
    for number in range(count):
        (folder / f"handles/{number}").mkdir(parents=True)
        (folder / f"handles/{number}/incomplete").touch()


def _ends_at_zero(folder: Path) -> bool:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        return os.lseek(descriptor, 0, os.SEEK_END) == 0
    except OSError:
        return False
    finally:
        os.close(descriptor)


def data_link(folder: Path, number: int) -> Path:
    return folder / f"data/{number}"


@contextmanager
def published(folder: Path, mirror: Mirror, vroot: Path) -> Iterator[None]:
    """While this lasts, the shim takes the entries in `vroot` for the model's files."""
    count = len(mirror.sizes)
    files, requests, inodes = bytearray(), bytearray(), []
    requests_at = _HEADER.size + count * (_FILE.size + 3 * _INODE.size)
    for number, (file, size) in enumerate(mirror.sizes.items()):
        entry = (vroot / file).lstat()
        request = ReadRangeRequest(root=mirror.root, file=file, fill_only=True).SerializeToString()
        place = (requests_at + len(requests), len(request))
        first_block = mirror.manifest.first_block[file]
        files += _FILE.pack(size, entry.st_dev, entry.st_ino, *place, first_block)
        requests += request
        for inode in (entry, (folder / f"handles/{number}").stat(), mirror.path(file).stat()):
            inodes.append((inode.st_ino, inode.st_dev, stat.S_IFMT(inode.st_mode), number))
    header = _HEADER.pack(_MAGIC, False, int(time.time()), count)
    index = b"".join(_INODE.pack(*inode) for inode in sorted(inodes))
    (folder / "table").write_bytes(header + files + index + requests)
    try:
        yield
    finally:
        _withdraw(folder)


def _withdraw(folder: Path) -> None:
    """Tell programs that are still running that these inode numbers may soon be other files'."""
    with suppress(FileNotFoundError), (folder / "table").open("r+b") as table:
        os.pwrite(table.fileno(), b"\1", len(_MAGIC))


def _remove(folder: Path) -> None:
    _withdraw(folder)
    if (folder / "handles").is_symlink():
        shutil.rmtree((folder / "handles").readlink(), ignore_errors=True)
    shutil.rmtree(folder, ignore_errors=True)
