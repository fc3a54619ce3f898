"""The generation loop: each pass serves every reply that wants a token.

One thread owns the jobs, their states and the layers. It runs while there are jobs.
"""

import math
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from lumabri.engine.errors import ModelClosed
from lumabri.engine.family import Ends
from lumabri.engine.generate.drafts.speculation import Traffic
from lumabri.engine.generate.job import Job, Turn
from lumabri.engine.generate.prefixes import Prefix, Prefixes
from lumabri.engine.seams import (
    EXACT_REWIND,
    Abandoned,
    Carry,
    Feed,
    Layers,
    PendingPass,
    State,
    between_layers,
)
from lumabri.errors import Unavailable
from lumabri.routine import Routine

_BATCH_JOBS = 16
_LEAD_TOKENS = 4  # A job stops when its reader has this many tokens waiting.
# It also stops when this much awaits its check, since each held token keeps a row of logits.
_HELD_TOKENS, _HELD_TOKENS_IN_ALL, _UNCHECKED_POSITIONS = 128, 256, 1024
_MAX_SETBACKS = 8
_PATIENCE_S = 0.5  # A pass over a cancelled prompt may take this long, to save its rows.
_TICK_S = 0.1  # A silent peer wakes nobody, so its pass is looked at this often.


class _Pass(NamedTuple):
    turns: list[Turn]
    started_at: float
    output: PendingPass

    @property
    def has_tokens(self) -> bool:
        """Whether any row is more than a guess."""
        return any(turn.guesses < len(turn.rows) for turn in self.turns)


class Scheduler:
    """Any thread may call `add`, `wake`, `forget` and `close`."""

    def __init__(self, ends: Ends, layers: Layers, context: int, pass_rows: int = 0) -> None:
        self._ends, self._layers, self._pass_rows = ends, layers, pass_rows
        self._prefixes = Prefixes(layers, context)
        self._jobs: list[Job] = []
        self._passes: deque[_Pass] = deque()
        self._lock = threading.Lock()  # It guards the three fields below.
        self._arrivals: list[Job] = []
        self._routine: Routine | None = None
        self.closed = False

    def add(self, job: Job) -> None:
        with self._lock:
            if self.closed:
                raise ModelClosed()
            self._arrivals.append(job)
            if self._routine is None:
                self._routine = Routine("scheduler")
                self._routine.start(self._guarded_step)
        self.wake()

    def wake(self) -> None:
        """Say that something has changed. A signal handler or a finalizer may call it."""
        if routine := self._routine:
            routine.wake()

    def forget(self) -> bool:
        """Give back the memory of finished conversations. Returns false if there are jobs."""
        with self._lock:
            if self._routine is None and not self.closed:
                self._prefixes.clear()
            return self._routine is None or self.closed

    def close(self) -> None:
        with self._lock:
            was_closed, self.closed, routine = self.closed, True, self._routine
        if routine:
            routine.stop(wait=True)
        if not was_closed:
            self._jobs += self._arrivals
            self._fail_all(ModelClosed())

    def _step(self) -> bool:
        """Returns whether anything moved."""
        finished = False
        while self._finish_pass():
            finished = True
        for job in list(self._jobs):
            self._review(job)
        started = self._start_pass()
        return finished or started or self._use_idle_time()

    def _use_idle_time(self) -> bool:
        """Only for a reply that is alone, since any other would wait meanwhile."""
        waiting = [job for job in self._jobs if job.passes and self._may_run(job)]
        return (
            self._layers.peers > 0
            and len(self._jobs) == len(waiting) == 1
            and waiting[0].use_idle_time()
        )

    def _guarded_step(self) -> float:
        with self._lock:
            self._jobs += self._arrivals
            self._arrivals.clear()
            if not self._jobs and self._routine:
                self._routine.stop()
                self._routine = None
                return 0
        try:
            return 0 if self._step() else _TICK_S
        except Exception as bug:  # Its readers must hear of it, or they would wait for ever.
            self._fail_all(bug)
            return 0

    # Starting a pass

    def _start_pass(self) -> bool:
        traffic = Traffic(
            self._layers.peers, sum(not job.end for job in self._jobs), self._pass_rows
        )
        hungry = self._hungry(traffic)
        try:
            if not hungry or not self._layers.prepare():
                return False
        except Exception as error:
            for job in hungry:
                job.fail(error)
            return True
        if not (jobs := self._choose(hungry, traffic)):
            return False
        if turns := [turn for turn in self._turns(jobs, traffic) if turn.rows]:
            self._launch(turns)
        return True

    def _launch(self, turns: list[Turn]) -> None:
        ids = np.array([token for turn in turns for token in turn.rows], np.int32)
        feeds, now = [Feed(turn.state, len(turn.rows)) for turn in turns], time.perf_counter()
        with self._running(turns, now):
            output = self._layers.start(self._ends.embed(ids), feeds, self.wake)
            self._passes.append(_Pass(turns, now, output))
            for job, *_ in turns:
                job.passes += 1
                job.began_at, job.turned_at = job.began_at or now, now

    def _hungry(self, traffic: Traffic) -> list[Job]:
        """Tokens get a pass for each peer, and gather for the next. Guesses use what is left."""
        able = [job for job in self._jobs if self._may_run(job)]
        if with_tokens := [job for job in able if job.fed < len(job.ids)]:
            is_free = sum(each.has_tokens for each in self._passes) < max(1, traffic.peers)
            return with_tokens if is_free else []
        return [job for job in able if job.wants_to_guess(traffic)]

    def _may_run(self, job: Job) -> bool:
        stopped = job.end or job.failure or job.halted or job.cancelled
        has_room = len(job.ids) <= job.room.allowed and job.unread < _LEAD_TOKENS
        return has_room and not stopped and not self._is_far_ahead(job)

    def _is_far_ahead(self, job: Job) -> bool:
        most_held = max(_LEAD_TOKENS, min(_HELD_TOKENS, _HELD_TOKENS_IN_ALL // len(self._jobs)))
        return job.held >= most_held or job.fed - job.checked >= _UNCHECKED_POSITIONS

    def _choose(self, hungry: list[Job], traffic: Traffic) -> list[Job]:
        """Prompts go one at a time, so that a second can start from what the first has seen.

        The replies are divided among as many passes as there are peers, to keep each peer busy.
        """
        prompt = next((job for job in hungry if job.prefilling and self._find_state(job)), None)
        decoding = [job for job in hungry if job is not prompt and not job.prefilling]
        share = min(math.ceil(traffic.replies / max(1, traffic.peers)), _BATCH_JOBS)
        jobs = sorted(decoding, key=lambda job: job.turned_at)[:share]
        jobs += [prompt] if prompt else []
        return [job for job in jobs if job.suspect][:1] or jobs

    def _find_state(self, job: Job) -> bool:
        if job.state is None:
            kin = (other for other in self._jobs if other.cache_key == job.cache_key)
            if any(isinstance(other.failure, Abandoned) for other in kin):
                return False  # This may be its retry, and its state is about to be recovered.
            sound = (other for other in self._jobs if not other.failure)
            running = [Prefix(j.ids, j.cache_key, j.state) for j in sound if j.state]
            job.state = self._prefixes.take(job.ids, job.cache_key, running)
            job.checked = job.fed
            if not job.turned_at:
                job.reused = job.fed
        return job.state is not None

    def _turns(self, jobs: list[Job], traffic: Traffic) -> Iterator[Turn]:
        for job in jobs:
            try:
                yield job.next_turn(traffic)
            except Exception as error:
                job.fail(error)

    # Finishing a pass

    def _finish_pass(self) -> bool:
        if not self._passes:
            return False
        turns, started_at, output = self._passes[0]
        with self._running(turns, started_at):
            if (carry := output()) is None:
                return False
            self._draw(turns, carry, started_at)
        self._passes.popleft()
        for turn in turns:
            turn.job.passes -= 1
        return True

    def _draw(self, turns: list[Turn], carry: Carry, started_at: float) -> None:
        rows, end, fresh = list[int](), 0, list[tuple[Turn, slice]]()
        for turn in turns:
            end += len(turn.rows)
            if not turn.is_stale:
                rows += range(end - turn.wanted, end)
                fresh.append((turn, slice(end - len(turn.rows), end)))
        logits = np.empty(0, np.float32)
        if rows:
            wanted = {name: array[rows] for name, array in carry.items()}
            firsts = [(t.state, t.first + len(t.rows) - t.wanted) for t, _ in fresh if t.wanted]
            logits = self._layers.run_head(self._ends.logits, wanted, firsts)
        pass_s = time.perf_counter() - started_at
        for turn, place in fresh:
            own, logits = logits[: turn.wanted], logits[turn.wanted :]
            try:
                if not turn.job.failure:
                    turn.job.accept(turn, own, pass_s)
                    turn.job.observe(turn, {name: array[place] for name, array in carry.items()})
            except Exception as error:
                turn.job.fail(error)

    @contextmanager
    def _running(self, turns: list[Turn], started_at: float) -> Iterator[None]:
        """Work on a pass. Its error becomes the failure of each job in it."""
        is_long = sum(len(turn.rows) for turn in turns) > EXACT_REWIND

        def check_in() -> None:
            unwanted = is_long and all(turn.job.cancelled for turn in turns)
            if self.closed or (unwanted and time.perf_counter() > started_at + _PATIENCE_S):
                raise Abandoned

        before = between_layers.set(check_in)
        try:
            yield
        except Exception as error:
            # An outage would meet each job again. Anything else may be the fault of just one.
            is_shared = len(turns) > 1 and not isinstance(error, Unavailable)
            for turn in turns:
                turn.job.fail(error, suspect=is_shared)
        finally:
            between_layers.reset(before)

    # Releasing what is checked, and ending jobs

    def _review(self, job: Job) -> None:
        if job.state is None:
            if job.cancelled or job.failure:
                self._end(job, job.failure)
            return
        is_waiting = job.end or job.failure or job.cancelled or (job.held and not job.has_released)
        review = self._layers.review(job.state, hurry=bool(is_waiting) or self._is_far_ahead(job))
        job.release(review)
        job.halted = review.refuted or review.error is not None
        if job.passes:
            return
        job.room.filled = job.fed
        is_settled = not (job.held or review.checking or review.sampling)
        if review.error and (job.has_released or not review.refuted):
            self._end(job, review.error)
        elif review.refuted:
            self._go_back(job)
        elif isinstance(job.failure, Abandoned):
            self._recover(job, job.state)
        elif job.failure:
            # A lie can cause an error further on, so the checks have the first word.
            if not (review.checking or review.sampling) or job.cancelled:
                self._retry_or_fail(job)
        elif (job.cancelled or (job.end and not job.held)) and not review.sampling:
            self._end(job)
        elif not job.room.allowed and not job.end and is_settled:
            job.state.close()
            job.state, job.room.filled = None, 0

    def _recover(self, job: Job, state: State) -> None:
        self._layers.recover(state)
        job.failure = None
        if job.cancelled:
            self._review(job)
        else:  # Another job's cancelled pass was computed together with this one's.
            self._go_back(job)

    def _retry_or_fail(self, job: Job) -> None:
        if job.suspect and not job.cancelled:
            self._go_back(job)
        else:
            self._end(job, job.failure)

    def _go_back(self, job: Job) -> None:
        if job.setbacks == _MAX_SETBACKS:
            why = "one peer after another gave wrong results; set LUMABRI_TRUSTED_PEERS"
            return self._end(job, Unavailable(f"{why} to the keys of those that you know"))
        if job.failure and job.state:
            job.state.close()
            job.state = None
        job.halted = False
        return job.go_back()

    def _end(self, job: Job, error: Exception | None = None) -> None:
        """The state is put away first, so that the reader's next request finds it."""
        self._jobs.remove(job)
        state, job.state = job.state, None
        if state and (error or job.cache_key is None or not state.length):
            state.close()
        elif state:
            self._prefixes.keep(Prefix(job.ids, job.cache_key, state))
        if isinstance(error, Abandoned):
            error = ModelClosed() if self.closed else None
        job.finish(error)

    def _fail_all(self, error: Exception) -> None:
        self._passes.clear()
        for job in list(self._jobs):
            self._end(job, error)
        self._prefixes.clear()
