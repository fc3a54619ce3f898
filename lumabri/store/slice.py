"""A disk donor's share of a model: whole pieces of a mirror, within a quota."""

import os
from contextlib import suppress
from pathlib import Path

from lumabri.bitset import Bitset
from lumabri.errors import BadInput, Unavailable
from lumabri.limits import KIB
from lumabri.store.blocks import runs
from lumabri.store.cache import GB
from lumabri.store.mirror import Mirror
from lumabri.store.pieces import Pieces
from lumabri.store.source import Extent
from lumabri.trust.manifest import HASH_BYTES, Manifest

_PAGE_BYTES = 4 * KIB


class Slice:
    """The quota covers the whole mirror as `du` counts it. One thread fills, and any may read."""

    def __init__(self, mirror: Mirror, quota_bytes: int) -> None:
        self.mirror = mirror
        self.manifest = mirror.manifest
        self.pieces = Pieces(mirror.manifest)
        self._extents = [self.pieces.extents(piece) for piece in range(self.pieces.count)]
        self._costs = [sum(_on_disk(extent.size) for extent in piece) for piece in self._extents]
        self._overhead_bytes = _overhead_bytes(mirror.manifest)
        self._budget_bytes = quota_bytes - self._overhead_bytes
        if self._budget_bytes < max(self._costs):
            least_gb = (self._overhead_bytes + max(self._costs)) / GB
            raise BadInput(
                f"the quota is too small for a piece of {mirror.version.name}; "
                f"give --donate at least {least_gb + 0.0005:.3f}"
            )
        self.held = self.begun = Bitset()
        self._sweep()
        self.recount()
        self._shed()

    @property
    def room(self) -> int:
        """How many pieces are sure to fit, whichever they are, besides those held or begun."""
        taken = self.held | self.begun
        free_bytes = max(0, self._budget_bytes - self._cost(taken))
        missing = [self._costs[piece] for piece in self.pieces.every - taken]
        return len(missing) if sum(missing) <= free_bytes else free_bytes // max(missing)

    def size_bytes(self, pieces: Bitset) -> int:
        """The most that the mirror takes on disk when it holds these pieces."""
        return self._overhead_bytes + self._cost(pieces)

    def recount(self) -> None:
        """Ask the disk again, since a read or `lumabri cache verify` may have found damage."""
        marks = b"".join(map(self.mirror.present, self.manifest.files))
        held, partial = self.pieces.tally(marks)
        # A damaged piece still takes its space, so it is the one to fetch again.
        self.held, self.begun = held, (partial | self.begun | self.held) - held

    def fill(self, pieces: Bitset) -> None:
        try:
            self.mirror.fetch(*(e for piece in pieces for e in self._extents[piece]))
        finally:
            self.recount()

    def hashes(self, file: str) -> bytes:
        if self.manifest.sizes[file] and not any(self.mirror.present(file)):
            raise Unavailable(f"this donor holds none of {file}; ask another peer")
        return self.mirror.hashes(file)

    def read(self, extent: Extent) -> bytes:
        if (data := self.mirror.read_stored(extent)) is None:
            raise Unavailable(f"this donor lacks that part of {extent.file}; ask another peer")
        return data

    def _sweep(self) -> None:
        """Free what a crash left written but unmarked, which the quota would not count."""
        for path, file in self.manifest.files.items():
            missing = (block for block, mark in enumerate(self.mirror.present(path)) if not mark)
            for run in runs(missing, file.block_count):
                if _has_data(self.mirror.path(path), *file.span(run)):
                    self.mirror.discard(Extent(path, *file.span(run)))

    def _shed(self) -> None:
        """Drop what a lowered quota has no room for."""
        kept = [*self.held, *self.begun]
        excess_bytes = sum(self._costs[piece] for piece in kept) - self._budget_bytes
        while excess_bytes > 0:
            piece = kept.pop()
            for extent in self._extents[piece]:
                self.mirror.discard(extent)
            excess_bytes -= self._costs[piece]
        self.held = self.begun = Bitset()
        self.recount()

    def _cost(self, pieces: Bitset) -> int:
        return sum(self._costs[piece] for piece in pieces)


def _has_data(path: Path, offset: int, size: int) -> bool:
    with suppress(OSError), path.open("rb", buffering=0) as file:  # ENXIO: only holes follow
        return file.seek(offset, os.SEEK_DATA) < offset + size
    return False


def _on_disk(size_bytes: int) -> int:
    return -(-size_bytes // _PAGE_BYTES) * _PAGE_BYTES


def _overhead_bytes(manifest: Manifest) -> int:
    """A bound on all but the data: lists and tables, the folders, and the file system's maps."""
    pages = 16 + sum(2 + path.count("/") for path in manifest.files)
    return len(manifest.encoded) + 2 * HASH_BYTES * manifest.block_count + pages * _PAGE_BYTES
