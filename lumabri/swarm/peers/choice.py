"""Which peers to call for a layer's experts: pure policy, from predicted times."""

import random
from collections.abc import Callable, Iterable, Sequence
from typing import Generic, NamedTuple, TypeVar

from lumabri.bitset import Bitset

Peer = TypeVar("Peer")

PEER_COST_S = 0.0003
"""The chatter's own time for each peer that it calls in a layer."""

_LEADERS = 6
_NEAR_FACTOR, _NEAR_S = 1.5, 0.001


class Candidate(NamedTuple, Generic[Peer]):
    peer: Peer
    experts: Bitset
    predict_s: Callable[[float], float]  # It is given a number of slots.


def choose(
    needed: Bitset, slots: int, candidates: Iterable[Candidate[Peer]], *, spread: bool = False
) -> list[Candidate[Peer]]:
    """The fewest and quickest peers for `slots` of the `needed` experts, each with its part.

    Experts that nobody holds are left out. With `spread`, near equals take turns at random.
    """
    ranked = sorted(
        (candidate for candidate in candidates if candidate.experts & needed),
        key=lambda candidate: candidate.predict_s(slots),
    )
    if spread and ranked:
        limit_s = _NEAR_FACTOR * ranked[0].predict_s(slots) + _NEAR_S
        near = [candidate for candidate in ranked if candidate.predict_s(slots) <= limit_s]
        ranked[: len(near)] = random.sample(near, len(near))

    parts = _deal(needed, ranked)
    if len(parts) <= 1:
        return parts

    def cost_s(parts: list[Candidate[Peer]]) -> float:
        slots_each = slots / len(needed)
        slowest_s = max(part.predict_s(len(part.experts) * slots_each) for part in parts)
        return slowest_s + PEER_COST_S * len(parts)

    # A slower peer that is needed anyway, or that holds more, may make quicker ones needless.
    leaders = sorted(ranked, key=lambda candidate: -len(candidate.experts & needed))[:_LEADERS]
    return min(parts, *(_deal(needed, [leader, *ranked]) for leader in leaders), key=cost_s)


def _deal(needed: Bitset, candidates: Sequence[Candidate[Peer]]) -> list[Candidate[Peer]]:
    """Give each expert to the first peer that holds it."""
    parts = []
    for peer, experts, predict_s in candidates:
        if part := experts & needed:
            parts.append(Candidate(peer, part, predict_s))
            needed -= part
    return parts


def shortlist(ranked: Iterable[tuple[Peer, Bitset]], depth: int) -> list[Peer]:
    """The peers that are among the first `depth` holders of something, the most needed first."""
    covered = [Bitset()] * depth  # `covered[n]` has what more than n peers hold so far.
    tiers: list[list[Peer]] = [[] for _ in range(depth)]
    for peer, held in ranked:
        if held - covered[-1]:
            next(tier for n, tier in enumerate(tiers) if held - covered[n]).append(peer)
            for n in range(depth):
                covered[n], held = covered[n] | held, covered[n] & held
    return [peer for tier in tiers for peer in tier]
