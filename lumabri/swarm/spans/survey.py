"""Turns measured call times into the planner's `Terrain`.

Decoding is bound by memory, so a machine's speed is its time for each byte of weights. Until it
has run whole layers, a peer's speed is that of its experts.
"""

import statistics
import time
from collections import deque
from collections.abc import Collection, Iterable

from lumabri.engine.pack import Pack
from lumabri.store.mirror import Mirror
from lumabri.store.source import Extent
from lumabri.swarm.experts.choice import PEER_COST_S, Holder, choose
from lumabri.swarm.peers.replica import Replica, Status
from lumabri.swarm.peers.table import ReplicaTable
from lumabri.swarm.spans.plan import ALONE, HERE, Leg, Place, Route, Terrain

_GUESSED_BYTE_S = 1 / 10e9  # this machine, until it has run a layer
_FETCH_BYTE_S = 1 / 20e6
_SAMPLES, _LEAST_SAMPLES = 9, 5
_MEMORY_S = 60.0  # after which a peer that was slow gets another chance
_BRIEF_SHUN_S, _SHUN_S, _MAX_SHUN_S = 0.5, 4.0, 600.0


class Survey:
    """Any thread may use it. `experts` is the mode of `--experts`."""

    def __init__(
        self, pack: Pack, table: ReplicaTable, experts: str, ram_bytes: int, *, always: bool
    ) -> None:
        self._pack, self._table, self._mode = pack, table, experts
        self._ram_bytes, self._always = ram_bytes, always
        self._layers, layout = range(pack.layer_count), pack.experts
        self._dense_bytes = [pack.dense_extent(layer).size for layer in self._layers]
        active_bytes = layout.top_k * layout.shape.size_bytes
        self._expert_bytes = [active_bytes * (layer in layout.layers) for layer in self._layers]
        self._speeds: dict[str, tuple[deque[float], float]] = {}  # samples, and the last's time
        self._shunned: dict[str, tuple[float, float]] = {}  # until when, and for how long

    def record(self, leg: Leg, busy_s: float) -> None:
        """Note what one row took, less the path to its peer or the waits for remote experts."""
        name = leg.place if leg.remote else HERE
        samples, _ = self._speeds.get(name, (deque(maxlen=_SAMPLES), 0))
        samples.append(max(busy_s, 0) / sum(self._read_bytes(leg.place, i) for i in leg.layers))
        self._speeds[name] = samples, time.monotonic()

    def shun(self, peer: str, *, briefly: bool = False) -> None:
        """Keep a holder that failed out of plans, for twice as long if it failed of late."""
        until, last_s = self._shunned.get(peer, (0, 0))
        doubled_s = 2 * last_s if time.monotonic() < until + _MAX_SHUN_S else 0
        for_s = min(max(doubled_s, _BRIEF_SHUN_S if briefly else _SHUN_S), _MAX_SHUN_S)
        self._shunned[peer] = time.monotonic() + for_s, for_s

    def terrain(self, current: Route = ()) -> Terrain:
        """A peer on the `current` route counts as usable until a call to it fails."""
        for known in (self._speeds, self._shunned):
            for forgotten in set(known).difference(self._table.replicas, [HERE]):
                known.pop(forgotten, None)
        in_use = {leg.place for leg in current}
        places = {HERE: self._here(in_use), **self._alone(), **self._holders(in_use)}
        return Terrain(places, self._dense_bytes, self._ram_bytes, self._always)

    def peers_only(self, avoid: Collection[str]) -> Terrain:
        places = {peer: place for peer, place in self._holders(()).items() if peer not in avoid}
        return Terrain(places, self._dense_bytes, 0)

    def predict_s(self, leg: Leg) -> float:
        """For one row through a span."""
        place = self._holder(self._table.replicas[leg.place], leg.layers)
        return place.hop_s + sum(place.layer_s.values())

    def awaited(self, terrain: Terrain, route: Route) -> set[str]:
        """The peers that are not usable just now, and offer a layer that `route` runs here."""
        here = {layer for leg in route if not leg.remote for layer in leg.layers}
        return {
            peer
            for peer, replica in self._table.replicas.items()
            if peer not in terrain.places and not replica.barred
            if here.intersection(self._offered(replica))
        }

    def _holders(self, in_use: Collection[str]) -> dict[str, Place]:
        places = {}
        for peer, replica in self._table.replicas.items():
            usable = not replica.barred if peer in in_use else replica.status is Status.READY
            shunned = self._shunned.get(peer, (0, 0))[0] > time.monotonic()
            if usable and not shunned and (whole := self._offered(replica)):
                places[peer] = self._holder(replica, whole)
        return places

    def _offered(self, replica: Replica) -> list[int]:
        """None of a skewed peer's: no tolerance could audit the drift over many layers."""
        whole = replica.holding.whole_layers if replica.holding and not replica.skewed else ()
        return [layer for layer in whole if layer < len(self._layers)]

    def _holder(self, replica: Replica, layers: Iterable[int]) -> Place:
        pace, expert_bytes = replica.pace, self._pack.experts.shape.size_bytes
        byte_s = self._byte_s(replica.id) or pace.slot_s / expert_bytes
        layer_s = {layer: byte_s * self._read_bytes(replica.id, layer) for layer in layers}
        return Place(layer_s, pace.least_latency_s + PEER_COST_S)

    def _here(self, in_use: Collection[str]) -> Place:
        byte_s = self._byte_s(HERE) or _GUESSED_BYTE_S
        layer_s = {layer: byte_s * self._read_bytes(HERE, layer) for layer in self._layers}
        for layer in self._pack.experts.layers if self._mode != "local" else ():
            layer_s[layer] += self._remote_experts_s(layer, in_use)
        extents = {layer: self._pack.dense_extent(layer) for layer in self._layers}
        fetch_s = {i: _FETCH_BYTE_S * e.size for i, e in extents.items() if not self._has(e)}
        return Place(layer_s, fetch_s=fetch_s)

    def _alone(self) -> dict[str, Place]:
        """With `--experts auto`, the layers whose experts are all on this disk and fit in RAM."""
        layout, byte_s = self._pack.experts, self._byte_s(HERE) or _GUESSED_BYTE_S
        room_bytes, layer_s = self._ram_bytes - sum(self._dense_bytes), {}
        for layer in layout.layers if self._mode == "auto" else ():
            experts = layout.extent(layer, 0)._replace(size=layout.count * layout.shape.size_bytes)
            if experts.size <= room_bytes and self._has(experts):
                room_bytes -= experts.size
                layer_s[layer] = byte_s * self._read_bytes(ALONE, layer)
        return {ALONE: Place(layer_s)} if layer_s else {}

    def _remote_experts_s(self, layer: int, in_use: Collection[str]) -> float:
        """A call to the peers that would be chosen. No span is an option for what they lack."""
        layout = self._pack.experts
        holders = (
            Holder(replica, held, replica.pace.predict_s)
            for replica, held in self._table.holders(layer)
            if replica.status in (Status.READY, Status.LATE) or replica.id in in_use
        )
        parts = choose((1 << layout.count) - 1, layout.top_k, holders)
        slots_each = layout.top_k / layout.count
        waits_s = (
            replica.pace.least_latency_s + replica.pace.slot_s * slots_each * held.bit_count()
            for replica, held, _ in parts
        )
        return max(waits_s, default=0)

    def _read_bytes(self, place: str, layer: int) -> int:
        """The weights that a place reads for one token."""
        runs_experts = place != HERE or self._mode == "local"
        return self._dense_bytes[layer] + runs_experts * self._expert_bytes[layer]

    def _byte_s(self, name: str) -> float | None:
        samples, sampled_at = self._speeds.get(name, ((), 0.0))
        fresh = name == HERE or time.monotonic() - sampled_at < _MEMORY_S
        return statistics.median_low(samples) if fresh and len(samples) >= _LEAST_SAMPLES else None

    def _has(self, extent: Extent) -> bool:
        store = self._pack.store
        return not isinstance(store, Mirror) or store.has(extent)
