"""One request as the scheduler sees it: rows to feed, and outputs to hand to a reader.

The output of a position is its logits, with the token drawn from them. It is first drawn, then
released once that position is checked, and then read.
"""

import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Collection, Sequence
from queue import SimpleQueue
from typing import NamedTuple

import numpy as np

from lumabri.engine.generate.constraints import Constraint, Matcher
from lumabri.engine.generate.drafts.drafter import Drafter, DraftSource
from lumabri.engine.generate.drafts.lookup import LookupDrafter
from lumabri.engine.generate.drafts.speculation import Speculation, Traffic
from lumabri.engine.generate.room import Room
from lumabri.engine.generate.sampler import Sampling
from lumabri.engine.seams import EXACT_REWIND, Carry, Review, State
from lumabri.errors import LumabriError, Tainted
from lumabri.kernels import Floats
from lumabri.telemetry import Progress, no_progress

CHUNK_ROWS = 512
"""The most rows of one job in one pass."""

SCORED_ROWS = 128
"""The same while a reply's prompt is scored, when each row gives a row of logits."""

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
        rows = self.ids[first : first + self._chunk_rows]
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
            self._hold(_NO_TOKEN, _finite(row))
        if self._drawn == len(self.ids):
            self.end = "length"


class ReplyJob(Job):
    """Draws tokens until one of `stop_ids`, or until there are `last_length` with the prompt.

    If it `scores_prompt`, its first outputs are the prompt's own tokens, from the second on. No
    cached state has their logits, so it starts from a new one.
    """

    def __init__(
        self,
        prompt: list[int],
        last_length: int,
        sampling: Sampling,
        stop_ids: Collection[int],
        *,
        speculate: bool,
        draft_source: DraftSource | None = None,
        cache_key: str,
        progress: Progress = no_progress,
        constraint: Constraint | None = None,
        scores_prompt: bool = False,
    ) -> None:
        if scores_prompt:
            super().__init__(prompt, 0, cache_key=None)
            self._chunk_rows = SCORED_ROWS
        else:
            super().__init__(prompt, len(prompt) - 1, cache_key)
        self._prompt_length, self._last_length = len(prompt), last_length
        self._sampling, self._stop_ids, self._progress = sampling, stop_ids, progress
        self._speculate, self._draft_source = speculate, draft_source
        self._constraint = constraint
        self._matcher: Matcher | None = None  # If there is one, it has seen the whole reply.

    def wants_to_guess(self, traffic: Traffic) -> bool:
        return self.speculation.wants_pass(self.ids, self._most_guesses, traffic)

    def use_idle_time(self) -> bool:
        if len(self.ids) > self._prompt_length or self._most_guesses < 1:
            return False
        return any(drafter.read_ahead(self.ids) for drafter in self._drafters())

    def next_turn(self, traffic: Traffic) -> Turn:
        self._report(self.fed)
        return super().next_turn(traffic)

    def accept(self, turn: Turn, logits: Floats, pass_s: float) -> None:
        """Draw as if there were no guesses. One that matches has its next logits ready."""
        known = self.ids[self._drawn + 1 : self._prompt_length][: len(logits)]
        for token, row in zip(known, logits, strict=False):
            self._hold(token, _finite(row))
        if not len(logits := logits[len(known) :]):
            return
        self._report(self._prompt_length)
        if self._last_length == self._prompt_length:
            self.end = "length"
            return
        length = len(self.ids)
        for row in logits:
            if not self._extend(_finite(row)):
                break
        if length == self._prompt_length:
            self.speculation.note_prompt(time.perf_counter() - self.began_at)
        elif len(turn.rows) == len(logits):
            tokens, with_token = len(self.ids) - length, turn.guesses < len(turn.rows)
            self.speculation.note_pass(len(turn.rows), tokens, pass_s, with_token=with_token)

    def observe(self, turn: Turn, rows: Carry) -> None:
        """Rows from the first wrong guess on are left out."""
        count = min(len(turn.rows), len(self.ids) - 1 - turn.first)
        if self._draft_source and self._last_length > self._prompt_length + 1 and count > 0:
            for drafter in self._drafters():
                drafter.observe(turn.first, {name: array[:count] for name, array in rows.items()})

    def go_back(self) -> None:
        super().go_back()
        del self.ids[max(self._drawn + 1, self._prompt_length) :]
        self._matcher = None  # A lie may have led it to a dead end, from which it cannot return.
        self.speculation.restart(())

    def finish(self, error: Exception | None = None) -> None:
        self.speculation.restart(())
        super().finish(error)

    def _extend(self, logits: Floats) -> bool:
        """Draw the next token. Returns whether it was guessed, so that the rows after it stand."""
        assert self.state
        token = self._draw(logits)
        self.ids.append(token)
        self._hold(token, logits)
        if token in self._stop_ids:
            self.end = "stop"
        elif len(self.ids) == self._last_length:
            self.end = "length"
        if self.speculation.confirm(token) and not self.end:
            return True
        self.misses += 1
        self.state.rewind(len(self.ids) - 1)
        return False

    def _draw(self, logits: Floats) -> int:
        if self._constraint is None:
            return self._sampling.draw(logits, self.ids, self._prompt_length)
        self._matcher = self._matcher or self._constraint.follow(self.ids[self._prompt_length :])
        token = self._sampling.draw(logits, self.ids, self._prompt_length, self._matcher.allowed())
        self._matcher.advance(token)
        return token

    @property
    def _most_guesses(self) -> int:
        return min(EXACT_REWIND - 1, self._last_length - len(self.ids) - 1)

    def _guess(self, traffic: Traffic, *, with_token: bool) -> list[int]:
        self._drafters()
        limit = self._most_guesses
        return self.speculation.propose(self.ids, limit, traffic, with_token=with_token)

    def _drafters(self) -> Sequence[Drafter]:
        """They are made when first needed, on the scheduler's thread."""
        if self._speculate and not self.speculation.drafters:
            self.speculation.restart(self._new_drafters())
        return self.speculation.drafters

    def _new_drafters(self) -> list[Drafter]:
        sampling, prompt_length = self._sampling, self._prompt_length

        def draw(logits: Floats, ids: Sequence[int]) -> int:
            return sampling.draw(logits, ids, prompt_length)

        source = self._draft_source
        return [
            LookupDrafter(),
            *([source.begin(self.ids, self.cache_key, draw)] if source else []),
        ]

    def _report(self, done: int) -> None:
        """Only a prompt that takes several passes is worth a progress bar."""
        if len(self.ids) == self._prompt_length > self.reused + CHUNK_ROWS:
            self._progress("Reading the prompt", done, self._prompt_length)


def _finite(logits: Floats) -> Floats:
    if not np.isfinite(logits).all():
        raise LumabriError("the model produced a non-finite logit; check the checkpoint")
    return logits
