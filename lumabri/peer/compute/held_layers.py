"""The whole layers that an executor runs. Every stream shares them, so opening one costs little."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from lumabri.bitset import Bitset
from lumabri.engine.dense import multiplying_on
from lumabri.engine.family import Layer
from lumabri.engine.pack import Pack
from lumabri.engine.run.batch import Batch, Segment
from lumabri.engine.run.fusion import fuse
from lumabri.engine.run.state import LocalState
from lumabri.engine.seams import Carry, Experts, Products
from lumabri.errors import Unavailable


class HeldLayers:
    """Any thread may run them. A layer is built on first use.

    The dense weights of a layer that is not `resident` are read from disk for each pass. One such
    layer is in RAM at a time. The others multiply on `products`, if there are any.
    """

    def __init__(self, pack: Pack, products: Products | None = None) -> None:
        self._pack, self._products = pack, products
        self._held = self._resident = Bitset()
        self._built: dict[int, Layer] = {}
        self._building, self._streaming = threading.Lock(), threading.Lock()

    def hold(self, layers: Bitset, resident: Bitset) -> None:
        """Run these layers and no others. Their dense weights must be on this disk."""
        with self._building:
            for index in self._held - (layers & resident):
                self._pack.store.release(self._pack.dense_extent(index))
            self._built = {i: layer for i, layer in self._built.items() if i in layers}
            self._held, self._resident = layers, resident

    def check(self, span: range) -> None:
        if lacking := [index for index in span if index not in self._held]:
            raise Unavailable(f"layer {lacking[0]} is not held here; ask the tracker who holds it")

    def run(
        self,
        span: range,
        carry: Carry,
        feeds: Sequence[tuple[LocalState, int]],
        experts: Experts,
        check_in: Callable[[], None],
    ) -> Carry:
        """One pass, with so many rows for each state. `check_in` may raise before any layer."""
        segments, row = [], 0
        for state, rows in feeds:
            segments.append(Segment(state.caches, state.length, slice(row, row + rows)))
            state.length += rows
            row += rows
        batch = Batch(segments, experts)
        for index in span:
            check_in()
            if index in self._resident:
                with multiplying_on(self._products):
                    carry = self._layer(index)(carry, batch)
            else:
                with self._streamed(index) as layer:
                    carry = layer(carry, batch)
        return carry

    def _layer(self, index: int) -> Layer:
        if layer := self._built.get(index):
            return layer
        with self._building:
            self.check(range(index, index + 1))
            if index not in self._built:
                self._built[index] = fuse(self._pack.layer(index), None)
            return self._built[index]

    @contextmanager
    def _streamed(self, index: int) -> Iterator[Layer]:
        store, extent = self._pack.store, self._pack.dense_extent(index)
        with self._streaming:
            layer = self._layer(index)
            store.anticipate(extent)
            try:
                yield layer
            finally:
                store.release(extent)
