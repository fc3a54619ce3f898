"""The Experts seam on this machine's processor."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable

import numpy as np

from lumabri.engine.pack import Pack
from lumabri.engine.pack.layout import ExpertLayout
from lumabri.engine.seams import NO_EXPERT, ExpertCall, Sums
from lumabri.kernels import ExpertTable


class LocalExperts:
    """Fetches and checks each expert on first use.

    With `ram_bytes`, the least recently used experts give their RAM back and are read from disk
    when next needed. Without it, that is left to the operating system.
    """

    def __init__(
        self, pack: Pack, ram_bytes: int | None = None, layout: ExpertLayout | None = None
    ) -> None:
        """`layout` is that of the trunk's experts, unless a draft head's is given."""
        self._store, self._layout = pack.store, (layout := layout or pack.experts)
        self._tables = {n: ExpertTable(layout.shape_of(n), layout.count) for n in layout.layers}
        self._mapped: dict[int, set[int]] = {layer: set() for layer in layout.layers}
        self._ram_bytes, self._resident_bytes = ram_bytes, 0
        self._resident: OrderedDict[tuple[int, int], int] = OrderedDict()  # their sizes
        self._lock = threading.Lock()

    def start(self, call: ExpertCall) -> Callable[[], Sums]:
        self._layout.check_shape(call)  # the kernel checks the values
        return lambda: self._run(call)

    def table(self, layer: int) -> ExpertTable | None:
        """The experts fetched so far, for a kernel to run unasked. A RAM budget forbids that."""
        return self._tables[layer] if self._ram_bytes is None else None

    def load(self, layer: int, experts: Iterable[int]) -> None:
        """Bring experts to this disk, and into RAM as far as the budget goes."""
        experts = list(experts)
        self._map(layer, experts)
        free = None
        if self._ram_bytes is not None:
            free = self._fitting(layer, self._ram_bytes - self._resident_bytes)
            free = free if self._resident else max(free, 1)
        self._make_resident(layer, experts[:free])
        for expert in experts[:free]:
            bytes(self._store.map(self._layout.extent(layer, expert))[::4096])  # touch each page

    def unload(self, layer: int, experts: Iterable[int]) -> None:
        """Give back their RAM. They still run if asked to."""
        with self._lock:
            for expert in experts:
                self._resident_bytes -= self._resident.pop((layer, expert), 0)
                self._store.release(self._layout.extent(layer, expert))

    def close(self) -> None:
        """The store is its owner's to close."""

    def _run(self, call: ExpertCall) -> Sums:
        table = self._tables[call.layer]
        needed = set(call.experts.ravel().tolist()) - {NO_EXPERT}
        if not needed <= self._mapped[call.layer]:
            self._layout.check(call)
            self._map(call.layer, needed)
        if self._ram_bytes is None:
            return table.run(call.rows, call.experts, call.gates)

        # A call may need more experts than fit at once. Its sums can be made in any order.
        queue = sorted(needed, key=lambda expert: (call.layer, expert) not in self._resident)
        sums = np.zeros((len(call.rows), self._layout.shape.width), np.int64)
        room = max(self._fitting(call.layer, self._ram_bytes), 1)
        for start in range(0, len(queue), room):
            wave = queue[start : start + room]
            self._make_resident(call.layer, wave)
            experts = call.experts
            if len(wave) < len(queue):
                experts = np.where(np.isin(experts, wave), experts, np.int32(NO_EXPERT))
            sums += table.run(call.rows, experts, call.gates)
        return sums

    def _fitting(self, layer: int, size_bytes: int) -> int:
        return max(size_bytes, 0) // self._layout.shape_of(layer).size_bytes

    def _map(self, layer: int, experts: Iterable[int]) -> None:
        new = sorted(set(experts) - self._mapped[layer])
        extents = [self._layout.extent(layer, expert) for expert in new]
        self._store.check(*extents)
        for expert, extent in zip(new, extents, strict=True):
            self._tables[layer].put(expert, self._store.map(extent))
        self._mapped[layer].update(new)

    def _make_resident(self, layer: int, experts: list[int]) -> None:
        if self._ram_bytes is None:
            return
        with self._lock:
            for expert in experts:
                if (layer, expert) not in self._resident:  # read while earlier ones compute
                    extent = self._layout.extent(layer, expert)
                    self._store.anticipate(extent)
                    self._resident[layer, expert] = extent.size
                    self._resident_bytes += extent.size
                self._resident.move_to_end((layer, expert))
            while self._resident_bytes > self._ram_bytes and len(self._resident) > 1:
                oldest, size_bytes = self._resident.popitem(last=False)
                self._resident_bytes -= size_bytes
                self._store.release(self._layout.extent(*oldest))
