"""From token ids to token ids."""

import hashlib
import time
from collections.abc import Collection, Iterable, Iterator
from itertools import islice
from typing import Self

import numpy as np

from lumabri.engine.errors import ContextFull, ModelClosed
from lumabri.engine.generate.constraints import Constraint
from lumabri.engine.generate.drafts.drafter import DraftSource
from lumabri.engine.generate.job import Job, ReplayJob, Token
from lumabri.engine.generate.reply_job import ReplyJob
from lumabri.engine.generate.room import Room
from lumabri.engine.generate.sampler import Sampling, check_whole
from lumabri.engine.generate.scheduler import Scheduler
from lumabri.engine.pack import Pack
from lumabri.engine.seams import Layers
from lumabri.errors import BadInput
from lumabri.kernels import Floats
from lumabri.telemetry import Progress, no_progress

__all__ = ["Generation", "Generator", "Token", "list_ids"]


def list_ids(ids: Iterable[int]) -> list[int]:
    if not isinstance(ids, Iterable):
        raise BadInput(f"the prompt is {ids!r:.40}; give a list of token ids")
    return list(ids)


class Generation:
    """The checked tokens of one reply, which is computed from when the first is asked for.

    Its figures cover what has been read, however far the reply has run ahead.
    """

    def __init__(self, scheduler: Scheduler, job: Job) -> None:
        self.token_ids: list[int] = []  # A stop token is included.
        self.finish_reason: str | None = None  # It is "stop", "length" or "cancelled".
        self.prefill_s = 0.0  # This runs until the first token is drawn,
        self.decode_s = 0.0  # and this from there until the last is read.
        self._scheduler, self._job = scheduler, job
        self._digest = hashlib.sha256()
        self._started_at: float | None = None

    def __del__(self) -> None:
        # Not `weakref.finalize`, which would hold the job, whose error's traceback holds us.
        self.cancel()

    @property
    def logits_sha256(self) -> str:
        return self._digest.hexdigest()

    @property
    def reused(self) -> int:
        """How many tokens of the prompt were not computed again."""
        return self._job.reused

    @property
    def guesses(self) -> tuple[int, int]:
        """How many tokens were guessed and fed, and how many of those were then drawn."""
        return self._job.speculation.made, self._job.speculation.accepted

    @property
    def unchecked_ids(self) -> list[int]:
        """For any thread: the tokens drawn after `token_ids`, which a check may yet take back."""
        return self._job.peek()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Token:
        if (token := self._take()) is None:
            raise StopIteration
        assert self._started_at is not None
        if self.token_ids:
            self.decode_s = time.perf_counter() - self._started_at - self.prefill_s
        else:
            self.prefill_s = token.drawn_at - self._started_at
        self.token_ids.append(token.id)
        self._digest.update(token.logits.data)
        return token

    def prompt_tokens(self, count: int) -> Iterator[Token]:
        """The first outputs of a reply that scores its prompt, which are no part of the reply."""
        return islice(iter(self._take, None), count)

    def keep_within(self, room: Room) -> None:
        """Call this before the first token is asked for."""
        self._job.room = room

    def cancel(self) -> None:
        """For any thread. The iteration ends as soon as no spot check of its tokens is open."""
        self._job.cancel()
        self._scheduler.wake()

    def close(self) -> None:
        """Stop now, without waiting for spot checks. The state is kept for a later prompt."""
        end = self._job.end  # A job has its last token before it has an end.
        self.finish_reason = self.finish_reason or (not self._job.peek() and end) or "cancelled"
        self.cancel()

    def _take(self) -> Token | None:
        if self.finish_reason:
            return None
        if self._started_at is None:
            started_at = time.perf_counter()
            self._scheduler.add(self._job)
            self._started_at = started_at
        if (token := self._job.take()) is None:
            self.close()
        self._scheduler.wake()
        return token


class Generator:
    """For any thread. Concurrent replies share passes, and each is what it would be alone."""

    def __init__(
        self,
        pack: Pack,
        layers: Layers,
        context: int | None = None,
        speculate: bool = True,
        pass_rows: int = 0,
    ) -> None:
        check_whole("context", 0 if context is None else context)
        if context is not None and not 1 < context <= pack.max_context:
            raise BadInput(
                f"a context of {context} tokens does not suit this model; "
                f"set --ctx to between 2 and {pack.max_context}"
            )
        self.context = context or pack.max_context
        self._vocab_size, self._speculate = pack.vocab_size, speculate
        self.draft_source: DraftSource | None = None  # It guesses beside the lookup.
        self._scheduler = Scheduler(pack.ends(), layers, self.context, pass_rows)

    def logits(self, ids: Iterable[int]) -> Floats:
        """One row for each position."""
        return np.stack(list(self.replay(ids, 0)))

    def replay(self, ids: Iterable[int], first: int) -> Iterator[Floats]:
        """The logits of each position from `first` on, made in batched passes from a new state."""
        job = ReplayJob(self._prompt(ids, self.context), first)
        return (token.logits for token in Generation(self._scheduler, job))

    def generate(
        self,
        prompt_ids: Iterable[int],
        sampling: Sampling,
        max_new: int | None = None,
        stop_ids: Collection[int] = (),
        progress: Progress = no_progress,
        cache_key: str = "",
        constraint: Constraint | None = None,
        scores_prompt: bool = False,
    ) -> Generation:
        """Replies with different `cache_key`s never start from each other's prefixes."""
        ids = self._prompt(prompt_ids, self.context - 1)
        self._check_ids(sampling.logit_bias)
        check_whole("max_new", 0 if max_new is None else max_new)
        if max_new is not None and max_new < (0 if scores_prompt else 1):
            raise BadInput(f"max_new is {max_new}; ask for at least one token")
        if not callable(progress):
            raise BadInput(f"progress is {progress!r:.40}; give a function of label, done, total")
        last = min(self.context, len(ids) + (self.context if max_new is None else max_new))
        job = ReplyJob(
            ids,
            last,
            sampling,
            stop_ids,
            speculate=self._speculate,
            draft_source=self.draft_source,
            cache_key=cache_key,
            progress=progress,
            constraint=constraint,
            scores_prompt=scores_prompt,
        )
        return Generation(self._scheduler, job)

    def forget(self) -> bool:
        if self.draft_source:
            self.draft_source.forget()
        return self._scheduler.forget()

    def close(self) -> None:
        self._scheduler.close()

    def _prompt(self, ids: Iterable[int], longest: int) -> list[int]:
        if self._scheduler.closed:
            raise ModelClosed()
        prompt = list_ids(ids)
        if not prompt:
            raise BadInput("the prompt is empty; give at least one token")
        if len(prompt) > longest:
            raise ContextFull(f"{len(prompt)} tokens", self.context)
        self._check_ids(prompt)
        return list(map(int, prompt))

    def _check_ids(self, ids: Iterable[int]) -> None:
        for token in ids:
            check_whole("a token id", token)
            if not 0 <= token < self._vocab_size:
                raise BadInput(f"there is no token {token}; use ids below {self._vocab_size}")
