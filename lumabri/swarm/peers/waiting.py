"""The one way to wait for a peer, and to give up on it.

A peer that dies or freezes is its link's concern, which then fails the call. What is left to decide
here is how long to bear a peer that is alive, and does not answer.
"""

import time
from collections.abc import Callable, Iterator
from typing import Any, Protocol, TypeVar

from lumabri.engine.seams import between_layers
from lumabri.errors import Unavailable
from lumabri.routine import Routine
from lumabri.rpc.dialer import Link

Result = TypeVar("Result", covariant=True)

CALL_PATIENCE_S = 4.0
"""For a call that another peer could take over at no cost."""

MOVE_PATIENCE_S = 15.0
"""For a span or a download, where moving means doing some work again."""

LAST_PATIENCE_S = 60.0
"""For a peer that nobody could replace."""

REPAIR_S = 8.0
"""How long a peer that has dropped out may take to return, or another to appear."""

_LOOK_S = 0.25
_SLACK = 4  # A call is due after this many times its usual duration.
# Bytes that trickle must not hold a call for ever, so its size bounds the whole wait.
_BYTES_PER_PATIENCE = 16_000


class Stalled(Unavailable):
    """A peer is alive, but has sat on a call."""


class Pending(Protocol[Result]):
    def result(self, timeout: float) -> Result: ...


class Wait:
    """For one call that has just been sent. `size_bytes` is what it moves in both directions."""

    def __init__(self, who: str, link: Link | None, size_bytes: int, usual_s: float = 0) -> None:
        self._who, self._link, self._size_bytes = who, link, size_bytes
        self._looked_at = time.monotonic()
        self._overdue_s = -_SLACK * usual_s

    def check(self, patience_s: Callable[[], float]) -> None:
        """Raise `Stalled` if the call is overdue, unless its link is still moving bytes."""
        now = time.monotonic()
        # A long gap means that this process was busy or suspended, which is not the peer's fault.
        self._overdue_s += min(now - self._looked_at, 4 * _LOOK_S)
        self._looked_at = now
        if self._overdue_s < CALL_PATIENCE_S or self._overdue_s < (limit_s := patience_s()):
            return
        is_moving = self._link is not None and now - self._link.moved_at < limit_s
        if not is_moving or self._overdue_s > limit_s * (
            1 + self._size_bytes / _BYTES_PER_PATIENCE
        ):
            raise Stalled(f"{self._who} did not answer in time")

    def result(self, pending: Pending[Result], patience_s: Callable[[], float]) -> Result:
        while True:
            try:
                return pending.result(_LOOK_S)
            except TimeoutError:
                pass  # What is raised below has not been caused by this.
            between_layers.get()()
            self.check(patience_s)

    def messages(self, stream: Any, patience_s: Callable[[], float]) -> Iterator[Any]:
        """Those of a gRPC stream, whose own iteration takes no timeout."""
        watch = Routine("wait")
        stalls: list[Stalled] = []

        def look() -> float:
            try:
                self.check(patience_s)
            except Stalled as stall:
                stalls.append(stall)
                stream.cancel()
            return _LOOK_S

        watch.start(look)
        try:
            yield from stream
        except Exception as error:
            raise next(iter(stalls), error) from None
        finally:
            watch.stop()
            stream.cancel()
