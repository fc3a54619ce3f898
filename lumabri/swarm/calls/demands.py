"""What peers can be asked for: some of a call's experts, or some slices of its matrix."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lumabri.bitset import Bitset
from lumabri.engine.seams import NO_EXPERT, ExpertCall, ProductCall
from lumabri.kernels import MatrixShape
from lumabri.swarm.peers.divider import ExpertLoad

Rows = NDArray[np.intp] | slice


class ExpertDemand(NamedTuple):
    """Some of the experts that a call routes its rows to."""

    whole: ExpertCall
    parts: Bitset
    is_all: bool = False

    @staticmethod
    def of(call: ExpertCall) -> "ExpertDemand":
        return ExpertDemand(call, Bitset({*call.experts.ravel().tolist()} - {NO_EXPERT}), True)

    def only(self, parts: Bitset) -> "ExpertDemand":
        return self if parts == self.parts else ExpertDemand(self.whole, parts)

    def load(self) -> ExpertLoad:
        return ExpertLoad.of(self.whole.layer, self.whole.experts, self.parts)

    def as_call(self) -> tuple[Rows, ExpertCall]:
        """The call for these experts alone, and the rows of the whole that its sums belong to."""
        whole, bits = self.whole, self.parts.bits
        if self.is_all:
            return slice(None), whole
        if len(whole.rows) == 1:  # Each numpy call would cost more than this loop.
            slots = zip(whole.experts[0].tolist(), whole.gates[0].tolist(), strict=True)
            kept = [(e, gate) if e >= 0 < bits >> e & 1 else (NO_EXPERT, 0) for e, gate in slots]
            experts, gates = zip(*kept, strict=True)
            routes = np.array([experts], np.int32), np.array([gates], np.float32)
            return slice(None), ExpertCall(whole.layer, whole.rows, *routes)
        # One place past the last expert is false, and that is where NO_EXPERT, being -1, looks.
        is_member = self.parts.mask(int(whole.experts.max()) + 2)
        return whole.share(is_member[whole.experts])


class ProductDemand(NamedTuple):
    """Some slices of a call's matrix, which belongs to `layer`."""

    whole: ProductCall
    layer: int
    shape: MatrixShape
    slices: range

    @property
    def parts(self) -> Bitset:
        return Bitset(self.slices)

    def only(self, parts: Bitset) -> "ProductDemand":
        """The parts must be consecutive, as those of a peer's share are."""
        [slices] = parts.runs()
        return self._replace(slices=slices)

    def as_call(self) -> ProductCall:
        return self.whole.share(self.shape, self.slices)
