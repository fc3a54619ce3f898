"""One request as the scheduler sees it: rows to feed, and outputs to hand to a reader.

The output of a position is its logits, with the token drawn from them. It is first drawn, then
released once that position is checked, and then read.
"""

import time
from abc import ABC, abstractmethod
from collections import deque
from queue import SimpleQueue
from typing import NamedTuple

import numpy as np

from lumabri.engine.generate.drafts.speculation import Speculation, Traffic
from lumabri.engine.generate.room import Room
from lumabri.engine.seams import Carry, Review, State
from lumabri.errors import LumabriError, Tainted
from lumabri.kernels import Floats

CHUNK_ROWS = 512
"""The most rows of one job in one pass, unless experts come from disk."""

_NO_TOKEN = -1


class Token(NamedTuple):
    id: int
    logits: Floats  # These are from before any bias or penalty.
    drawn_at: float  # This is on the clock of `time.perf_counter`.


class Turn(NamedTuple):
    """One job's rows in a pass."""

    job: "Job"
    state: State
    first: int  # This is the position of the first row.
    rows: list[int]
    guesses: int  # This is how many of the last rows are guesses.
    wanted: int  # This is how many of the last rows need logits.
    misses: int  # This is the job's count when the turn began.

    @property
    def is_stale(self) -> bool:
        """Whether it follows a guess that has proved wrong since."""
        return self.misses != self.job.misses


class Job(ABC):
    """The scheduler's thread owns a job. Its reader calls only `take`, `peek` and `cancel`."""

    _chunk_rows = CHUNK_ROWS

    def __init__(self, ids: list[int], first: int, cache_key: str | None) -> None:
        """Outputs are wanted from position `first` on. With no `cache_key`, nothing is reused."""
        self.ids, self.cache_key = ids, cache_key
        self.state: State | None = None
        self.room = Room()
        self.speculation = Speculation()
        self.reused = 0
        self.passes = 0  # This counts its passes in flight.
        self.misses = 0  # This counts how often it has taken guesses back.
        self.began_at = self.turned_at = 0.0  # These are of its first pass and its latest.
        self.checked = 0
        self.end: str | None = None  # This says why no more will be drawn.
        self.failure: Exception | None = None  # It counts only if what led to it is not refuted.
        self.suspect = False  # It was in a pass that failed, so it has passes of its own for now.
        self.halted = False  # It must take no new turn, since it is about to go back or fail.
        self.setbacks = 0  # This counts how often it has gone back since its last release.
        self.cancelled = False
        self.error: Exception | None = None
        self._first = self._read = self._released = self._drawn = first
        self._outputs: deque[Token] = deque()
        self._sampling_open = self._over = False
        self._news: SimpleQueue[None] = SimpleQueue()

    # The reader's side

    def take(self) -> Token | None:
        """Wait for the next checked output. After a cancel, wait only for open spot checks."""
        while True:
            over = self._over  # Read first, since everything is released before it is set.
            if self.unread and not (self.cancelled or isinstance(self.error, Tainted)):
                self._read += 1
                return self._outputs.popleft()
            if over and self.error:
                raise self.error
            if over or (self.cancelled and not self._sampling_open):
                return None
            self._news.get()

    def peek(self) -> list[int]:
        """The tokens that are drawn and not yet read."""
        return [token.id for token in self._outputs.copy()]

    def cancel(self) -> None:
        """It takes no lock, so a signal handler or a finalizer may call it."""
        self.cancelled = True
        self._news.put(None)

    # The scheduler's side

    @property
    def unread(self) -> int:
        return self._released - self._read

    @property
    def held(self) -> int:
        """How many outputs are drawn, and wait for their check."""
        return self._drawn - self._released

    @property
    def has_released(self) -> bool:
        return self._released > self._first

    @property
    def fed(self) -> int:
        return self.state.length if self.state else 0

    @property
    def prefilling(self) -> bool:
        return self.state is None or self.fed < len(self.ids) - 1

    def wants_to_guess(self, traffic: Traffic) -> bool:
        """Whether it has a use for another pass, though all its tokens have been fed."""
        return False

    def use_idle_time(self) -> bool:
        """Peers are busy, and this machine is not. Returns whether it found something to do."""
        return False

    def next_turn(self, traffic: Traffic) -> Turn:
        """A turn that would have been all guesses may have no rows."""
        assert self.state
        first = self.fed
        stop = first + self._chunk_rows
        if traffic.replies == 1:  # Logits take much RAM, so a long pass ends at the first of them.
            stop = max(stop, min(first + traffic.pass_rows, self._drawn + 1))
        rows = self.ids[first:stop]
        guesses = [] if self.prefilling else self._guess(traffic, with_token=bool(rows))
        rows += guesses
        wanted = max(0, first + len(rows) - max(first, self._drawn))
        return Turn(self, self.state, first, rows, len(guesses), wanted, self.misses)

    @abstractmethod
    def accept(self, turn: Turn, logits: Floats, pass_s: float) -> None:
        """Take the logits of the rows that the turn wanted."""

    def observe(self, turn: Turn, rows: Carry) -> None:  # noqa: B027
        """Take what left the last layer in a turn, after its logits."""

    def release(self, review: Review) -> None:
        self.checked, self._sampling_open = review.checked, review.sampling
        if (released := min(self._drawn, review.checked)) > self._released:
            self._released, self.setbacks = released, 0
            self._news.put(None)

    def fail(self, error: Exception, *, suspect: bool = False) -> None:
        if not self.failure:
            self.failure, self.suspect = error, suspect

    def go_back(self) -> None:
        """Take back every output that has not been released."""
        self.end = self.failure = None
        for _ in range(self.held):
            self._outputs.pop()
        self._drawn = self._released
        self.setbacks += 1
        if self.state:
            self.state.rewind(min(self.checked, self._released))

    def finish(self, error: Exception | None = None) -> None:
        self.error, self._over = error, True
        self._news.put(None)

    def _guess(self, traffic: Traffic, *, with_token: bool) -> list[int]:
        return []

    def _hold(self, token: int, logits: Floats) -> None:
        self._outputs.append(Token(token, logits, time.perf_counter()))
        self._drawn, self.suspect = self._drawn + 1, False


class ReplayJob(Job):
    """Gives the logits of a text that is known, from a new state."""

    def __init__(self, ids: list[int], first: int) -> None:
        super().__init__(ids, first, cache_key=None)

    def accept(self, turn: Turn, logits: Floats, pass_s: float) -> None:
        for row in logits:
            self._hold(_NO_TOKEN, finite(row))
        if self._drawn == len(self.ids):
            self.end = "length"


def finite(logits: Floats) -> Floats:
    if not np.isfinite(logits).all():
        raise LumabriError("the model produced a non-finite logit; check the checkpoint")
    return logits
