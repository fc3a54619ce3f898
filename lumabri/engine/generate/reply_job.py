"""The job that draws a reply: its sampling, its constraint and its guesses."""

import time
from collections.abc import Collection, Sequence

from lumabri.engine.generate.constraints import Constraint, Matcher
from lumabri.engine.generate.drafts.drafter import Drafter, DraftSource
from lumabri.engine.generate.drafts.lookup import LookupDrafter
from lumabri.engine.generate.drafts.speculation import Traffic
from lumabri.engine.generate.job import CHUNK_ROWS, Job, Turn, finite
from lumabri.engine.generate.sampler import Sampling
from lumabri.engine.seams import EXACT_REWIND, Carry
from lumabri.kernels import Floats
from lumabri.telemetry import Progress, no_progress

SCORED_ROWS = 128
"""The same while a reply's prompt is scored, when each row gives a row of logits."""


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
            self._hold(token, finite(row))
        if not len(logits := logits[len(known) :]):
            return
        self._report(self._prompt_length)
        if self._last_length == self._prompt_length:
            self.end = "length"
            return
        length = len(self.ids)
        for row in logits:
            if not self._extend(finite(row)):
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
