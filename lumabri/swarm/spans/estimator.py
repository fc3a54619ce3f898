"""Turns measured call times into the planner's `Estimates`.

Decoding is bound by memory, so a machine's speed is its time for each byte of weights. Until it
has run whole layers, a peer's speed is that of its experts. A layer that runs here takes as long as
its calls do, each divided as it would be now.
"""

import time
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable
from typing import NamedTuple

from lumabri.bitset import Bitset
from lumabri.store.source import Extent
from lumabri.swarm.peers.contact import Contact
from lumabri.swarm.peers.divider import Divider
from lumabri.swarm.peers.division import PEER_COST_S, Division
from lumabri.swarm.peers.own_machine import DISK_BYTE_S
from lumabri.swarm.peers.speed import RecentMedian
from lumabri.swarm.peers.work import Work
from lumabri.swarm.spans.hops import Hops
from lumabri.swarm.spans.plan import HERE, Estimates, Leg, Place, Route

_FETCH_BYTE_S = 1 / 20e6
_MEMORY_S = 60.0  # After this long, a peer that was slow gets another chance.
_DRAWS = 3  # A call to a layer's experts is averaged over this many.


class LayerCalls(NamedTuple):
    """One row's calls in a layer that runs here, or in the head."""

    total_s: float
    own_s: float  # This machine is busy for this much of it.
    peers: frozenset[Contact]


class Estimator:
    """Any thread may use it. `experts` and `spans` are the modes of those flags."""

    def __init__(self, divider: Divider, *, experts: str, spans: str) -> None:
        self.hops = Hops()
        self.ram_bytes, self.experts_mode, self.spans_mode = divider.own.ram_bytes, experts, spans
        self._divider, self._own, self._table = divider, divider.own, divider.table
        self._pack = pack = divider.pack
        self._layers = range(pack.layer_count)
        self._dense_bytes = [pack.dense_extent(layer).size for layer in self._layers]
        self._expert_bytes = [pack.active_bytes([layer]) for layer in self._layers]
        # This machine's time in a pass over what its calls were expected to take of it.
        self._own_factor = RecentMedian()
        self.last_calls: list[LayerCalls] = []  # These are behind the last estimates.

    def record(self, leg: Leg, busy_s: float) -> None:
        """Note what one row took, less the path to its peer or the waits for peers."""
        expected_s = sum(each.own_s for each in self.last_calls[leg.layers.start : leg.layers.stop])
        if leg.place == HERE and expected_s:
            self._own_factor.add(max(busy_s, 0) / expected_s)
        elif contact := self._table.contacts.get(leg.place):
            contact.speed.weight_byte.add(max(busy_s, 0) / sum(map(self._read_bytes, leg.layers)))

    def estimates(self, current: Route = ()) -> Estimates:
        """A peer on the `current` route counts as usable until a call to it fails."""
        in_use = {leg.place for leg in current}
        places = {HERE: self._here(in_use)}
        for contact in self._table.contacts.values() if self.spans_mode != "never" else ():
            is_kept = contact.id in in_use and not contact.barred
            if (is_kept or contact.is_ready) and (span := self.span(contact)):
                places[contact.id] = span
        holders = [contact for contact in self._table.contacts.values() if contact.id in places]
        always, savings_s = self.spans_mode == "always", self.hops.savings_s(holders)
        return Estimates(places, self._dense_bytes, self.ram_bytes, always, savings_s)

    def calls(self, in_use: Collection[str] = (), *, fewest: bool = False) -> list[LayerCalls]:
        """For each layer, and then for the head. Alike calls are worked out once."""
        pack, table, fewest = self._pack, self._table, fewest or self._divider.split == "never"
        divisions = defaultdict[int, list[tuple[Division[Contact], float]]](list)
        products: dict[Hashable, Division[Contact]] = {}
        for name, (layer, shape, _, size_bytes) in pack.matrices.items():
            key = shape, size_bytes, *table.slice_offers(layer)
            if key not in products:
                products[key] = self._divider.divide_product(name, 1, calm=True, fewest=fewest)
            divisions[layer].append((products[key], 1))
        mixtures: dict[Hashable, list[tuple[Division[Contact], float]]] = {}
        for layer in pack.experts.layers:
            offers = self._offers(layer, in_use)
            key = self._expert_bytes[layer], self._own.experts(layer), *offers
            if key not in mixtures:
                mixtures[key] = self._mixture(layer, offers, fewest=fewest)
            divisions[layer] += mixtures[key]
        return [_add_up(divisions[layer]) for layer in range(pack.layer_count + 1)]

    def span(self, contact: Contact) -> Place | None:
        """The whole layers that a peer offers, unless it is resting from them."""
        layers = [layer for layer in contact.whole_layers if layer < len(self._layers)]
        return (
            self._place(contact, layers) if layers and not contact.spans_backoff.resting else None
        )

    def alone(self, layers: Collection[int]) -> Place:
        """Layers that run here with their experts."""
        dense, experts = (
            [Work(size, 1) for size in sizes] for sizes in (self._dense_bytes, self._expert_bytes)
        )
        own = self._own
        return Place({i: own.dense_s(dense[i]) + own.experts_s(experts[i]) for i in layers})

    def predict_s(self, contact: Contact, layers: range) -> float:
        """For one row through a span, without the path to it."""
        return sum(self._place(contact, layers).layer_s.values())

    def layers_on_disk(self) -> list[int]:
        """Those that this machine could run without fetching anything."""
        pack = self._pack
        return [
            layer
            for layer in self._layers
            if self.is_on_disk(pack.dense_extent(layer))
            if layer not in pack.experts.layers or self.is_on_disk(pack.experts.all_of(layer))
        ]

    def is_on_disk(self, extent: Extent) -> bool:
        return self._own.has(extent)

    def _place(self, contact: Contact, layers: Iterable[int]) -> Place:
        speed, measured = contact.speed, contact.speed.weight_byte
        byte_s = speed.experts.read.value
        if measured.is_settled and time.monotonic() < measured.sampled_at + _MEMORY_S:
            byte_s = measured.value
        layer_s = {layer: byte_s * self._read_bytes(layer) for layer in layers}
        return Place(layer_s, speed.latency.least + PEER_COST_S)

    def _here(self, in_use: Collection[str]) -> Place:
        """The rest of a layer, such as attention, is taken to grow with this machine's share."""
        self.last_calls = self.calls(in_use)
        calls = self.last_calls[:-1]
        rest = self._own_factor.value - 1 if self._own_factor.is_settled else 0
        layer_s = {i: each.total_s + rest * each.own_s for i, each in enumerate(calls)}
        extents = {layer: self._pack.dense_extent(layer) for layer in self._layers}
        fetch_s = {i: _FETCH_BYTE_S * e.size for i, e in extents.items() if not self.is_on_disk(e)}
        return Place(layer_s, fetch_s=fetch_s)

    def _offers(self, layer: int, in_use: Collection[str]) -> list[tuple[Contact, Bitset]]:
        return [
            (contact, held)
            for contact, held in self._table.offers(layer)
            if self.experts_mode != "local"
            if contact.status.takes_calls or (contact.id in in_use and not contact.barred)
        ]

    def _mixture(
        self, layer: int, offers: list[tuple[Contact, Bitset]], *, fewest: bool
    ) -> list[tuple[Division[Contact], float]]:
        """Each with its weight. What nobody has is fetched once, and then read from this disk."""
        divider, count = self._divider, self._pack.experts.count
        loads = (divider.usual_load(layer, draw) for draw in range(_DRAWS))
        draws = [
            (divider.divide_experts(load, offers, calm=True, fewest=fewest), 1 / _DRAWS)
            for load in loads
        ]
        held = self._own.experts(layer).union(*(experts for _, experts in offers))
        lacking = Work(self._expert_bytes[layer] * max(1 - len(held) / count, 0), 1)
        own_s = self._own.experts_s(lacking)
        read_s = DISK_BYTE_S * lacking.read_bytes * (self.experts_mode != "local")
        return [*draws, (Division((), own_s + read_s, own_s), 1)]

    def _read_bytes(self, layer: int) -> int:
        return self._dense_bytes[layer] + self._expert_bytes[layer]


def _add_up(divisions: list[tuple[Division[Contact], float]]) -> LayerCalls:
    return LayerCalls(
        sum(weight * division.total_s for division, weight in divisions),
        sum(weight * division.own_s for division, weight in divisions),
        frozenset(peer for division, _ in divisions for peer in division.peers),
    )
