"""A model in an ordinary folder, which is only ever read."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from lumabri.disk import disk_errors, write_whole
from lumabri.errors import LumabriError
from lumabri.store.blocks import by_block, check_extent
from lumabri.store.listing import list_files
from lumabri.store.mapping import Mappings
from lumabri.store.source import Extent
from lumabri.telemetry import Progress, no_progress
from lumabri.trust.manifest import BLOCK_BYTES, HASH_BYTES, File, Manifest, digest

_HASH_STEP_BYTES = 256 * BLOCK_BYTES


class Folder:
    """A `Store` of the files as they were when it was made. Reading one that changed is an error.

    Nothing is hashed until `manifest`, `root` or `hashes` is asked for. Hash lists are then kept
    under `home`, and serve for as long as their file is unchanged.
    """

    def __init__(self, path: Path, home: Path, progress: Progress = no_progress) -> None:
        self.path = path
        self._memo = home / "hashes" / "v1"
        self._progress = progress
        with disk_errors(path):
            self._real = list_files(path, home)
            stats = {name: real.stat() for name, real in self._real.items()}
        self.sizes = {name: stat.st_size for name, stat in stats.items()}
        self._stamps = {name: _stamp(stat) for name, stat in stats.items()}
        self._hashes: dict[str, bytes] = {}
        self._manifest: Manifest | None = None
        self._mappings = Mappings(self._opened)

    @property
    def root(self) -> bytes:
        return self.manifest.root

    @property
    def manifest(self) -> Manifest:
        if self._manifest is None:
            self._hash_what_is_new()
            self._manifest = Manifest(
                File(name, size, digest(self._hashes[name])) for name, size in self.sizes.items()
            )
        return self._manifest

    def hashes(self, file: str) -> bytes:
        """The file's hash list."""
        check_extent(Extent(file, 0, 0), self.manifest.sizes)
        return self._hashes[file]

    def read(self, extent: Extent) -> bytes:
        check_extent(extent, self.sizes)
        with self._opened(extent.file) as descriptor, open(descriptor, "rb", closefd=False) as file:
            file.seek(extent.offset)
            return file.read(extent.size)

    def fetch(self, *extents: Extent) -> None:
        for extent in extents:
            check_extent(extent, self.sizes)

    def map(self, extent: Extent) -> memoryview:
        check_extent(extent, self.sizes)
        self.check_unchanged(extent.file)
        return self._mappings.view(extent)

    def anticipate(self, extent: Extent) -> None:
        self._mappings.anticipate(extent)

    def release(self, extent: Extent) -> None:
        self._mappings.release(extent)

    def close(self) -> None:
        self._mappings.close()

    def check_unchanged(self, *files: str) -> None:
        for file in files:
            with disk_errors(self._real[file]):
                self._check_stamp(file, self._real[file].stat())

    @contextmanager
    def _opened(self, file: str) -> Iterator[int]:
        """The stamp is checked last, so that it vouches for whatever was read meanwhile."""
        with disk_errors(self._real[file]):
            # O_NONBLOCK, or a pipe put in the file's place would hang us.
            descriptor = os.open(self._real[file], os.O_RDONLY | os.O_NONBLOCK)
            try:
                yield descriptor
            finally:
                stat = os.fstat(descriptor)
                os.close(descriptor)
                self._check_stamp(file, stat)

    def _check_stamp(self, file: str, stat: os.stat_result) -> None:
        if _stamp(stat) != self._stamps[file]:
            raise LumabriError(
                f"{file} changed on disk while in use; restart to use it as it is now"
            )

    def _hash_what_is_new(self) -> None:
        new = [file for file in self.sizes if not self._recall(file)]
        done, total = 0, sum(self.sizes[file] for file in new)
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            for file in new:
                hashes: list[bytes] = []
                for start in range(0, self.sizes[file], _HASH_STEP_BYTES):
                    step = Extent(file, start, min(_HASH_STEP_BYTES, self.sizes[file] - start))
                    hashes += pool.map(lambda block: digest(self.read(block)), by_block(step))
                    done += step.size
                    self._progress("Hashing the model", done, total)
                self._hashes[file] = b"".join(hashes)
                with disk_errors(self._memo):
                    write_whole(self._memo_path(file), self._seal(file, self._hashes[file]))

    def _recall(self, file: str) -> bool:
        with suppress(OSError):
            memo = self._memo_path(file).read_bytes()
            if memo == self._seal(file, memo[HASH_BYTES:]):
                self._hashes[file] = memo[HASH_BYTES:]
                return True
        return False

    def _seal(self, file: str, hashes: bytes) -> bytes:
        """A memo, whose leading digest stops matching if either it or the file changes."""
        return digest(self._stamps[file] + hashes) + hashes

    def _memo_path(self, file: str) -> Path:
        return self._memo / digest(os.fsencode(self._real[file])).hex()


def _stamp(stat: os.stat_result) -> bytes:
    """Every write changes ctime, even one that puts mtime back."""
    return f"{stat.st_ino} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}\n".encode()
