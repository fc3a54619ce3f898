"""Which peers are worth a connection: pure policy."""

from collections.abc import Iterable
from typing import TypeVar

from lumabri.bitset import Bitset

Peer = TypeVar("Peer")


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
