"""How compute donors get their weights from one another, so that the origin sends them once.

Each says which pieces it has yet to fetch. A piece that several want is the turn of one, by a lot
that all can work out. That one takes it from the origin, and the others take it from that one.
"""

import time
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from lumabri.bitset import Bitset
from lumabri.engine.pack.layout import DESCRIPTION_FILE
from lumabri.errors import Unavailable
from lumabri.limits import MIB
from lumabri.store.blocks import blocks_of
from lumabri.store.pieces import Pieces
from lumabri.store.source import Extent
from lumabri.swarm.weights.files import SwarmMirror
from lumabri.telemetry import Progress
from lumabri.tracker.holdings import FileHolding

_BATCH_BYTES, _LEAST_BATCHES = 256 * MIB, 16
_TURN_BYTES = 8 * MIB  # Neighbouring pieces share a lot, so that they come in one call.
# A donor waits for the others this long, and then as long again as it has spent fetching.
_PATIENCE_S = 5.0


class SharedMirror:
    """A compute donor's mirror, as `ServedFiles`. `key` is the donor's own.

    Only pieces of its share are served. A chat may fill the same mirror, and which experts that
    has fetched says much about its conversation.
    """

    def __init__(
        self, mirror: SwarmMirror, key: bytes, changed: Callable[[], None], progress: Progress
    ) -> None:
        self.version, self.manifest = mirror.version, mirror.manifest
        self._mirror, self._key, self._changed, self._progress = mirror, key, changed, progress
        self._pieces = Pieces(mirror.manifest)
        self._wanted = self._held = Bitset()

    def holding(self) -> FileHolding:
        held, pieces = self._held, self._pieces
        coming = self._wanted - held
        return FileHolding(
            self.version, pieces.count, pieces.size_bytes, held, is_copy=True, coming=coming
        )

    def bring(self, extents: Sequence[Extent]) -> None:
        """Fetch a share. The pack's description is served too, since every reader needs it."""
        pieces, table = self._pieces, self._mirror.table
        description = Extent(DESCRIPTION_FILE, 0, self._mirror.sizes[DESCRIPTION_FILE])
        self._wanted = self._within(extents) | pieces.of(description.file, blocks_of(description))
        self._recount()
        patience_s = _PATIENCE_S
        while self._wanted - self._held:
            table.directory.hurry(self.version.name)
            began = time.monotonic()
            table.wait(self._available, lambda: patience_s)  # noqa: B023 - it is called at once
            waited = time.monotonic()
            batch = self._batch()
            self._mirror.fetch(*(extent for piece in batch for extent in pieces.extents(piece)))
            patience_s += (time.monotonic() - waited) - (waited - began)
            self._recount()
            sizes = (len(each) * pieces.size_bytes for each in (self._held, self._wanted))
            self._progress(f"Fetching {self.version.name}", *sizes)
        self._mirror.fetch(*extents)  # These are the parts that fill no whole piece.

    def withdraw(self) -> None:
        self._wanted = self._held = Bitset()

    def hashes(self, file: str) -> bytes:
        blocks = range(self.manifest.files[file].block_count)
        if blocks and not self._pieces.of(file, blocks) & self._held:
            raise Unavailable(f"this donor holds none of {file}; ask another peer")
        return self._mirror.hashes(file)

    def read(self, extent: Extent) -> bytes:
        if (asked := self._pieces.of(extent.file, blocks_of(extent))) <= self._held:
            if (data := self._mirror.read_stored(extent)) is not None:
                return data
            self._held -= asked  # It was damaged on this disk.
            self._changed()
        raise Unavailable(f"this donor lacks that part of {extent.file}; ask another peer")

    def _within(self, extents: Sequence[Extent]) -> Bitset:
        """The pieces all of whose blocks these touch."""
        marks = np.zeros(self.manifest.block_count, np.uint8)
        for extent in extents:
            first, blocks = self.manifest.first_block[extent.file], blocks_of(extent)
            marks[first + blocks.start : first + blocks.stop] = 1
        return self._pieces.tally(marks.tobytes())[0]

    def _recount(self) -> None:
        marks = b"".join(map(self._mirror.present, self.manifest.files))
        self._held = self._pieces.tally(marks)[0] & self._wanted
        self._changed()

    def _available(self) -> Bitset:
        """What to fetch without waiting: what is our turn, or else what another donor has."""
        table, missing = self._mirror.table, self._wanted - self._held
        table.refresh()
        others = {
            contact.key: contact.files
            for contact in table.contacts.values()
            if contact.files and not contact.files.is_origin and contact.key != self._key
        }
        donated = missing & Bitset().union(*(holding.held for holding in others.values()))
        rivals = {key: holding.coming for key, holding in others.items()}
        turn = max(1, _TURN_BYTES // self._pieces.size_bytes)
        return own_turn(self._key, missing - donated, rivals, turn) or donated

    def _batch(self) -> list[int]:
        """Out of patience, it takes the others' turns, from the end that they would reach last."""
        most = -(-_BATCH_BYTES // self._pieces.size_bytes)
        size = min(most, -(-len(self._wanted) // _LEAST_BATCHES))
        return list(self._available().lowest(size)) or list(self._wanted - self._held)[-size:]


def own_turn(key: bytes, wanted: Bitset, rivals: Mapping[bytes, Bitset], run: int) -> Bitset:
    """Of `wanted`, the pieces for which no rival that wants them draws a lower lot than `key`."""
    count = wanted.end

    def lots(key: bytes) -> NDArray[np.uint64]:
        return np.random.PCG64(int.from_bytes(key)).random_raw(-(-count // run)).repeat(run)[:count]

    own, lost = lots(key), Bitset()
    for rival, theirs in rivals.items():
        if contested := wanted & theirs:
            lost |= contested & Bitset.from_mask(lots(rival) < own)
    return wanted - lost
