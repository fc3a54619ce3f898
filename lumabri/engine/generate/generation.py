"""From token ids to token ids."""

import hashlib
import time
from collections.abc import Collection, Iterable, Iterator
from typing import Self

from lumabri.engine.errors import ContextFull
from lumabri.engine.generate.drafters import LookupDrafter
from lumabri.engine.generate.sampler import Sampling, check_whole
from lumabri.engine.generate.scheduler import Job, Scheduler, Token
from lumabri.engine.pack import Pack
from lumabri.engine.seams import Layers
from lumabri.errors import BadInput
from lumabri.kernels import Floats
from lumabri.telemetry import Progress, no_progress

__all__ = ["Generation", "Generator", "Token", "list_ids"]

DEFAULT_CONTEXT = 8192


def list_ids(ids: Iterable[int]) -> list[int]:
    if not isinstance(ids, Iterable):
        raise BadInput(f"the prompt is {ids!r:.40}; give a list of token ids")
    return list(ids)


class Generation:
    """The tokens of one reply. Its figures cover what has been read, however far it ran ahead."""

    def __init__(self, scheduler: Scheduler, job: Job) -> None:
        self.token_ids: list[int] = []  # a stop token included
        self.finish_reason: str | None = None  # "stop", "length" or "cancelled"
        self.prefill_s = 0.0  # until the first token
        self.decode_s = 0.0  # from the first token to the last
        self._scheduler, self._job = scheduler, job
        self._digest = hashlib.sha256()
        self._cancelled = False
        self._known_taints = len(scheduler.taints)
        self._started = time.perf_counter()
        scheduler.add(job)

    def __del__(self) -> None:
        # Not `weakref.finalize`, which would hold the job, whose error's traceback holds us.
        self._scheduler.stop(self._job)

    @property
    def logits_sha256(self) -> str:
        return self._digest.hexdigest()

    @property
    def reused(self) -> int:
        """How many tokens of the prompt were not computed again."""
        return self._job.reused

    @property
    def unchecked_ids(self) -> list[int]:
        """For any thread: the tokens drawn after `token_ids`, which a check may yet take back."""
        return [token.id for token in self._job.tokens.copy()]

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Token:
        job = self._job
        if self.finish_reason:
            raise StopIteration
        self._scheduler.advance(job)
        if job.error:
            raise job.error
        if self._cancelled or not job.tokens:
            self.close()
            self._scheduler.confirm(self._known_taints)
            raise StopIteration
        token = job.tokens.popleft()
        elapsed_s = time.perf_counter() - self._started
        self.prefill_s = self.prefill_s or elapsed_s
        self.decode_s = elapsed_s - self.prefill_s
        self.token_ids.append(token.id)
        self._digest.update(token.logits.data)
        return token

    def cancel(self) -> None:
        """From any thread. The iteration ends after the step, or a prompt's layer, in progress."""
        self._cancelled = True
        self._scheduler.stop(self._job)

    def close(self) -> None:
        """Stop now, without waiting for audits. The state is kept for a later prompt."""
        self._scheduler.stop(self._job)
        if self.finish_reason is None:
            self.finish_reason = "cancelled" if self._job.tokens else self._job.end


class Generator:
    """For any thread. Concurrent replies share passes, and each is what it would be alone."""

    def __init__(
        self, pack: Pack, layers: Layers, context: int | None = None, speculate: bool = True
    ) -> None:
        check_whole("context", 0 if context is None else context)
        if context is not None and not 1 < context <= pack.max_context:
            raise BadInput(
                f"a context of {context} tokens does not suit this model; "
                f"set --ctx to between 2 and {pack.max_context}"
            )
        self.context = context or min(DEFAULT_CONTEXT, pack.max_context)
        self._vocab_size, self._speculate = pack.vocab_size, speculate
        self._scheduler = Scheduler(pack.ends(), layers, self.context)

    def logits(self, ids: Iterable[int]) -> Floats:
        """One row for each position."""
        return self._scheduler.logits(self._prompt(ids, self.context))

    def replay(self, ids: Iterable[int], first: int) -> Iterator[Floats]:
        """The logits of each position from `first` on, made in batched passes from a new state."""
        return iter(self.logits(ids)[first:])

    def generate(
        self,
        prompt_ids: Iterable[int],
        sampling: Sampling,
        max_new: int | None = None,
        stop_ids: Collection[int] = (),
        progress: Progress = no_progress,
        cache_key: str = "",
    ) -> Generation:
        """Replies with different `cache_key`s never start from each other's prefixes."""
        ids = self._prompt(prompt_ids, self.context - 1)
        self._check_ids(sampling.logit_bias)
        check_whole("max_new", 0 if max_new is None else max_new)
        if max_new is not None and max_new < 1:
            raise BadInput(f"max_new is {max_new}; ask for at least one token")
        if not callable(progress):
            raise BadInput(f"progress is {progress!r:.40}; give a function of label, done, total")
        last = min(self.context, len(ids) + (max_new or self.context))
        drafter = LookupDrafter() if self._speculate else None
        job = Job(ids, len(ids), last, sampling, stop_ids, drafter, progress, cache_key)
        return Generation(self._scheduler, job)

    def close(self) -> None:
        self._scheduler.close()

    def _prompt(self, ids: Iterable[int], longest: int) -> list[int]:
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
