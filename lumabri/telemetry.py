"""How the lower layers tell a front end what is going on.

Long jobs report to a `Progress`, and counts go to a `Tally`. One-line notices go through
`logging`: a chat shows warnings, and a server logs information too.
"""

import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass, fields

Progress = Callable[[str, int, int], None]
"""Called from any thread with a job's label, its work done and its total work."""


def no_progress(label: str, done: int, total: int) -> None:
    """The `Progress` that shows nothing."""


class Notice:
    """A warning that is logged once, however often its cause comes up. Any thread may use it."""

    def __init__(self, log: logging.Logger, level: int = logging.WARNING) -> None:
        self._log, self._level = log, level
        self._last = ""

    def say(self, text: str) -> None:
        """Log the text, unless it is what this notice said last."""
        last, self._last = self._last, text
        if text != last:
            self._log.log(self._level, "%s", text)

    def clear(self) -> None:
        """The cause has gone, so it will be news if it comes back."""
        self._last = ""


@dataclass(frozen=True)
class Counts:
    """What using the swarm has cost. Subtract two readings to get the cost of one reply."""

    round_trips: int = 0
    forwards: int = 0  # Hops from one holder straight to the next, each in place of a round trip.
    rows_sent: int = 0
    bytes_fetched: int = 0
    expert_bytes_fetched: int = 0
    failovers: int = 0
    hedges: int = 0
    audits: int = 0
    audits_skipped: int = 0
    rows_checked: int = 0  # These came from peers, and were computed again and compared.
    rows_unchecked: int = 0  # These came from peers, and were taken on trust.
    lies: int = 0  # Wrong results that were caught and replaced.
    # Time spent waiting for peers, by where it went.
    round_trip_s: float = 0
    transfer_s: float = 0
    peer_queue_s: float = 0
    peer_compute_s: float = 0
    audit_wait_s: float = 0  # Nothing was computed in this time, since replies awaited checks.

    @property
    def waited_s(self) -> float:
        peers_s = self.peer_queue_s + self.peer_compute_s
        return self.round_trip_s + self.transfer_s + peers_s + self.audit_wait_s

    def __sub__(self, earlier: "Counts") -> "Counts":
        return Counts(*(getattr(self, f.name) - getattr(earlier, f.name) for f in fields(self)))


class Tally:
    """Running `Counts` that any thread may add to."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._totals = dict(vars(Counts()))

    def add(self, **amounts: float) -> None:
        with self._lock:
            for name, amount in amounts.items():
                self._totals[name] += amount

    def read(self) -> Counts:
        with self._lock:
            return Counts(**self._totals)
