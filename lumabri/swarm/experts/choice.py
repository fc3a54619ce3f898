"""Which replicas to use: pure policy, from measured call times.

A set of experts is an `int`, whose bit `e` says whether expert `e` is a member.
"""

import random
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Generic, NamedTuple, TypeVar

Peer = TypeVar("Peer")

PEER_COST_S = 0.0003
"""The chatter's own time for each peer that it calls in a layer."""

_WINDOW = 9
_BULK_SLOTS = 128
_LEADERS = 6
_NEAR_FACTOR, _NEAR_S = 1.5, 0.001


class Pace:
    """How long a peer takes over a call. Medians, so that one hiccup does not lose a good peer.

    A slot is one expert on one row. Large calls are timed apart: they share each pass over the
    weights, but feel the link's bandwidth.
    """

    def __init__(self) -> None:
        self.latency_s = 0.0  # the path, and the peer's queue
        self.slot_s = 0.0
        self._bulk_slot_s = 0.0
        self._latencies: deque[float] = deque(maxlen=_WINDOW)
        self._slots: deque[float] = deque(maxlen=_WINDOW)
        self._bulk_slots: deque[float] = deque(maxlen=_WINDOW)

    @property
    def least_latency_s(self) -> float:
        """The best of late, which a loaded machine disturbs less than it does the median."""
        return min(self._latencies.copy(), default=0.0)

    def record(self, slots: int, elapsed_s: float, compute_s: float) -> None:
        """`compute_s` is the peer's own word, but it only divides what was measured here."""
        if slots < _BULK_SLOTS:
            compute_s = min(compute_s, elapsed_s)
            self.latency_s = _median_with(self._latencies, elapsed_s - compute_s)
            self.slot_s = _median_with(self._slots, compute_s / slots)
        else:
            slot_s = max(elapsed_s - self.latency_s, 0) / slots
            self._bulk_slot_s = _median_with(self._bulk_slots, slot_s)

    def predict_s(self, slots: float) -> float:
        bulk = slots >= _BULK_SLOTS and self._bulk_slot_s
        return self.latency_s + slots * (bulk or self.slot_s)


def _median_with(window: deque[float], sample: float) -> float:
    window.append(sample)
    return sorted(window)[(len(window) - 1) // 2]


class Holder(NamedTuple, Generic[Peer]):
    peer: Peer
    experts: int
    predict_s: Callable[[float], float]


def choose(
    needed: int, slots: int, holders: Iterable[Holder[Peer]], *, spread: bool = False
) -> list[Holder[Peer]]:
    """The fewest and quickest peers for `slots` of the `needed` experts, each with its part.

    Experts that nobody holds are left out. With `spread`, near equals take turns at random.
    """
    ranked = sorted(
        (holder for holder in holders if holder.experts & needed),
        key=lambda holder: holder.predict_s(slots),
    )
    if spread and ranked:
        limit_s = _NEAR_FACTOR * ranked[0].predict_s(slots) + _NEAR_S
        near = [holder for holder in ranked if holder.predict_s(slots) <= limit_s]
        ranked[: len(near)] = random.sample(near, len(near))

    plan = _deal(needed, ranked)
    if len(plan) <= 1:
        return plan

    def cost_s(plan: list[Holder[Peer]]) -> float:
        slots_each = slots / needed.bit_count()
        slowest_s = max(part.predict_s(part.experts.bit_count() * slots_each) for part in plan)
        return slowest_s + PEER_COST_S * len(plan)

    # A slower peer that is needed anyway, or that holds more, may make quicker ones needless.
    leaders = sorted(ranked, key=lambda holder: -(holder.experts & needed).bit_count())[:_LEADERS]
    return min(plan, *(_deal(needed, [leader, *ranked]) for leader in leaders), key=cost_s)


def _deal(needed: int, holders: Sequence[Holder[Peer]]) -> list[Holder[Peer]]:
    """Give each expert to the first peer that holds it."""
    plan = []
    for peer, experts, predict_s in holders:
        if part := experts & needed:
            plan.append(Holder(peer, part, predict_s))
            needed ^= part
    return plan


def shortlist(ranked: Iterable[tuple[Peer, int]], depth: int) -> list[Peer]:
    """The peers that are among the first `depth` holders of some expert, the most needed first."""
    covered = [0] * depth  # covered[n]: the experts that have more than n holders so far
    tiers: list[list[Peer]] = [[] for _ in range(depth)]
    for peer, experts in ranked:
        if experts & ~covered[-1]:
            next(tier for n, tier in enumerate(tiers) if experts & ~covered[n]).append(peer)
            for n in range(depth):
                covered[n], experts = covered[n] | experts, covered[n] & experts
    return [peer for tier in tiers for peer in tier]
