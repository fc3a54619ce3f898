"""Shares an executor's cores among chatters, and merges their rows into one pass over the weights.

There is no worker thread. A call that finds the cores free runs on its own thread, so a lone
chatter pays for no hand-off. Otherwise it waits, and each pass ends by waking the next one's owner.
"""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lumabri.engine.seams import ExpertCall, Experts, ProductCall, Products
from lumabri.errors import Unavailable
from lumabri.kernels import ExpertShape
from lumabri.limits import MAX_ROWS_PER_CALL, MAX_WAITING_CALLS_PER_CHATTER, MAX_WAITING_ROWS
from lumabri.rpc.status import Overloaded

TURN_ROWS = 128
"""The most rows in a turn while others are about, so that a long prompt cannot stall a reply."""

LEAST_PASS_ROWS = 32
"""However short RAM is, a pass takes this many rows, since each reads its weights again."""

_COMPANY_S = 2.0  # how long after its call another chatter counts as being about


Call = ExpertCall | ProductCall
Result = NDArray[Any]  # It is sums, or a product, with a row for each of the call's.


class Timed(NamedTuple):
    result: Result
    queue_s: float
    compute_s: float


@dataclass(eq=False)
class _QueuedCall:
    call: Call
    woken: threading.Event = field(default_factory=threading.Event)
    batch: list["_QueuedCall"] = field(default_factory=list)  # if its thread runs the pass
    result: Result | Exception | None = None
    compute_s: float = 0


def rows_that_fit(shape: ExpertShape, size_bytes: int, call: ExpertCall) -> int:
    """How many rows like this call's a pass over the experts can take in so much RAM."""
    # A row is there as it came, as the kernel lays it out, and as two sets of 8-byte sums.
    row_bytes = 24 * shape.width + 4 * shape.inner * call.experts.shape[1]
    return max(size_bytes // row_bytes, LEAST_PASS_ROWS)


class Batcher:
    """Chatters take turns, however many calls or rows each has waiting. Any thread may call."""

    def __init__(
        self,
        experts: Experts,
        pass_rows: Callable[[ExpertCall], int] = lambda _: MAX_ROWS_PER_CALL,
        products: Products | None = None,
        *,
        from_disk: bool = False,
    ) -> None:
        """`pass_rows` gives the most rows like a call's that one pass over experts may take.

        If experts come `from_disk`, turns are long, since even a short one reads most of a layer.
        """
        self._experts: Experts | None = experts
        self._products = products
        self._pass_rows = pass_rows
        self._turn_rows = MAX_ROWS_PER_CALL if from_disk else TURN_ROWS
        self._lock = threading.Lock()
        self._busy = False
        self._queues: dict[Hashable, deque[_QueuedCall]] = {}  # in the order of their turns
        self._rows = 0  # admitted, and not yet answered
        self._calls: dict[Hashable, int] = {}  # likewise
        self._last_chatter: Hashable = None
        self._company_until = 0.0
        self.called_at = -math.inf

    def run(self, chatter: Hashable, call: Call) -> Timed:
        """Run a call whose sizes agree, or raise `Overloaded` at once."""
        self.called_at = began = time.monotonic()
        with self._lock:
            self._admit(chatter, rows := call.row_count, began)
        try:
            if rows == 1 or rows <= (most := self._rows_in_a_turn(call, began)):
                sums, compute_s = self._turn(chatter, call)
            else:
                sums, compute_s = self._several_turns(chatter, call, most)
        finally:
            with self._lock:
                self._rows -= rows
                if calls := self._calls.pop(chatter) - 1:
                    self._calls[chatter] = calls
        return Timed(sums, max(time.monotonic() - began - compute_s, 0), compute_s)

    def close(self) -> None:
        """Let go of the weights, whose files an idle stream would otherwise keep mapped."""
        self._experts = self._products = None

    def _most_rows(self, call: Call) -> int:
        """A product needs no more RAM than its messages have."""
        return self._pass_rows(call) if isinstance(call, ExpertCall) else MAX_ROWS_PER_CALL

    def _rows_in_a_turn(self, call: Call, now: float) -> int:
        rows = self._most_rows(call)
        return rows if now > self._company_until else min(rows, self._turn_rows)

    def _admit(self, chatter: Hashable, rows: int, now: float) -> None:
        calls = self._calls.get(chatter, 0)
        # Half of the room is kept for chatters with nothing here yet, which one cannot crowd out.
        room = MAX_WAITING_ROWS // 2 if calls else MAX_WAITING_ROWS
        if self._rows + rows > room or calls >= MAX_WAITING_CALLS_PER_CHATTER:
            raise Overloaded("this executor is overloaded; use another, or try again shortly")
        self._rows += rows
        self._calls[chatter] = calls + 1
        if self._last_chatter not in (None, chatter):
            self._company_until = now + _COMPANY_S
        self._last_chatter = chatter

    def _several_turns(self, chatter: Hashable, call: Call, rows: int) -> tuple[Result, float]:
        sums, total_s = None, 0.0
        parts: Iterable[Call] = call.cut(rows)
        for number, part in enumerate(parts):
            part_sums, compute_s = self._turn(chatter, part)
            if sums is None:
                sums = np.empty((call.row_count, part_sums.shape[1]), part_sums.dtype)
            sums[number * rows : (number + 1) * rows] = part_sums
            total_s += compute_s
        assert sums is not None
        return sums, total_s

    def _turn(self, chatter: Hashable, call: Call) -> tuple[Result, float]:
        with self._lock:
            queued = _QueuedCall(call) if self._busy else None
            if queued:
                self._queues.setdefault(chatter, deque()).append(queued)
            self._busy = True
        if queued:
            return self._await_turn(queued)
        try:
            began = time.monotonic()
            return self._start(call)(), time.monotonic() - began
        finally:
            self._pass_on()

    def _await_turn(self, queued: _QueuedCall) -> tuple[Result, float]:
        queued.woken.wait()
        batch, queued.batch = queued.batch, []
        if batch:
            self._compute(batch)
            self._pass_on()
            for other in batch[1:]:
                other.woken.set()
        if isinstance(queued.result, Exception):
            raise queued.result
        assert queued.result is not None
        return queued.result, queued.compute_s

    def _pass_on(self) -> None:
        """Give the cores to the first call of the next pass."""
        with self._lock:
            following = self._next_batch() if self._queues else None
            self._busy = bool(following)
        if following:
            following[0].batch = following
            following[0].woken.set()

    def _next_batch(self) -> list[_QueuedCall]:
        """The call whose turn it is, and each other chatter's next, if it is for the same layer."""
        batch: list[_QueuedCall] = []
        room = 0
        for chatter, queue in list(self._queues.items()):
            call = queue[0].call
            if not batch:
                room = min(2 * self._turn_rows, self._most_rows(call))
            if not batch or (_kind(call) == _kind(batch[0].call) and call.row_count <= room):
                batch.append(queue.popleft())
                room -= call.row_count
                del self._queues[chatter]
                if queue:
                    self._queues[chatter] = queue
        return batch

    def _start(self, call: Call) -> Callable[[], Result]:
        experts, products = self._experts, self._products
        if isinstance(call, ExpertCall) and experts:
            return experts.start(call)
        if isinstance(call, ProductCall) and products:
            return products.start(call)
        raise Unavailable("these weights are no longer held here; ask the tracker again")

    def _compute(self, batch: Sequence[_QueuedCall]) -> None:
        began = time.monotonic()
        try:
            sums = self._start(_merged([queued.call for queued in batch]))()
        except Exception as error:
            batch[0].result = error
            # One chatter's overflow must not fail the others.
            for queued in batch if len(batch) > 1 else ():
                self._compute([queued])
        else:
            for queued in batch:
                queued.result, sums = sums[: queued.call.row_count], sums[queued.call.row_count :]
                queued.compute_s = time.monotonic() - began


def _kind(call: Call) -> Hashable:
    if isinstance(call, ProductCall):
        return call.matrix, call.slices
    return call.layer, call.experts.shape[1]


def _merged(calls: Sequence[Any]) -> Call:
    """They are all of one kind."""
    first: Call = calls[0]
    if len(calls) == 1:
        return first
    if isinstance(first, ProductCall):
        return replace(first, rows=np.concatenate([call.rows for call in calls], axis=1))
    fields = zip(*((call.rows, call.experts, call.gates) for call in calls), strict=True)
    return ExpertCall(first.layer, *map(np.concatenate, fields))
