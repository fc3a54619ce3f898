"""Writing to disk so that a crash, a neighbour or a full disk does no harm."""

import errno
import fcntl
import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from lumabri.errors import LumabriError


def disk_full(path: Path) -> LumabriError:
    return LumabriError(
        f"the disk that holds {path} is full; free some space "
        "(see lumabri cache, and the packs in ~/.lumabri/packs or $LUMABRI_HOME/packs)"
    )


def with_remedy(error: OSError, path: Path) -> LumabriError:
    """The system's complaint about `path`, or about a file in it."""
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return disk_full(path)
    return LumabriError(
        f"cannot use {error.filename or path}: {error.strerror}; check it and its permissions"
    )


@contextmanager
def disk_errors(path: Path) -> Iterator[None]:
    """Turn the system's complaints about `path` into errors that name a remedy."""
    try:
        yield
    except OSError as error:
        raise with_remedy(error, path) from None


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
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = draft or path.with_name(f".draft-{secrets.token_hex(8)}")
    draft.unlink(missing_ok=True)
    try:
        with os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.writelines([data] if isinstance(data, bytes | bytearray) else data)
            file.flush()
            os.fsync(file.fileno())
        (os.replace if overwrite else os.link)(draft, path)
    finally:
        draft.unlink(missing_ok=True)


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
