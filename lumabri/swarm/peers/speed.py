"""How quick a machine has been of late."""

import math
import time

from lumabri.limits import KIB
from lumabri.swarm.peers.work import Work

# Learning from a call adds a tenth to its cost, so only one is learnt from in this time.
_TIMING_GAP_S = 0.01
_WINDOW, _WIDEST_WINDOW = 9, 49
# Matrices differ in speed, so a rate from a few calls would depend on which ones they were.
_RATE_SPAN_S = 0.5
# Up to the first number of rows for each weight, a call waits for memory. From the second on, it
# waits for arithmetic. Until that is measured, it is taken to begin at the third.
_FEW_ROWS, _MANY_ROWS, _USUAL_ROWS = 2, 8, 4
_LARGE_CALL_BYTES = 64 * KIB
# An unmeasured link is taken for a gigabit, or for that much less as it is longer than this.
_GIGABIT_BYTE_S, _WIRED_S = 8e-9, 0.001
_DECAY = 0.9


class RecentMedian:
    """Of the last few samples, so that one hiccup does not lose a good peer. It starts at 0.

    Earlier ones count too while they are younger than `span_s`. With those it is a mean, which
    leaves out as many at each end as the median does.
    """

    def __init__(self, span_s: float = 0) -> None:
        self.value = 0.0
        self.sampled_at = -math.inf
        self._span_s = span_s
        self._samples: list[tuple[float, float]] = []  # Each comes with its time.

    @property
    def least(self) -> float:
        """A loaded machine disturbs this less than it does the median."""
        return min(self._samples)[0] if self._samples else 0.0

    @property
    def is_due(self) -> bool:
        return time.monotonic() > self.sampled_at + _TIMING_GAP_S

    @property
    def is_settled(self) -> bool:
        return len(self._samples) > _WINDOW // 2

    def add(self, sample: float) -> None:
        now = time.monotonic()
        samples = [*self._samples, (sample, now)][-_WIDEST_WINDOW:]
        while len(samples) > _WINDOW and samples[0][1] <= now - self._span_s:
            del samples[0]
        self._samples, self.sampled_at = samples, now
        middle = sorted(samples)
        for _ in range(_WINDOW // 2):
            middle = middle[1:-1] or middle[:1]
        self.value = sum(each for each, _ in middle) / len(middle)


class Rate:
    """The seconds for a byte of one kind of weights: to read it, and to multiply a row by it."""

    def __init__(self) -> None:
        self.read = RecentMedian(_RATE_SPAN_S)
        self.product = RecentMedian()
        # Between few rows and many, either can be the limit, so such calls tell of no others.
        self.short_product = RecentMedian()
        self._recorded_at = -math.inf

    @property
    def is_due(self) -> bool:
        """Whether a call that ends now is worth recording."""
        return time.monotonic() > self._recorded_at + _TIMING_GAP_S

    def of(self, work: Work) -> RecentMedian:
        """The measurement that such a call adds to."""
        if work.rows <= _FEW_ROWS:
            return self.read
        return self.short_product if work.rows < _MANY_ROWS else self.product

    def record(self, work: Work, compute_s: float) -> None:
        if work.read_bytes:
            rows = work.rows if work.rows > _FEW_ROWS else 1
            self.of(work).add(compute_s / work.read_bytes / rows)
            self._recorded_at = time.monotonic()

    def predict_s(self, work: Work, usual_read_s: float = 0) -> float:
        """`usual_read_s` stands in until reading has been measured."""
        if (median := self.of(work)) is self.short_product and median.value:
            return work.read_bytes * work.rows * median.value
        read_s = self.read.value or usual_read_s
        product_s = min(self.product.value or read_s / _USUAL_ROWS, read_s)
        return work.read_bytes * max(read_s, work.rows * product_s)


class Speed:
    """All in seconds."""

    def __init__(self) -> None:
        self.latency = RecentMedian()  # This covers the path, and the peer's queue.
        self.wire_byte = RecentMedian()
        self.experts, self.dense = Rate(), Rate()
        self.weight_byte = RecentMedian()  # This is for a byte that a span reads for one row.
        self.block = RecentMedian()  # This is for a block of a file.
        self.connect_s = 0.0  # It stands in for that, until a block has come.
        self._floors_s: dict[RecentMedian, float] = {}

    @property
    def wire_byte_s(self) -> float:
        return self.wire_byte.value or _GIGABIT_BYTE_S * max(self.latency.value / _WIRED_S, 1)

    def record_call(
        self, rate: Rate, work: Work, elapsed_s: float, compute_s: float, *, is_exact: bool = True
    ) -> None:
        """`compute_s` is the peer's own word, but it only divides what was measured here.

        Unless `elapsed_s` `is_exact`, the reply lay unread for a while. To leave such calls out
        would count only the late ones, so each counts as a little quicker than usual, down
        to half of what was usual at the last exact time.
        """
        compute_s = min(compute_s, elapsed_s)
        rate.record(work, compute_s)
        rest_s = elapsed_s - compute_s
        if work.wire_bytes < _LARGE_CALL_BYTES:
            sample_s = max(rest_s - work.wire_bytes * self.wire_byte.value, rest_s / 2)
            median, usual_s = self.latency, self.latency.value
        else:
            sample_s = max(rest_s - self.latency.value, rest_s / 8) / work.wire_bytes
            median, usual_s = self.wire_byte, self.wire_byte_s
        if is_exact:
            self._floors_s[median] = min(sample_s, usual_s or sample_s) / 2
        else:
            floor_s = self._floors_s.setdefault(median, usual_s / 2)
            sample_s = min(sample_s, max(_DECAY * usual_s, floor_s))
        median.add(sample_s)

    def predict_experts_s(self, work: Work) -> float:
        """All of a call, if it has the peer to itself."""
        path_s = self.latency.value + work.wire_bytes * self.wire_byte.value
        return path_s + self.experts.predict_s(work)
