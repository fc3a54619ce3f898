"""The hash lists of files on this disk, kept so that a restart need not hash them again."""

import errno
import os
from contextlib import suppress
from pathlib import Path

from lumabri.disk import with_remedy, write_whole
from lumabri.trust.manifest import HASH_BYTES, digest


class HashMemos:
    """A memo starts with a digest that stops matching if either it or the file's stamp changes.

    A file goes by its real path.
    """

    def __init__(self, home: Path) -> None:
        self._folder = home / "hashes" / "v1"

    def recall(self, file: Path, stamp: bytes) -> bytes | None:
        """The file's hash list, if it has not been written to since it was hashed."""
        with suppress(OSError):
            memo = self._path(file).read_bytes()
            if memo[:HASH_BYTES] == digest(stamp + memo[HASH_BYTES:]):
                return memo[HASH_BYTES:]
        return None

    def last(self, file: Path) -> bytes | None:
        """What was last hashed at this path, whatever has happened there since."""
        with suppress(OSError):
            return self._path(file).read_bytes()[HASH_BYTES:]
        return None

    def keep(self, file: Path, stamp: bytes, hashes: bytes) -> None:
        """A home that cannot be written to keeps none, and only takes longer to start."""
        try:
            write_whole(self._path(file), [digest(stamp + hashes), hashes])
        except OSError as error:
            if error.errno not in (errno.EROFS, errno.EACCES):
                raise with_remedy(error, self._folder) from None

    def forget(self, file: Path) -> None:
        self._path(file).unlink(missing_ok=True)

    def _path(self, file: Path) -> Path:
        return self._folder / digest(os.fsencode(file)).hex()


def stamp_of(stat: os.stat_result) -> bytes:
    """Every write changes ctime, even one that puts mtime back."""
    return f"{stat.st_ino} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}\n".encode()
