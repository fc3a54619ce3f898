"""What an executor asks the tracker for, and which dense weights it keeps beside its experts."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from lumabri.bitset import Bitset
from lumabri.engine.pack import Pack
from lumabri.kernels import EVERY_SLICE, SLICES
from lumabri.peer.compute.budget import (
    HoldOptions,
    Room,
    WholeLayers,
    budget,
    dense_costs,
    whole_layers,
)
from lumabri.store.source import Extent
from lumabri.tracker.holdings import ExpertHolding
from lumabri.trust.manifest import BLOCK_BYTES
from lumabri.trust.version import Version

_WHOLE_RUN = Bitset(EVERY_SLICE)

# A donor this quick runs a whole layer sooner than a usual chatter could call for its parts.
_QUICK_BYTES_S = 100e9
_CACHED_BYTES = 256e6  # The speed on a model as small as this may be only that of the caches.


class Allotment:
    """It reads no file, so the simulation has one for each of its donors too.

    A run is a set of one matrix's slices. Other sets of slices are numbered as in tracker.proto.
    Slices never take an expert's place, in RAM or on disk. They get the RAM for dense weights that
    whole layers leave, and that for conversations too if no layer is whole.
    """

    def __init__(
        self,
        pack: Pack,
        version: Version,
        holding: HoldOptions,
        room: Room,
        speed_bytes_s: int,
        *,
        is_near: bool,
    ) -> None:
        self._pack, self._room, self._sizes = pack, room, pack.slice_bytes
        layout, costs = pack.experts, dense_costs(pack)
        sliced_bytes = sum(costs.values()) + int(self._sizes[-1].sum())
        is_quick = speed_bytes_s > _QUICK_BYTES_S and sliced_bytes > _CACHED_BYTES
        # Stripes need a chatter that holds all the dense weights, and its RAM may be like this.
        wants_spans = not is_near or is_quick or sliced_bytes > room.ram_bytes
        is_narrowed = bool(holding.layers or holding.stride)
        sliced_bytes *= not is_narrowed
        self.limits = limits = budget(
            holding, layout, room, costs, sliced_bytes, wants_spans=wants_spans
        )
        is_placed = limits.capacity < len(limits.allowed)
        self.offer = ExpertHolding(
            version,
            layers=Bitset(layout.layers),
            per_layer=layout.count,
            held=Bitset(),
            capacity=limits.capacity if is_placed else 0,
            allowed=limits.allowed if is_placed and is_narrowed else Bitset(),
            wants_spans=wants_spans,
            speed_bytes_s=speed_bytes_s,
        )
        self.first_share = Bitset() if is_placed else limits.allowed
        self.first_run = Bitset() if is_placed or is_narrowed else _WHOLE_RUN
        self._disk_bytes = self._disk_left_bytes()
        if not (is_narrowed or wants_spans):
            self.offer = replace(self.offer, most_slices=self._most_slices())

    def whole_layers(self, held: Bitset) -> WholeLayers:
        by_layer = replace(self.offer, held=held).by_layer(self._pack.experts.layers)
        return whole_layers(self._pack, by_layer, self._room, self.limits)

    def slices(self, whole: WholeLayers, run: Bitset) -> Bitset:
        """All of the whole layers in RAM, and in every other as much of the run's end as fits."""
        is_whole, wanted = whole.resident.mask(len(self._sizes)), run.mask(SLICES)
        sizes = self._sizes[~is_whole].sum(axis=0) * wanted
        fitting = wanted & (np.cumsum(sizes[::-1])[::-1] <= self._slice_room_bytes(whole))
        return Bitset.from_mask(is_whole[:, None] | fitting)

    def _most_slices(self) -> int:
        """The longest run that it could hold, wherever that starts."""
        if self.first_share:
            held = self.slices(self.whole_layers(self.first_share), _WHOLE_RUN)
            return len(held.window((self._pack.layer_count - 1) * SLICES, SLICES))
        sizes = self._sizes.sum(axis=0)
        room_bytes = self._slice_room_bytes(WholeLayers(Bitset(), Bitset()))
        largest = (np.convolve(sizes, np.ones(n + 1, int)).max() for n in EVERY_SLICE)
        return sum(int(size <= room_bytes) for size in largest)

    def _slice_room_bytes(self, whole: WholeLayers) -> int:
        if whole.offered != whole.resident:  # What is left is for the layer being read from disk.
            return 0
        whole_bytes = self._pack.dense_bytes(whole.offered)
        unused_bytes = 0 if whole.offered else self.limits.conversation_bytes
        return min(self.limits.dense_bytes + unused_bytes, self._disk_bytes) - whole_bytes

    def _disk_left_bytes(self) -> int:
        """The dense weights that fit on the disk beside the experts."""
        pack, limits = self._pack, self.limits
        all_bytes = sum(pack.store.sizes.values())
        if self._room.disk_bytes is None or self._room.disk_bytes >= all_bytes:
            return all_bytes
        # Blocks come whole: one at each end of a matrix's run, and one for each file's header.
        rounding_bytes = (2 * len(pack.matrices) + len(self._sizes)) * BLOCK_BYTES
        expert_bytes = pack.experts.most_bytes(limits.allowed)[limits.capacity]
        return self._room.disk_bytes - expert_bytes - rounding_bytes


def extents_of(pack: Pack, slices: Bitset) -> Iterator[Extent]:
    """It reads the headers of their files."""
    for name, matrix in pack.matrices.items():
        for run in slices.window(matrix.layer * SLICES, SLICES).runs():
            yield from (piece.extent for piece in pack.pieces(name, run))
