"""A loop on a background thread."""

import logging
import threading
from collections.abc import Callable

from lumabri.errors import Unavailable

log = logging.getLogger(__name__)

LOOK_S = 1.0


class Routine:
    """Repeats a step each `LOOK_S`, or at once when woken. It rides out `Unavailable`."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._fault: Exception | None = None
        self._woken, self._stopped = threading.Event(), threading.Event()

    def start(self, step: Callable[[], None], at_end: Callable[[], None] = lambda: None) -> None:
        """`at_end` follows the last step, and so can close what that opened during `stop`."""
        threading.Thread(
            target=self._run, args=[step, at_end], name=self._name, daemon=True
        ).start()

    def wake(self) -> None:
        self._woken.set()

    def check(self) -> None:
        """Raise what ended the work, for the role's `ready` to hand to the node."""
        if self._fault:
            raise self._fault

    def stop(self) -> None:
        """Does not wait for the step in progress."""
        self._stopped.set()
        self._woken.set()

    def _run(self, step: Callable[[], None], at_end: Callable[[], None]) -> None:
        complaint = ""
        while not self._stopped.is_set():
            self._woken.clear()
            try:
                step()
            except Unavailable as error:
                if not self._stopped.wait(LOOK_S) and complaint != (complaint := str(error)):
                    log.warning("%s (still trying)", error)
            except Exception as fault:
                self._fault = fault
                self._stopped.wait()  # the role serves until the node has closed it
            else:
                complaint = ""
                self._woken.wait(LOOK_S)
        at_end()
