"""This machine as one of those that a call is divided among: what it has, and how quick it is."""

import time
from collections import defaultdict

from lumabri.bitset import Bitset
from lumabri.engine.pack import Pack
from lumabri.limits import MIB
from lumabri.store.folder import Folder
from lumabri.store.mirror import Mirror
from lumabri.store.source import Extent
from lumabri.swarm.peers.speed import Rate, RecentMedian
from lumabri.swarm.peers.work import Work

DISK_BYTE_S = 1 / 2e9  # Its disk is taken to be this quick until calls have been timed.

_LEAST_TIMED_BYTES = 4 * MIB  # Too much of a smaller share's time is Python's.
_LISTING_S = 2.0
_MEMORY_S, _OUTDATED_S = 5.0, 60.0


class OwnMachine:
    """`ram_bytes` is for weights. Unless it `runs_experts`, it has none to offer.

    `read_bytes_s` stands in until calls have been timed, which on a span they never are.
    """

    def __init__(
        self, pack: Pack, ram_bytes: int, read_bytes_s: float, *, runs_experts: bool
    ) -> None:
        self.ram_bytes, self._usual_byte_s = ram_bytes, 1 / read_bytes_s
        self.expert_rate, self.dense_rate = Rate(), Rate()
        # Its share of a divided product is slower where it shares memory with a peer.
        self.share_rate = Rate()
        self._meanwhile = defaultdict[int, RecentMedian](RecentMedian)
        self._pack, self._runs_experts, layout = pack, runs_experts, pack.experts
        self._held: dict[int, tuple[Bitset, bytes, float]] = {}
        dense_bytes = pack.dense_bytes(range(pack.layer_count))
        cached = max(ram_bytes - dense_bytes, 0) / sum(map(layout.file_bytes, layout.layers))
        self._usual_expert_byte_s = self._usual_byte_s + DISK_BYTE_S * max(1 - cached, 0)

    def experts(self, layer: int) -> Bitset:
        """Those that are on its disk."""
        store, layout = self._pack.store, self._pack.experts
        if not self._runs_experts:
            return Bitset()
        if not isinstance(store, Mirror):
            return Bitset.below(layout.count)
        held, listed, listed_at = self._held.get(layer, (Bitset(), b"", -_LISTING_S))
        if (now := time.monotonic()) > listed_at + _LISTING_S:
            if (present := store.present(layout.file(layer))) != listed and any(present):
                held = Bitset(e for e in range(layout.count) if store.has(layout.extent(layer, e)))
            self._held[layer] = held, present, now
        return held

    def meanwhile(self, rows: int) -> RecentMedian:
        """Its time on shared experts, between starting the routed ones and turning to its share."""
        return self._meanwhile[rows.bit_length()]

    def has(self, extent: Extent) -> bool:
        store = self._pack.store
        return store.has(extent) if isinstance(store, Mirror) else isinstance(store, Folder)

    def experts_s(self, work: Work) -> float:
        return _predict_s(self.expert_rate, work, self._usual_expert_byte_s)

    def dense_s(self, work: Work) -> float:
        """While no peer works."""
        return self._product_s(work, self.dense_rate, self.share_rate)

    def share_s(self, work: Work) -> float:
        """While peers multiply too."""
        return self._product_s(work, self.share_rate, self.dense_rate)

    def record(self, rate: Rate, work: Work, compute_s: float) -> None:
        if work.read_bytes >= _LEAST_TIMED_BYTES:
            rate.record(work, compute_s)

    def _product_s(self, work: Work, rate: Rate, other: Rate) -> float:
        """By `rate`, unless the other has timed such work much more lately."""
        is_outdated = other.of(work).sampled_at > rate.of(work).sampled_at + _OUTDATED_S
        return _predict_s(other if is_outdated else rate, work, self._usual_byte_s)


def _predict_s(rate: Rate, work: Work, usual_byte_s: float) -> float:
    """A machine that seemed slow gets no share, so only forgetting that can measure it again."""
    measured_s = rate.predict_s(work, usual_byte_s)
    if time.monotonic() < rate.of(work).sampled_at + _MEMORY_S:
        return measured_s
    return min(measured_s, Rate().predict_s(work, usual_byte_s))
