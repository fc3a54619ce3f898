"""Setting a peer aside after it has failed, for longer each time that it fails again."""

import enum
import math
import time


class Fault(enum.Enum):
    """What went wrong. The value is the first rest and the longest, in seconds."""

    DOWN = 0.05, 4.0  # It cannot be reached, or its answer made no sense.
    LATE = 0.05, 2.0  # It is overloaded, or lost a race.
    INTERRUPTED = 0.5, 600.0  # It was cut off in a span, whose replay costs more than a call.
    REFUSED = 4.0, 600.0  # It will not do this work, or this chatter will not have it.
    STALLED = 30.0, 600.0  # It is alive, but sat on a call, which no probe would show.


class Backoff:
    """For one kind of work on one peer. A fault stays, even after the rest, until `recover`."""

    def __init__(self) -> None:
        self.fault: Fault | None = None
        self.reason = ""
        self.troubled_at = self.failed_at = -math.inf  # The first and last failures in a row.
        self._rests_until = -math.inf
        self._last: dict[Fault, tuple[float, float]] = {}  # Each rest's length, and its end.

    @property
    def resting(self) -> bool:
        return time.monotonic() < self._rests_until

    def fail(self, fault: Fault, reason: str) -> None:
        """A fault that returns within its longest rest gets twice the rest that it had last."""
        now, (first_s, longest_s) = time.monotonic(), fault.value
        last_s, ended_at = self._last.get(fault, (0, -math.inf))
        if now < ended_at:
            rest_s = ended_at - now  # Calls that were in flight together fail together.
        else:
            rest_s = min(2 * last_s, longest_s) if now < ended_at + longest_s else first_s
            self._last[fault] = rest_s, now + rest_s
        if self.fault is None:
            self.troubled_at = now
        self.failed_at = now
        if now + rest_s >= self._rests_until:
            self.fault, self.reason, self._rests_until = fault, reason, now + rest_s

    def recover(self) -> None:
        """The peer has answered well. That does not shorten a rest."""
        if not self.resting:
            self.fault = None

    def reconsider(self) -> None:
        """The peer has moved or changed its offer, which may have removed the cause."""
        if self.fault in (Fault.DOWN, Fault.REFUSED):
            self._rests_until = -math.inf
