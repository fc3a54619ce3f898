"""Writing to disk so that a crash, a neighbour or a full disk does no harm."""

import errno
import fcntl
import logging
import os
import secrets
import stat
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import BinaryIO

from lumabri.errors import BadInput, LumabriError
from lumabri.telemetry import Notice

_OTHERS = stat.S_IRWXG | stat.S_IRWXO
_left_open = Notice(logging.getLogger(__name__))
_PROBE_BYTES = 1 << 25  # APFS fills in a smaller hole.

_REMEDIES = {
    errno.EACCES: "check it and its permissions",
    errno.EPERM: "it is another user's, or its file system cannot do this; choose another place",
    errno.EROFS: "choose a place that can be written to; LUMABRI_HOME moves all that Lumabri keeps",
    errno.EEXIST: "a file is in the way; move it, or choose another place",
    errno.ENOTDIR: "a part of that path is a file; move it, or choose another place",
    errno.ENOENT: "check the path, and that its disk is mounted",
    errno.ELOOP: "mend the symbolic links in that path",
    errno.ENAMETOOLONG: "choose a shorter name",
    errno.EMFILE: "raise `ulimit -n`",
    errno.EIO: "check the disk",
    errno.EFBIG: "its file system takes no file this large; use another disk",
    errno.ENOLCK: "its file system has no locks; use a local disk",
    errno.EOPNOTSUPP: "its file system cannot do this; use another disk",
}


def disk_full(path: Path) -> LumabriError:
    return LumabriError(f"the disk that holds {path} is full; free some space (see lumabri cache)")


def with_remedy(error: OSError, path: Path) -> LumabriError:
    """The system's complaint about `path`, or about a file in it."""
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return disk_full(path)
    remedy = _REMEDIES.get(error.errno or 0, "check it")
    return LumabriError(f"cannot use {error.filename or path}: {error.strerror}; {remedy}")


@contextmanager
def disk_errors(path: Path) -> Iterator[None]:
    """Turn the system's complaints about `path` into errors that name a remedy."""
    try:
        yield
    except OSError as error:
        raise with_remedy(error, path) from None


def read_stream(stream: BinaryIO, name: str, limit_bytes: int, remedy: str) -> bytes:
    """All of a stream that a user named. One that is too long is refused before it fills memory."""
    data = stream.read(limit_bytes + 1)
    if len(data) > limit_bytes:
        raise BadInput(f"{name} is over {limit_bytes >> 20} MiB; {remedy}")
    return data


def read_file(path: Path, limit_bytes: int, remedy: str) -> bytes:
    """The same for a file, which may be a pipe or a device, and so have no size to ask for."""
    with path.open("rb") as file:
        return read_stream(file, str(path), limit_bytes, remedy)


def keep_copy(path: Path) -> Path:
    """Copy a small private file that is about to be replaced, to `NAME.1.EXT` or the next free."""
    names = (path.with_name(f"{path.stem}.{number}{path.suffix}") for number in count(1))
    copy = next(name for name in names if not os.path.lexists(name))
    write_whole(copy, path.read_bytes(), mode=0o600)
    return copy


def write_whole(
    path: Path,
    data: bytes | Iterable[bytes | memoryview],
    *,
    mode: int = 0o644,
    overwrite: bool = True,
    draft: Path | None = None,
) -> None:
    """Write a file that others see whole or not at all, even after a crash.

    A crash leaves a draft. A lone writer of large files names it, so that the next call reuses it.
    Without `overwrite`, it takes the folder's lock, so the caller must not hold that.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = draft or path.with_name(f".draft-{secrets.token_hex(8)}")
    draft.unlink(missing_ok=True)
    try:
        with os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.writelines([data] if isinstance(data, bytes | bytearray) else data)
            file.flush()
            os.fsync(file.fileno())
        (os.replace if overwrite else _move_to_new)(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def _move_to_new(draft: Path, path: Path) -> None:
    """Raise `FileExistsError` rather than replace. A hard link would do, but exFAT has none."""
    with locked(path.parent):
        if os.path.lexists(path):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), str(path))
        draft.rename(path)


def has_sparse_files(folder: Path) -> bool:
    """Whether a file in this folder, which is made, takes no space where nothing is written."""
    with disk_errors(folder):
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as probe:
            try:
                probe.truncate(_PROBE_BYTES)
            except OSError as error:
                if error.errno == errno.ENOSPC:  # A hole would have needed no space.
                    return False
                raise
            return os.fstat(probe.fileno()).st_blocks * 512 < _PROBE_BYTES


def make_private(path: Path) -> None:
    """Shut other users out of a file, or of a folder and so of all in it. A missing folder is made.

    What belongs to someone else or to everyone, as /tmp does, is not ours to close.
    """
    with disk_errors(path):
        if not path.exists():
            path.mkdir(0o700, parents=True, exist_ok=True)
        status = path.stat()
    if not status.st_mode & _OTHERS:
        return
    if status.st_uid == os.geteuid() and not status.st_mode & stat.S_ISVTX:
        with suppress(OSError):  # The disk may be read-only, or have no modes.
            path.chmod(stat.S_IMODE(status.st_mode) & ~_OTHERS)
    if path.stat().st_mode & _OTHERS:
        _left_open.say(f"other users can read {path}; keep it in a place that is yours alone")


@contextmanager
def locked(folder: Path) -> Iterator[int]:
    """Make the folder, exclude every other thread and process that locks it, and yield it open."""
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield descriptor
    finally:
        os.close(descriptor)
