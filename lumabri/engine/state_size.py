"""How much memory a conversation can take, worked out from a pack's config alone."""

import math
from collections import Counter
from collections.abc import Iterable

import numpy as np

from lumabri.engine.pack import Pack
from lumabri.engine.pack.layout import QUANTS
from lumabri.engine.packing.plan import DenseFilePlan
from lumabri.engine.weights import Weights, stacked_shape
from lumabri.kernels import CacheSize


class StateSize:
    """Making one reads no weights, so it suits a chatter whose layers all run on peers."""

    def __init__(self, pack: Pack) -> None:
        self.layers = range(pack.layer_count)
        self.logit_row_bytes = 4 * pack.vocab_size
        self._family = pack.family
        self._caches: list[list[CacheSize]] = []
        self._product_row_bytes = 0  # of all the matrices of the layer that has most
        for index in self.layers:
            plan = DenseFilePlan()
            blanks = Weights(plan, QUANTS[pack.quant][0])
            pack.family.layer(blanks, index)
            self._caches.append(blanks.caches)
            products = sum(stacked_shape(matrix.parts)[0] for matrix in plan.matrices.values())
            self._product_row_bytes = max(self._product_row_bytes, 4 * products)

    def caches(self, layers: Iterable[int]) -> list[CacheSize]:
        """The caches of these layers, with those that grow alike added together."""
        step_bytes = Counter[tuple[int, int | None]]()
        for layer in layers:
            for cache in self._caches[layer]:
                step_bytes[cache.step_positions, cache.most_steps] += cache.step_bytes
        return [CacheSize(size, *growth) for growth, size in step_bytes.items()]

    def carry_row_bytes(self, layer: int) -> int:
        """One position of what enters `layer`, or leaves the last."""
        shapes = self._family.carry(layer).values()
        return sum(np.dtype(kind).itemsize * math.prod(shape) for kind, shape in shapes)

    def work_row_bytes(self) -> int:
        """What one position takes while it is inside a layer, with room for the copies made."""
        carry_bytes = max(map(self.carry_row_bytes, range(len(self.layers) + 1)))
        return 3 * self._product_row_bytes + 8 * carry_bytes
