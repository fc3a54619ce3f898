"""A conversation that a holder keeps, as the chatter believes it to be."""

import itertools
from collections import deque
from dataclasses import dataclass

from lumabri.limits import MAX_SPAN_CONVERSATIONS, MAX_SPAN_FEEDS
from lumabri.rpc.span_wire import landing, read_reach
from lumabri.v1.span_pb2 import SpanFork, SpanReach

# A peer may forget a conversation a few times, and is forgiven after some new rows of it.
_MAX_LAPSES, _LAPSE_ROWS = 3, 32


class Notes:
    """What goes with a stage's next request.

    A fork that falls out costs a replay, and a close that does waits for the peer's own expiry.
    """

    def __init__(self) -> None:
        self.numbers = itertools.count(1)
        self.forks: deque[SpanFork] = deque(maxlen=MAX_SPAN_FEEDS)
        self.closed: deque[int] = deque(maxlen=MAX_SPAN_CONVERSATIONS)


@dataclass(eq=False)
class SentRows:
    """One conversation's rows in a call that is in flight."""

    state: "SpanState"
    sent: range
    wanted: range  # A rewind shortens this, and the rest of the output is then stale.
    onward: "SentRows | None" = None  # These are the same rows at the holder that is forwarded to.

    def withdraw(self, first: int = 0) -> None:
        """Take back the rows from `first` on, and with them every later row of the state."""
        if self.wanted and first < self.wanted.stop:
            self.state.rewind(max(first, self.wanted.start))


class SpanState:
    """A `State`. It only takes notes, and a reply says if the peer has forgotten something."""

    def __init__(self, notes: Notes) -> None:
        self.number, self.length = next(notes.numbers), 0
        self._notes, self._reach = notes, SpanReach()
        self._in_flight: deque[SentRows] = deque()
        self._lapses = 0
        self._forgiven_at = 0  # At this length its lapses stop counting.

    @property
    def answered(self) -> int:
        return self._in_flight[0].sent.start if self._in_flight else self.length

    @property
    def is_forgetful(self) -> bool:
        return self._lapses > _MAX_LAPSES

    def feed(self, rows: int) -> SentRows:
        positions = range(self.length, self.length + rows)
        self.length = positions.stop
        self._in_flight.append(SentRows(self, positions, positions))
        return self._in_flight[-1]

    def note_answer(self, reach: SpanReach) -> None:
        """The oldest rows in flight have been run."""
        rows = self._in_flight.popleft()
        if rows.wanted.stop >= self._forgiven_at:
            self._lapses = 0
        self._reach, rows.wanted = read_reach(reach), range(0)

    def note_lapse(self, length: int) -> None:
        """The peer has only this many positions."""
        if not self._lapses:
            self._forgiven_at = self.answered + _LAPSE_ROWS
        self._lapses += 1
        self._cut(length)

    def rewind(self, length: int) -> None:
        if length < self.length:
            self._cut(length if length >= self.answered else landing(self._reach, length))

    def fork(self, length: int) -> "SpanState":
        twin = SpanState(self._notes)
        twin.length, twin._reach = self.answered, self._reach
        twin.rewind(length)
        if twin.length:
            fork = SpanFork(conversation=twin.number, source=self.number, length=twin.length)
            self._notes.forks.append(fork)
        return twin

    def close(self) -> None:
        self._cut(0)
        self._notes.closed.append(self.number)

    def _cut(self, length: int) -> None:
        self.length = length
        for rows in [rows for rows in self._in_flight if rows.wanted.stop > length]:
            rows.wanted = range(rows.sent.start, length)
            if not rows.wanted:
                self._in_flight.remove(rows)
            if rows.onward:
                rows.onward.withdraw(length)
