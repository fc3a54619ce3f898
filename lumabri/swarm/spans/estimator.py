"""Turns measured call times into the planner's `Estimates`.

Decoding is bound by memory, so a machine's speed is its time for each byte of weights. Until it
has run whole layers, a peer's speed is that of its experts.
"""

import time
from collections.abc import Collection, Iterable

from lumabri.bitset import Bitset
from lumabri.engine.pack import Pack
from lumabri.store.mirror import Mirror
from lumabri.store.source import Extent
from lumabri.swarm.peers.choice import PEER_COST_S, Candidate, choose
from lumabri.swarm.peers.contact import Contact, Status
from lumabri.swarm.peers.speed import RecentMedian
from lumabri.swarm.peers.table import PeerTable
from lumabri.swarm.spans.hops import Hops
from lumabri.swarm.spans.plan import ALONE, HERE, Estimates, Leg, Place, Route

# This machine is taken to be this quick until it has run a layer.
_RAM_BYTE_S, _DISK_BYTE_S = 1 / 10e9, 1 / 2e9
_FETCH_BYTE_S = 1 / 20e6
_MEMORY_S = 60.0  # After this long, a peer that was slow gets another chance.


class Estimator:
    """Any thread may use it. `experts` and `spans` are the modes of those flags."""

    def __init__(
        self, pack: Pack, table: PeerTable, ram_bytes: int, *, experts: str, spans: str
    ) -> None:
        self.hops = Hops()
        self.ram_bytes, self.experts_mode, self.spans_mode = ram_bytes, experts, spans
        self._pack, self._table = pack, table
        self._layers = range(pack.layer_count)
        self._dense_bytes = [pack.dense_extent(layer).size for layer in self._layers]
        self._expert_bytes = [pack.active_bytes([layer]) for layer in self._layers]
        self._own_byte_s = {HERE: RecentMedian(), ALONE: RecentMedian()}

    def record(self, leg: Leg, busy_s: float) -> None:
        """Note what one row took, less the path to its peer or the waits for remote experts."""
        byte_s = max(busy_s, 0) / sum(self._read_bytes(leg.place, layer) for layer in leg.layers)
        if not leg.remote:
            self._own_byte_s[leg.place].add(byte_s)
        elif contact := self._table.contacts.get(leg.place):
            contact.speed.weight_byte.add(byte_s)

    def estimates(self, current: Route = ()) -> Estimates:
        """A peer on the `current` route counts as usable until a call to it fails."""
        in_use, places = {leg.place for leg in current}, dict[str, Place]()
        on_disk = self.layers_on_disk() if self.experts_mode == "auto" else []
        places[HERE] = self._here(in_use)
        if on_disk:
            places[ALONE] = self.alone(on_disk)
        for contact in self._table.contacts.values() if self.spans_mode != "never" else ():
            is_kept = contact.id in in_use and not contact.barred
            if (is_kept or contact.status is Status.READY) and (span := self.span(contact)):
                places[contact.id] = span
        # With all of the model on this disk, the conversation stays here unless peers clearly win.
        normal = ALONE if len(on_disk) == len(self._layers) else HERE
        always = self.spans_mode == "always"
        holders = [contact for contact in self._table.contacts.values() if contact.id in places]
        savings_s = self.hops.savings_s(holders)
        return Estimates(places, self._dense_bytes, self.ram_bytes, always, normal, savings_s)

    def span(self, contact: Contact) -> Place | None:
        """The whole layers that a peer offers, unless it is resting from them."""
        layers = [layer for layer in contact.whole_layers if layer < len(self._layers)]
        return (
            self._place(contact, layers) if layers and not contact.spans_backoff.resting else None
        )

    def alone(self, layers: Collection[int]) -> Place:
        """Layers that run here with their experts. What does not fit in RAM is read from disk."""
        layout, measured = self._pack.experts, self._own_byte_s[ALONE]
        if measured.is_settled:
            return Place({i: measured.value * self._read_bytes(ALONE, i) for i in layers})
        all_bytes = sum(layout.file_bytes(layer) for layer in layers if layer in layout.layers)
        cached = max(self.ram_bytes - sum(self._dense_bytes), 0) / max(all_bytes, 1)
        ram_s, disk_s = self._byte_here_s(), _DISK_BYTE_S * max(1 - cached, 0)
        return Place(
            {i: ram_s * self._read_bytes(ALONE, i) + disk_s * self._expert_bytes[i] for i in layers}
        )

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
        store = self._pack.store
        return not isinstance(store, Mirror) or store.has(extent)

    def _place(self, contact: Contact, layers: Iterable[int]) -> Place:
        speed, measured = contact.speed, contact.speed.weight_byte
        byte_s = speed.slot.value / self._pack.experts.mean_bytes
        if measured.is_settled and time.monotonic() < measured.sampled_at + _MEMORY_S:
            byte_s = measured.value
        layer_s = {layer: byte_s * self._read_bytes(contact.id, layer) for layer in layers}
        return Place(layer_s, speed.latency.least + PEER_COST_S)

    def _here(self, in_use: Collection[str]) -> Place:
        byte_s = self._byte_here_s()
        layer_s = {layer: byte_s * self._read_bytes(HERE, layer) for layer in self._layers}
        for layer in self._pack.experts.layers if self.experts_mode != "local" else ():
            layer_s[layer] += self._remote_experts_s(layer, in_use)
        extents = {layer: self._pack.dense_extent(layer) for layer in self._layers}
        fetch_s = {i: _FETCH_BYTE_S * e.size for i, e in extents.items() if not self.is_on_disk(e)}
        return Place(layer_s, fetch_s=fetch_s)

    def _remote_experts_s(self, layer: int, in_use: Collection[str]) -> float:
        """A call to the peers that would be chosen, and then what they lack, from this disk."""
        layout = self._pack.experts
        candidates = (
            Candidate(contact.speed, held, contact.speed.predict_call_s)
            for contact, held in self._table.offers(layer)
            if contact.status.takes_calls or (contact.id in in_use and not contact.barred)
        )
        parts = choose(Bitset.below(layout.count), layout.top_k, candidates)
        slots_each = layout.top_k / layout.count
        waits_s = (
            speed.latency.least + speed.slot.value * slots_each * len(held)
            for speed, held, _ in parts
        )
        lacking = 1 - sum(len(part.experts) for part in parts) / layout.count
        own_byte_s = max(self._own_byte_s[ALONE].value, self._byte_here_s() + _DISK_BYTE_S)
        return max(waits_s, default=0) + lacking * self._expert_bytes[layer] * own_byte_s

    def _byte_here_s(self) -> float:
        measured = self._own_byte_s[HERE]
        return measured.value if measured.is_settled else _RAM_BYTE_S

    def _read_bytes(self, place: str, layer: int) -> int:
        """The weights that a place reads for one token."""
        runs_experts = place != HERE or self.experts_mode == "local"
        return self._dense_bytes[layer] + runs_experts * self._expert_bytes[layer]
