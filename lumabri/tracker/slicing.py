"""Which slices of the dense matrices each near donor should hold.

A donor gets one run of consecutive slices, the same in every matrix, and no two runs overlap.
None needs a second copy, since the chatter has them all.
"""

import heapq
import statistics
from collections.abc import Mapping
from itertools import accumulate
from typing import NamedTuple

from lumabri.bitset import Bitset
from lumabri.kernels import SLICES
from lumabri.tracker.holdings import ExpertHolding

MOST_PEERS = 15
"""With the chatter, these have two slices each. A further call would cost more than it saved."""

_MOST_TO_MEDIAN = 4  # A speed is only its peer's word, so it counts as at most this many medians.
_INCUMBENT = 1.5  # A newcomer must be this many times as quick, to take another's place.


class _Bid(NamedTuple):
    speed_bytes_s: int
    most_slices: int
    is_donor: bool


class Slicing:
    """Divides the slices by speed, as far as each donor's room goes.

    Donors keep their order, and a newcomer goes in the middle, so the others' runs shift least.
    The last slices are left to peers that hold everything, such as the origin.
    """

    def __init__(self) -> None:
        self._bids: dict[bytes, _Bid] = {}
        self._runs: dict[bytes, Bitset] = {}  # none is empty
        # A tracker that has just started keeps to these claims, until it has heard from everyone.
        self._inherited: dict[bytes, Bitset] = {}

    def update(
        self, news: Mapping[bytes, ExpertHolding | None], settled: bool
    ) -> dict[bytes, Bitset]:
        """The runs of the donors in `news`, and of others that must move. `None` has left."""
        before, is_stale = dict(self._runs), settled and bool(self._inherited)
        for key, holding in news.items():
            old, bid = self._bids.pop(key, None), _bid(holding)
            if bid and old:  # Or one peer's changing claim would keep all the others fetching.
                bid = bid._replace(speed_bytes_s=old.speed_bytes_s)
            is_stale |= bid != old
            if holding and bid:
                self._bids[key] = bid
                if holding.claimed_slices and not old:
                    self._inherited[key] = self._runs[key] = holding.claimed_slices
        if is_stale:
            kept = {} if settled else self._inherited
            self._inherited = {key: run for key, run in kept.items() if key in self._bids}
            self._runs = self._divide() | self._inherited
        donors = [key for key, holding in news.items() if holding and holding.is_donor]
        moved = [key for key in before | self._runs if before.get(key) != self._runs.get(key)]
        moved = [key for key in moved if key in self._bids]
        return {key: self._runs.get(key, Bitset()) for key in (*donors, *moved)}

    def _divide(self) -> dict[bytes, Bitset]:
        bids, runs = self._bids, self._runs

        def merit(key: bytes) -> tuple[float, bytes]:
            return bids[key].speed_bytes_s * (_INCUMBENT if key in runs else 1), key

        chosen = {key: bids[key] for key in heapq.nlargest(MOST_PEERS, bids, key=merit)}
        donors = sorted(key for key in chosen if bids[key].is_donor)
        order = sorted((key for key in donors if key in runs), key=lambda key: runs[key].end)
        middle = (len(order) + 1) // 2
        order[middle:middle] = (key for key in donors if key not in runs)
        counts = _apportion(chosen)
        ends = zip(order, accumulate(counts[key] for key in order), strict=True)
        return {key: Bitset(range(end - counts[key], end)) for key, end in ends if counts[key]}


def _bid(holding: ExpertHolding | None) -> _Bid | None:
    if not (holding and holding.takes_stripes and holding.most_slices):
        return None
    return _Bid(holding.speed_bytes_s, holding.most_slices, holding.is_donor)


def _apportion(bids: Mapping[bytes, _Bid]) -> dict[bytes, int]:
    """Each slice goes to the peer that would then finish soonest, among those with room."""
    median = statistics.median_low([bid.speed_bytes_s for bid in bids.values()] or [0])
    speeds = {key: min(bid.speed_bytes_s, _MOST_TO_MEDIAN * median) for key, bid in bids.items()}
    finishes = (
        (count / speeds[key], key)
        for key, bid in bids.items()
        for count in range(1, bid.most_slices + 1)
    )
    takers = [key for _, key in heapq.nsmallest(SLICES, finishes)]
    return {key: takers.count(key) for key in bids}
