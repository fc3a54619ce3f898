"""The generation loop: one pass serves every reply that wants a token.

There is no thread of its own. Whoever needs a token and finds nobody running a pass runs one.
"""

import threading
import time
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from lumabri.engine.errors import ModelClosed
from lumabri.engine.family import Ends
from lumabri.engine.generate.drafters import Drafter
from lumabri.engine.generate.prefixes import Conversation, Prefixes
from lumabri.engine.generate.sampler import Sampling
from lumabri.engine.seams import EXACT_REWIND, Carry, Feed, Layers, between_layers
from lumabri.errors import LumabriError, Tainted
from lumabri.kernels import Floats
from lumabri.telemetry import Progress

CHUNK_ROWS = 512  # of a prompt, in one pass
_BATCH_JOBS = 16
_LEAD_TOKENS = 4  # how far a job may run ahead of its reader
_PATIENCE_S = 0.5  # a pass over a cancelled prompt may take this long, to save its state


class Token(NamedTuple):
    id: int
    logits: Floats  # that it was drawn from, before any bias or penalty


@dataclass(eq=False)
class Job:
    ids: list[int]  # the prompt, then every token drawn
    prompt_length: int
    last_length: int  # of `ids`, when `max_new` or the context is used up
    sampling: Sampling
    stop_ids: Collection[int]
    drafter: Drafter | None
    progress: Progress
    cache_key: str
    conversation: Conversation | None = None
    tokens: deque[Token] = field(default_factory=deque)  # drawn, and not yet read
    reused: int = 0
    end: str | None = None  # why no more tokens will come
    error: Exception | None = None

    @property
    def unseen(self) -> list[int]:
        return self.ids[self.conversation.state.length if self.conversation else 0 :]

    @property
    def prefilling(self) -> bool:
        return self.conversation is None or self.conversation.state.length < len(self.ids) - 1

    def report(self, done: int) -> None:
        """Follow a prompt that is worth a progress bar. If that fails, so does this job alone."""
        if len(self.ids) == self.prompt_length > self.reused + CHUNK_ROWS and not self.error:
            try:
                self.progress("Reading the prompt", done, self.prompt_length)
            except Exception as error:
                self.error, self.end = error, "error"


class _Turn(NamedTuple):
    """One job's rows in a pass."""

    job: Job
    conversation: Conversation
    rows: list[int]
    draft: list[int]  # the last of the rows
    wanted: int  # how many of the last rows need logits


class _Abandoned(Exception):
    """Nobody wants the pass in progress."""


class Scheduler:
    def __init__(self, ends: Ends, layers: Layers, context: int) -> None:
        self._ends, self._layers = ends, layers
        self._prefixes = Prefixes(layers, context)
        self._jobs: list[Job] = []
        self._changed = threading.Condition()
        self._busy = False  # only the thread that set this touches states
        self._queued = 0  # threads that want to set it, and go before the next pass
        self._closed = False
        self._confirming = threading.Lock()
        self.taints: list[Tainted] = []  # the failed audits so far

    def add(self, job: Job) -> None:
        with self._changed:
            self._check_open()
            self._jobs.append(job)

    def stop(self, job: Job) -> None:
        """Safe from any thread and from a signal handler. The next pass keeps the job's state."""
        with self._changed:
            job.end = job.end or "cancelled"
            self._changed.notify_all()

    def advance(self, job: Job) -> None:
        """Return once the job has a token to read, or has ended."""

        def served() -> bool:
            return bool(job.tokens or job.end)

        while not served():
            with self._changed:
                self._changed.wait_for(lambda: served() or not (self._busy or self._queued))
                if served():
                    return
                self._busy = True
            with self._holding():
                self._step(job)

    def logits(self, ids: list[int]) -> Floats:
        """One row for each position, from a fresh state."""
        with self._exclusive():
            self._check_open()
            state, parts, taints = self._layers.open(), [], len(self.taints)
            try:
                for start in range(0, len(ids), CHUNK_ROWS):
                    chunk = ids[start : start + CHUNK_ROWS]
                    parts.append(self._head(self._run(chunk, [Feed(state, len(chunk))])))
            finally:
                state.close()
        self.confirm(taints)
        return np.concatenate(parts)

    def confirm(self, known_taints: int) -> None:
        """Wait for audits, and raise any failure past the known ones, whichever thread met it."""
        with self._confirming:
            try:
                self._layers.confirm()
            except Tainted:
                with self._exclusive():
                    raise
        with self._exclusive():
            taints = self.taints[known_taints:]
        if taints:
            raise taints[0]

    def close(self) -> None:
        with self._exclusive():
            with self._changed:  # so that a job is either refused or discarded
                self._closed = True
            self._discard(self._jobs, ModelClosed())
            self._prefixes.clear()

    def _check_open(self) -> None:
        if self._closed:
            raise ModelClosed()

    def _exclusive(self) -> AbstractContextManager[None]:
        with self._changed:
            self._queued += 1
            try:
                self._changed.wait_for(lambda: not self._busy)
            finally:
                self._queued -= 1
                self._changed.notify_all()
            self._busy = True
        return self._holding()

    @contextmanager
    def _holding(self) -> Iterator[None]:
        """The time during which this thread, having set `_busy`, works on states."""
        try:
            yield
        except Tainted as error:
            self.taints.append(error)
            self._discard(self._jobs, error)
            self._prefixes.clear()
            raise
        finally:
            with self._changed:
                self._busy = False
                self._changed.notify_all()

    def _step(self, leader: Job) -> None:
        if not (jobs := self._choose(leader)):  # the leader was cancelled meanwhile
            return
        try:
            turns = [self._turn(job) for job in jobs]
            started = time.perf_counter()
            carry = self._run_turns(turns, give_up_at=started + _PATIENCE_S)
            wanted, end = list[int](), 0
            for turn in turns:
                end += len(turn.rows)
                wanted += range(end - turn.wanted, end)
            logits = iter(self._head({k: v[wanted] for k, v in carry.items()}) if wanted else ())
            pass_s = time.perf_counter() - started
            for turn in turns:
                self._accept(turn, [next(logits) for _ in range(turn.wanted)], pass_s)
        except _Abandoned:
            self._discard(jobs, None)
        except Tainted:
            raise
        except Exception as error:
            self._discard(jobs, error)
            if leader in jobs:  # else it only ran the pass for others, while its prompt waits
                raise
        except BaseException:
            # After Ctrl-C the jobs themselves are sound, and start again from their ids.
            self._discard(jobs, None)
            raise

    def _choose(self, leader: Job) -> list[Job]:
        """Prompts go one at a time, so that a second can start from what the first has seen."""
        with self._changed:
            ended = [job for job in self._jobs if job.end]
            self._jobs = [job for job in self._jobs if job not in ended]
            hungry = [job for job in self._jobs if len(job.tokens) < _LEAD_TOKENS]
        for job in ended:
            if job.conversation:
                self._prefixes.keep(job.conversation)
                job.conversation = None
        decoding = sorted((j for j in hungry if not j.prefilling), key=lambda j: j is not leader)
        return decoding[:_BATCH_JOBS] + [job for job in hungry if job.prefilling][:1]

    def _turn(self, job: Job) -> _Turn:
        if job.conversation is None:
            running = [other.conversation for other in self._jobs if other.conversation]
            job.conversation = self._prefixes.take(job.ids, job.cache_key, running)
            job.reused = job.conversation.state.length
        unseen = job.unseen
        job.report(len(job.ids) - len(unseen))
        if len(unseen) > CHUNK_ROWS:
            return _Turn(job, job.conversation, unseen[:CHUNK_ROWS], [], 0)
        room = min(EXACT_REWIND - 1, job.last_length - len(job.ids) - 1)
        draft = job.drafter.propose(job.ids, room) if job.drafter and len(unseen) == 1 else []
        return _Turn(job, job.conversation, unseen + draft, draft, 1 + len(draft))

    def _accept(self, turn: _Turn, logits: list[Floats], pass_s: float) -> None:
        """Draw as if there were no draft. A guess that matches has its next logits ready."""
        job = turn.job
        if not logits:
            return
        job.report(job.prompt_length)
        for row, guess in zip(logits, [*turn.draft, None], strict=True):
            token = job.sampling.draw(row, job.ids, job.prompt_length)
            job.ids.append(token)
            job.tokens.append(Token(token, row))
            if token in job.stop_ids or len(job.ids) == job.last_length:
                job.end = job.end or ("stop" if token in job.stop_ids else "length")
            if job.end or token != guess:
                break
        turn.conversation.state.rewind(len(job.ids) - 1)
        if job.drafter and len(turn.rows) == turn.wanted:
            job.drafter.observe(len(turn.draft), pass_s)

    def _run_turns(self, turns: list[_Turn], give_up_at: float) -> Carry:
        ids = [token for turn in turns for token in turn.rows]

        def check_in() -> None:
            unwanted = len(ids) > EXACT_REWIND and all(turn.job.end for turn in turns)
            if unwanted and time.perf_counter() > give_up_at:
                raise _Abandoned

        before = between_layers.set(check_in)
        try:
            return self._run(ids, [Feed(turn.conversation.state, len(turn.rows)) for turn in turns])
        finally:
            between_layers.reset(before)

    def _run(self, ids: list[int], feeds: list[Feed]) -> Carry:
        return self._layers.run(self._ends.embed(np.array(ids, np.int32)), feeds)

    def _head(self, carry: Carry) -> Floats:
        logits = self._ends.logits(carry)
        if not np.isfinite(logits).all():
            raise LumabriError("the model produced a non-finite logit; check the checkpoint")
        return logits

    def _discard(self, jobs: list[Job], error: Exception | None) -> None:
        for job in jobs:
            if job.conversation:
                job.conversation.state.close()
                job.conversation = None
            if error:
                job.error, job.end = error, "error"
