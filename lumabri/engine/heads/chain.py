"""Heads that guess one token at a time, each from the row that the guess before it left.

At position t, the first depth takes the trunk's row t and token t + 1, and predicts token t + 2.
A head with several depths gives depth d the row t of depth d - 1, and token t + d + 1. A head with
one depth feeds its own output back in, at the next position.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from lumabri.engine.run.batch import Batch, Segment
from lumabri.engine.run.state import LocalState
from lumabri.engine.seams import Carry, ExpertCall, Experts, Sums
from lumabri.kernels import Floats

STEP_ROWS = 64
"""The first depth reads on when so many rows wait, and a later one catches up by so many."""

MOST_WAITING_ROWS = 512
"""A depth that is further behind begins afresh from there."""


class Depth(Protocol):
    def take(self, carry: Carry) -> Floats:
        """Its input, given what left the trunk's last layer."""

    def advance(self, rows: Floats, ids: NDArray[np.int32], batch: Batch) -> Floats: ...

    def logits(self, rows: Floats) -> Floats: ...


class Chain:
    """A `HeadState`. If it `recycles`, it has one depth."""

    def __init__(self, depths: Sequence[Depth], experts: Experts | None, *, recycles: bool) -> None:
        self._readers = [_Reader(depth, _LastRowExperts(experts)) for depth in depths]
        self._recycles = recycles
        # Output n is the row that predicts guess n. It rests on the guesses before that.
        self._outputs: list[Floats] = []
        self._guesses: list[int] = []

    @property
    def length(self) -> int:
        return self._readers[0].end

    def observe(self, ids: Sequence[int], first: int, rows: Carry) -> None:
        self._outputs, reader = [], self._readers[0]
        reader.put(first, reader.depth.take(rows))
        if len(reader.waiting) > STEP_ROWS:  # The last row stays, since a guess needs its output.
            self._read(0, ids, len(ids), len(reader.waiting) - 1)

    def steps_due(self, guesses: Sequence[int]) -> int | None:
        if not self._recycles and len(guesses) >= len(self._readers):
            return None
        return len(guesses) + 1 - self._outputs_that_hold(guesses)

    def logits(self, ids: Sequence[int], guesses: Sequence[int]) -> Floats | None:
        del self._outputs[self._outputs_that_hold(guesses) :]
        self._guesses, text = list(guesses), [*ids, *guesses]
        for step in range(len(self._outputs), len(guesses) + 1):
            if step and self._recycles:
                rows = self._readers[0].run(self._outputs[-1], [guesses[step - 1]], after=step - 1)
            else:
                is_behind = len(self._readers[step].waiting) > STEP_ROWS
                rows = self._read(step, text, len(ids), STEP_ROWS)
                if is_behind:
                    return None
            self._outputs.append(rows[-1:])
        depth = self._readers[0 if self._recycles else len(guesses)].depth
        row: Floats = depth.logits(self._outputs[len(guesses)])[0]
        return row

    def rewind(self, length: int) -> None:
        """The entry before `length` keeps the token that followed it, which is near enough."""
        self._outputs = []
        for reader in self._readers:
            reader.cut(length)

    def fork(self, length: int) -> "Chain":
        twin = copy.copy(self)
        twin._readers = [reader.copy() for reader in self._readers]
        twin.rewind(length)
        return twin

    def close(self) -> None:
        self.rewind(0)

    def _outputs_that_hold(self, guesses: Sequence[int]) -> int:
        pairs = list(zip(self._guesses, guesses, strict=False))
        agreed = next((n for n, (old, new) in enumerate(pairs) if old != new), len(pairs))
        return min(len(self._outputs), agreed + 1)

    def _read(self, depth: int, text: Sequence[int], known: int, most_rows: int) -> Floats:
        """Run a depth's waiting rows, and hand them on. The first `known` tokens are no guesses."""
        reader = self._readers[depth]
        first, rows = reader.settled, reader.waiting[:most_rows]
        token_at = first + depth + 1
        rows = reader.run(rows, text[token_at : token_at + len(rows)])
        reader.settle(min(len(rows), max(known - token_at, 0)))
        if depth + 1 < len(self._readers):
            following = self._readers[depth + 1]
            following.put(first, rows)
            following.keep_last(MOST_WAITING_ROWS)
        return rows


class _Reader:
    """One depth's cache, and the rows that are not in it for good."""

    _start: int  # This is the position of the cache's first entry.
    settled: int  # The entries before this position rest on no guess.
    waiting: Floats  # These are the rows from there on.

    def __init__(self, depth: Depth, experts: Experts) -> None:
        self.depth, self._experts = depth, experts
        self._begin(0, np.empty(0, np.float32))

    @property
    def end(self) -> int:
        return self.settled + len(self.waiting)

    def put(self, first: int, rows: Floats) -> None:
        self.cut(first)
        if self.end < first:
            self._begin(first, rows[:0])
        self.waiting = np.concatenate([self.waiting, rows]) if len(self.waiting) else rows.copy()

    def keep_last(self, count: int) -> None:
        if len(self.waiting) > count:
            self._begin(self.end - count, self.waiting[-count:])

    def cut(self, end: int) -> None:
        """A window may have to go back further."""
        self.waiting = self.waiting[: max(end - self.settled, 0)]
        if end <= self._start:
            self._begin(end, self.waiting)
        elif end < self.settled:
            self._state.rewind(end - self._start)
            self.settled = self._start + self._state.length

    def run(self, rows: Floats, ids: Sequence[int], after: int = 0) -> Floats:
        """These follow the settled entries, and `after` more."""
        state = self._state
        state.rewind(self.settled - self._start + after)
        batch = Batch([Segment(state.caches, state.length, slice(0, len(rows)))], self._experts)
        state.length += len(rows)
        return self.depth.advance(rows, np.array(ids, np.int32), batch)

    def settle(self, count: int) -> None:
        self.settled, self.waiting = self.settled + count, self.waiting[count:].copy()

    def copy(self) -> "_Reader":
        twin = copy.copy(self)
        twin._state = self._state.fork(self._state.length)
        return twin

    def _begin(self, position: int, waiting: Floats) -> None:
        """The cache counts its positions from here, which attention by distance does not notice."""
        self._state, self.waiting = LocalState(), waiting
        self._start = self.settled = position


class _LastRowExperts:
    """A head with experts has one layer, whose cache is filled before they run.

    Only the last row's output is used, so a prompt reads almost none of them.
    """

    def __init__(self, experts: Experts | None) -> None:
        self._experts = experts

    def start(self, call: ExpertCall) -> Callable[[], Sums]:
        assert self._experts
        last = ExpertCall(call.layer, call.rows[-1:], call.experts[-1:], call.gates[-1:])
        finish = self._experts.start(last)
        return lambda: np.repeat(finish(), len(call.rows), axis=0)

    def close(self) -> None: ...
