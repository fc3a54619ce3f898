"""A model in an ordinary folder, which is only ever read."""

import fcntl
import os
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

from lumabri.disk import disk_errors
from lumabri.errors import LumabriError
from lumabri.machine import cache_in_huge_pages
from lumabri.store.blocks import block_hash, blocks_of, by_block, check_extent, cut_out
from lumabri.store.checksum_list import DAMAGE_MARK, Damaged, damage_to, is_stored, read_list
from lumabri.store.checksums import FirstUse, block_checksum, checksum, matches_on_disk, read_block
from lumabri.store.copying import Copier, place_of
from lumabri.store.hash_memos import HashMemos, stamp_of
from lumabri.store.listing import list_files
from lumabri.store.mapping import Mappings
from lumabri.store.source import Extent
from lumabri.telemetry import Progress, no_progress
from lumabri.trust.manifest import BLOCK_BYTES, File, Manifest, digest

_HASH_STEP_BYTES = 256 * BLOCK_BYTES


class Folder:
    """A `Store` of the files as they were when it was made. Reading one that changed is an error.

    Nothing is hashed until `manifest`, `root` or `hashes` is asked for. Hash lists are then kept
    under `home`, and serve for as long as their file is unchanged.

    A block is checked against a pack's checksum list, or else against its file's hash list if it
    has one. That goes for a block that is read to be hashed too, so damage never gets a root.
    """

    def __init__(
        self, path: Path, home: Path, progress: Progress = no_progress, only: Collection[str] = ()
    ) -> None:
        self.path, self._home = path, home
        self._memos = HashMemos(home)
        self._progress = progress
        with disk_errors(path):
            self._real = list_files(path, home, only)
            stats = {name: real.stat() for name, real in self._real.items()}
        self.sizes = {name: stat.st_size for name, stat in stats.items()}
        self._stamps = {name: stamp_of(stat) for name, stat in stats.items()}
        self._hashes: dict[str, bytes | None] = {}
        self._manifest: Manifest | None = None
        self._mappings = Mappings(self._opened)
        self._copier = Copier(self._opened, self.sizes)
        self._first_use = FirstUse(self.sizes)
        self._damage: Damaged | None = None
        try:
            self._listed = read_list(path, home)
        except Damaged as damage:
            raise self._noted(damage) from None
        for file, listed in self._listed.items():
            if self.sizes.get(file) != listed.size:
                raise self._noted(damage_to(path, home, f"{file} is missing, or has another size"))
        self._hold = ExitStack()
        if self._listed and self._real:  # This lock tells `lumabri cache` that the pack is open.
            with suppress(OSError):  # Reading must not depend on a disk that has locks.
                first_file = self._hold.enter_context(self._real[min(self._real)].open("rb"))
                fcntl.flock(first_file, fcntl.LOCK_SH)

    @property
    def root(self) -> bytes:
        return self.manifest.root

    @property
    def manifest(self) -> Manifest:
        if self._manifest is None:
            self._hash_what_is_new()
            self._manifest = Manifest(
                File(name, size, digest(self._known_hashes(name) or b""))
                for name, size in self.sizes.items()
            )
        return self._manifest

    def hashes(self, file: str) -> bytes:
        """The file's hash list."""
        check_extent(Extent(file, 0, 0), self.manifest.sizes)
        return self._known_hashes(file) or b""

    def read(self, extent: Extent) -> bytes:
        check_extent(extent, self.sizes)
        return cut_out(extent, self._sound_blocks(extent.file, blocks_of(extent)))

    def has(self, extent: Extent) -> bool:
        check_extent(extent, self.sizes)
        return True

    def fetch(self, *extents: Extent) -> None:
        for extent in extents:
            check_extent(extent, self.sizes)

    def check(self, *extents: Extent) -> None:
        self.fetch(*extents)
        self._first_use.check((e for e in extents if self._can_check(e.file)), self._check_blocks)

    def map(self, extent: Extent) -> memoryview:
        self.check(extent)
        self._check_unchanged(extent.file)
        return self._mappings.view(extent)

    def copy(self, extent: Extent, buffer: memoryview, *, direct: bool) -> memoryview:
        check_extent(extent, self.sizes)
        view = place_of(extent, buffer)
        read = partial(self._copier.copy, extent, buffer, direct, self._is_sound)
        is_well = self._first_use.copy(extent, read) if self._can_check(extent.file) else read([])
        self._check_unchanged(extent.file)
        if not is_well:
            view[:] = self.read(extent)  # This finds what is wrong, and names it.
        return view

    def anticipate(self, extent: Extent) -> None:
        self._mappings.anticipate(extent)

    def release(self, extent: Extent) -> None:
        self._mappings.release(extent)

    def close(self) -> None:
        self._mappings.close()
        self._copier.close()
        self._hold.close()

    def check_unchanged(self, *files: str) -> None:
        """Also raises any damage that a read has found, in whichever file."""
        for file in files:
            self._check_unchanged(file)
        if self._damage:
            raise self._damage

    def _check_unchanged(self, file: str) -> None:
        with disk_errors(self._real[file]):
            self._check_stamp(file, self._real[file].stat())

    def _can_check(self, file: str) -> bool:
        return file in self._listed or self._known_hashes(file) is not None

    def _check_blocks(self, file: str, blocks: range) -> None:
        if file in self._listed:
            checksums = self._listed[file].checksums
            with self._opened(file) as opened:
                # What is checked is about to be mapped, and this is its first read.
                cache_in_huge_pages(opened, blocks.start * BLOCK_BYTES, len(blocks) * BLOCK_BYTES)
                if all(matches_on_disk(opened, n, block_checksum(checksums, n)) for n in blocks):
                    return
        for _ in self._sound_blocks(file, blocks):
            pass

    def _sound_blocks(self, file: str, blocks: range) -> Iterator[bytes]:
        with self._opened(file) as descriptor:
            for block in blocks:
                data = read_block(descriptor, block)
                if not self._is_sound(file, block, data):
                    self._check_stamp(file, os.fstat(descriptor))  # A write is not damage.
                    raise self._noted(self._damage_at(file, block))
                yield data

    def _is_sound(self, file: str, block: int, data: bytes | memoryview) -> bool:
        if file in self._listed:
            return checksum(data) == block_checksum(self._listed[file].checksums, block)
        if hashes := self._known_hashes(file):
            return digest(data) == block_hash(hashes, block)
        return len(data) == min(BLOCK_BYTES, self.sizes[file] - block * BLOCK_BYTES)

    def _damage_at(self, file: str, block: int) -> Damaged:
        if file in self._listed:
            return damage_to(self.path, self._home, f"MiB {block} of {file} has changed")
        return Damaged(f"MiB {block} of {file} is damaged on disk; restore the file from a copy")

    def _noted(self, damage: Damaged) -> Damaged:
        self._damage = damage
        if is_stored(self.path, self._home):
            with suppress(OSError):
                (self.path / DAMAGE_MARK).touch()
        return damage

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
        if stamp_of(stat) != self._stamps[file]:
            raise LumabriError(
                f"{file} changed on disk while in use; restart to use it as it is now"
            )

    def _hash_what_is_new(self) -> None:
        new = [file for file in self.sizes if self._known_hashes(file) is None]
        done, total = 0, sum(self.sizes[file] for file in new)
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            for file in new:
                hashes: list[bytes] = []
                for start in range(0, self.sizes[file], _HASH_STEP_BYTES):
                    step = Extent(file, start, min(_HASH_STEP_BYTES, self.sizes[file] - start))
                    hashes += pool.map(lambda block: digest(self.read(block)), by_block(step))
                    done += step.size
                    self._progress("Hashing the model", done, total)
                self._hashes[file] = joined = b"".join(hashes)
                self._memos.keep(self._real[file], self._stamps[file], joined)

    def _known_hashes(self, file: str) -> bytes | None:
        if file not in self._hashes:
            self._hashes.setdefault(file, self._memos.recall(self._real[file], self._stamps[file]))
        return self._hashes[file]
