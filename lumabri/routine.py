"""A loop on a background thread."""

import logging
import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import NamedTuple, TypeVar

from lumabri.errors import LumabriError, Misnamed, Unavailable
from lumabri.telemetry import Notice

log = logging.getLogger(__name__)

LOOK_S = 1.0

T = TypeVar("T")


class Retry(NamedTuple):
    """What a step returns when it has failed, and chooses the pause before its next try."""

    error: LumabriError
    pause_s: float


Step = Callable[[], float | Retry | None]
"""Returns the seconds until the next step: None for `LOOK_S`, `math.inf` for only when woken."""


class _StillTrying(Notice):
    def after(self, error: LumabriError) -> None:
        self.say(f"{error} (still trying)")


def keep_trying(attempt: Callable[[], T]) -> T:
    """Wait on this thread until what `attempt` needs is available. A wrong name is not awaited."""
    still_trying = _StillTrying(log)
    while True:
        try:
            return attempt()
        except Misnamed:
            raise
        except Unavailable as error:
            still_trying.after(error)
        time.sleep(LOOK_S)


class Routine:
    """Repeats a step, after the pause that the step asks for or at once when woken.

    A step that raises `Unavailable` is tried again after `LOOK_S`, woken or not. Any other error
    ends the steps, and `check` raises it.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._thread: threading.Thread | None = None
        self._fault: Exception | None = None
        self._still_trying = _StillTrying(log)
        self._stopped = threading.Event()
        self._wakes: SimpleQueue[None] = SimpleQueue()

    @property
    def stopped(self) -> bool:
        return self._stopped.is_set()

    def start(self, step: Step, at_end: Callable[[], None] = lambda: None) -> None:
        """Take the first step now. `at_end` follows `stop` and the last step, on its thread."""
        thread = threading.Thread(
            target=self._run, args=[step, at_end], name=self._name, daemon=True
        )
        thread.start()
        self._thread = thread

    def wake(self) -> None:
        """Have a step begin after this call, even if one is in progress.

        It takes no lock, so a signal handler or a finalizer may call it.
        """
        self._wakes.put(None)

    def check(self) -> None:
        """Raise the error that ended the steps, if one did."""
        if self._fault:
            raise self._fault

    def stop(self, *, wait: bool = False, timeout_s: float | None = None) -> None:
        """Take no more steps. Any thread may call it, any number of times, even before `start`.

        With `wait`, return only once the step in progress and `at_end` are over, or after
        `timeout_s`. A step that stops its own routine does not wait for itself.
        """
        self._stopped.set()
        self.wake()
        if wait and self._thread and self._thread is not threading.current_thread():
            self._thread.join(timeout_s)

    def _run(self, step: Step, at_end: Callable[[], None]) -> None:
        while not self.stopped:
            try:
                outcome = step()
            except Unavailable as error:
                # A call that fails because the program is closing is not worth a warning.
                if not self._stopped.wait(LOOK_S):
                    self._still_trying.after(error)
            except Exception as fault:
                self._fault = fault
                if not isinstance(fault, LumabriError | OSError | MemoryError):
                    log.exception("the %s thread met a bug", self._name)
                self._stopped.wait()  # What the steps opened stays open until its owner stops.
            else:
                if not isinstance(outcome, Retry):
                    self._still_trying.clear()
                    self._pause(LOOK_S if outcome is None else outcome)
                elif not self.stopped:
                    self._still_trying.after(outcome.error)
                    self._pause(outcome.pause_s)
            # This comes before the test of `stopped`, so that it cannot swallow a stop.
            while not self._wakes.empty():
                self._wakes.get()
        at_end()

    def _pause(self, pause_s: float) -> None:
        with suppress(Empty):
            self._wakes.get(timeout=None if pause_s == math.inf else max(pause_s, 0))
