"""The Experts seam on this machine's processor."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from lumabri.engine.pack import Pack
from lumabri.engine.pack.layout import ExpertLayout
from lumabri.engine.run.expert_cache import ExpertCache, Request
from lumabri.engine.run.expert_ram import RamBudget
from lumabri.engine.seams import NO_EXPERT, ExpertCall, Sums
from lumabri.kernels import ExpertTable

Guesser = Callable[[NDArray[np.uint8]], list[int]]
"""Given the rows of the layer before, it names a layer's likely experts, the likeliest first."""


class LocalExperts:
    """Fetches and checks each expert on first use.

    Without `ram_bytes` they are mapped, and the system keeps them in RAM. With it, a cache of that
    size holds some, and the others are read from disk for each call that needs them.
    """

    def __init__(
        self, pack: Pack, ram_bytes: RamBudget = None, layout: ExpertLayout | None = None
    ) -> None:
        """`layout` is that of the trunk's experts, unless a draft head's is given."""
        self._store, self._layout = pack.store, (layout := layout or pack.experts)
        self._tables = {n: ExpertTable(layout.shape_of(n), layout.count) for n in layout.layers}
        self._mapped: dict[int, set[int]] = {layer: set() for layer in layout.layers}
        self._next_layer = dict(pairwise(layout.layers))
        self._guessers: dict[int, Guesser] = {}
        self._cache = None
        if ram_bytes is not None:
            budget = ram_bytes if callable(ram_bytes) else lambda: ram_bytes
            self._cache = ExpertCache(pack.store, layout, budget)

    def start(self, call: ExpertCall) -> Callable[[], Sums]:
        """Reads from disk begin now. The arithmetic is done by whoever waits.

        Mapped experts are checked now too, so that a first use does not pass for slow arithmetic.
        """
        if self._cache is None:
            self._layout.check_shape(call)  # the kernel checks the values
            if not (needed := _needed(call)) <= self._mapped[call.layer]:
                self._layout.check(call)
                self._map(call.layer, needed)
            return partial(self._tables[call.layer].run, call.rows, call.experts, call.gates)
        self._layout.check(call)
        request = self._cache.start(call.layer, sorted(_needed(call)))
        following = self._next_layer.get(call.layer)
        if following in self._guessers:
            self._cache.expect(following, self._guessers[following](call.rows))
        return partial(self._run_as_they_arrive, call, self._cache, request)

    def guess_with(self, layer: int, guesser: Guesser) -> None:
        self._guessers[layer] = guesser

    def table(self, layer: int) -> ExpertTable | None:
        """The experts fetched so far, for a kernel to run unasked. A RAM budget forbids that."""
        return None if self._cache else self._tables[layer]

    def load(self, layer: int, experts: Iterable[int]) -> None:
        """Bring experts to this disk, and into RAM as far as the budget goes."""
        experts = list(experts)
        if self._cache:
            self._cache.load(layer, experts)
            return
        self._map(layer, experts)
        for expert in experts:
            bytes(self._store.map(self._layout.extent(layer, expert))[::4096])  # touch each page

    def unload(self, layer: int, experts: Iterable[int]) -> None:
        """Give back their RAM. They still run if asked to."""
        if self._cache:
            self._cache.unload(layer, experts)
            return
        for expert in experts:
            self._store.release(self._layout.extent(layer, expert))

    def close(self) -> None:
        """The store is its owner's to close."""
        if self._cache:
            self._cache.close()

    def _run_as_they_arrive(self, call: ExpertCall, cache: ExpertCache, request: Request) -> Sums:
        """The sums are integers, so the order of arrival changes no bit."""
        shape = self._layout.shape_of(call.layer)
        sums = np.zeros((len(call.rows), shape.width), np.int64)

        def run(arrived: Mapping[int, memoryview]) -> None:
            table = ExpertTable(shape, self._layout.count)
            for expert, weights in arrived.items():
                table.put(expert, weights)
            table.run(call.rows, call.experts, call.gates, sums)

        cache.deliver(request, run)
        return sums

    def _map(self, layer: int, experts: Iterable[int]) -> None:
        new = sorted(set(experts) - self._mapped[layer])
        extents = [self._layout.extent(layer, expert) for expert in new]
        self._store.check(*extents)
        for expert, extent in zip(new, extents, strict=True):
            self._tables[layer].put(expert, self._store.map(extent))
        self._mapped[layer].update(new)


def _needed(call: ExpertCall) -> set[int]:
    return set(call.experts.ravel().tolist()) - {NO_EXPERT}
