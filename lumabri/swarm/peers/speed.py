"""How quick a peer has been of late."""

import math
import time
from collections import deque

_WINDOW = 9
_BULK_SLOTS = 128


class RecentMedian:
    """Of the last few samples, so that one hiccup does not lose a good peer. It starts at 0."""

    def __init__(self) -> None:
        self.value = 0.0
        self.sampled_at = -math.inf
        self._samples: deque[float] = deque(maxlen=_WINDOW)

    @property
    def least(self) -> float:
        """A loaded machine disturbs this less than it does the median."""
        return min(self._samples.copy(), default=0.0)

    @property
    def is_settled(self) -> bool:
        return len(self._samples) > _WINDOW // 2

    def add(self, sample: float) -> None:
        self._samples.append(sample)
        ordered = sorted(self._samples.copy())
        self.value, self.sampled_at = ordered[(len(ordered) - 1) // 2], time.monotonic()


class Speed:
    """All in seconds. A slot is one expert on one row."""

    def __init__(self) -> None:
        self.latency = RecentMedian()  # This covers the path, and the peer's queue.
        self.slot = RecentMedian()
        # A large call shares each pass over the weights, but feels the link's bandwidth.
        self.bulk_slot = RecentMedian()
        self.weight_byte = RecentMedian()  # This is for a byte that a span reads for one row.
        self.block = RecentMedian()  # This is for a block of a file.
        self.connect_s = 0.0  # It stands in for that, until a block has come.

    def record_call(self, slots: int, elapsed_s: float, compute_s: float) -> None:
        """`compute_s` is the peer's own word, but it only divides what was measured here."""
        if slots < _BULK_SLOTS:
            compute_s = min(compute_s, elapsed_s)
            self.latency.add(elapsed_s - compute_s)
            self.slot.add(compute_s / slots)
        else:
            self.bulk_slot.add(max(elapsed_s - self.latency.value, 0) / slots)

    def predict_call_s(self, slots: float) -> float:
        bulk = slots >= _BULK_SLOTS and self.bulk_slot.value
        return self.latency.value + slots * (bulk or self.slot.value)
