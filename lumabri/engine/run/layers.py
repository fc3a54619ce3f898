"""The Layers seam on this machine."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from lumabri.engine.dense import multiplying_on
from lumabri.engine.pack import Pack
from lumabri.engine.run.batch import Batch, Segment
from lumabri.engine.run.fusion import fuse
from lumabri.engine.run.lookahead import look_ahead
from lumabri.engine.run.state import LocalState
from lumabri.engine.seams import (
    EXACT_REWIND,
    Abandoned,
    Carry,
    Experts,
    Feed,
    PendingPass,
    Products,
    Review,
    State,
    between_layers,
)
from lumabri.kernels import Floats


class Workers(NamedTuple):
    """Who does the heavy arithmetic of a pass. With no `products`, this processor multiplies."""

    experts: Experts
    products: Products | None = None


class LocalLayers:
    """Runs the layers in `span`, by default all, and fetches their dense weights when made."""

    peers = 0

    def __init__(
        self,
        pack: Pack,
        experts: Experts,
        span: range | None = None,
        products: Products | None = None,
    ) -> None:
        self.span = range(pack.layer_count) if span is None else span
        self._workers = Workers(experts, products)
        pack.store.check(*map(pack.dense_extent, self.span))
        layers = [*map(pack.layer, self.span)]
        look_ahead(layers, experts)
        self._layers = [fuse(layer, experts) for layer in layers]

    def open(self) -> LocalState:
        return LocalState()

    def run(self, carry: Carry, feeds: Sequence[Feed], workers: Workers | None = None) -> Carry:
        """`workers` stand in for the usual ones, in this pass alone."""
        experts, products = workers or self._workers
        segments, row = [], 0
        for state, rows in feeds:
            assert isinstance(state, LocalState)
            segments.append(Segment(state.caches, state.length, slice(row, row + rows)))
            state.length += rows
            row += rows
        batch, check_in = Batch(segments, experts), between_layers.get()
        with multiplying_on(products):
            for layer in self._layers:
                check_in()
                carry = layer(carry, batch)
        return carry

    def run_or_undo(
        self, carry: Carry, feeds: Sequence[Feed], workers: Workers | None = None
    ) -> Carry:
        """As `run`, but if it is abandoned, the states are left as they were before."""
        # Windows and recurrences cannot take back a long feed. Pages are shared, not copied.
        before = [
            (state, state.length, state.fork(state.length) if rows > EXACT_REWIND else None)
            for state, rows in feeds
        ]
        try:
            return self.run(carry, feeds, workers)
        except Abandoned:
            for state, length, copy in before:
                if isinstance(state, LocalState) and isinstance(copy, LocalState):
                    state.length, state.caches = copy.length, copy.caches
                else:
                    state.rewind(length)
            raise

    def prepare(self) -> bool:
        return True

    def start(self, carry: Carry, feeds: Sequence[Feed], wake: Callable[[], None]) -> PendingPass:
        """There is nothing to wait for, so the pass is over when this returns."""
        output = self.run_or_undo(carry, feeds)
        return lambda: output

    def run_head(
        self, head: Callable[[Carry], Floats], carry: Carry, firsts: Sequence[tuple[State, int]]
    ) -> Floats:
        with multiplying_on(self._workers.products):
            return head(carry)

    def review(self, state: State, *, hurry: bool) -> Review:
        """What this machine computes needs no check."""
        return Review(checked=state.length)

    def recover(self, state: State) -> None:
        """An abandoned pass has been undone already."""

    def close(self) -> None:
        """The workers are their owner's to close."""
