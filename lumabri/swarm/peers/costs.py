"""Where the time went that a chatter spent waiting for peers."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from lumabri.telemetry import Tally


class Timing(NamedTuple):
    """The first two are as the peer reports them."""

    compute_s: float
    queue_s: float
    path_s: float  # This is the usual round trip of a small call to it.


def charge(
    tally: Tally, timings: Sequence[Timing], sent_at: float, blocked_at: float, **counts: int
) -> None:
    """Count the wait for a call that ends now, to one peer or to several at once.

    Only the time since `blocked_at` was lost, since the chatter had work of its own until then.
    It is divided as the slowest peer's time was; what the peer cannot account for is transfer.
    """
    now = time.monotonic()
    rest_s = now - sent_at
    lost = (now - blocked_at) / rest_s if rest_s else 0
    compute_s, queue_s, path_s = max(timings, key=sum) if timings else (0, 0, rest_s)
    compute_s = min(compute_s, rest_s)
    queue_s = min(queue_s, rest_s - compute_s)
    path_s = min(path_s, rest_s - compute_s - queue_s)
    tally.add(
        peer_compute_s=lost * compute_s,
        peer_queue_s=lost * queue_s,
        round_trip_s=lost * path_s,
        transfer_s=lost * (rest_s - compute_s - queue_s - path_s),
        **counts,
    )
