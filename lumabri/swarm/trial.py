"""Whether dividing calls really makes a pass quicker, found by now and then running one each way.

Predictions take each machine to have a processor and memory of its own. Two programs on one
computer do not, and neither can tell: each only seems slower while the other works.
"""

from collections import deque

from lumabri.swarm.peers.contact import Contact

_FIRST_GAP, _LONGEST_GAP = 4, 256
_RARITY = 50  # Trying the slower way again may cost one part in this many of the time.


class Trial:
    """Dividing has the benefit of the doubt, and loses it by two trials out of three."""

    def __init__(self, peers: frozenset[Contact] = frozenset()) -> None:
        self.peers = peers  # Its verdict holds for calls to these.
        self._wins = deque([True, True], maxlen=3)
        self._gap = self._countdown = 2 * _FIRST_GAP
        self._last = 0, 0.0  # These are the rows and the time of the last pass.

    @property
    def is_dividing_quicker(self) -> bool:
        return sum(self._wins) >= 2

    def divides(self, rows: int) -> bool:
        """For the next pass. A trial needs one of the same size just before it."""
        return self.is_dividing_quicker != (self._countdown <= 0 and rows == self._last[0])

    def record(self, rows: int, elapsed_s: float, *, divided: bool) -> None:
        verdict, last_s = self.is_dividing_quicker, self._last[1]
        if divided == verdict:
            self._countdown, self._last = self._countdown - 1, (rows, elapsed_s)
            return
        is_upset = elapsed_s < last_s
        self._wins.append(verdict != is_upset)
        self._gap = _FIRST_GAP if is_upset else min(2 * self._gap, _LONGEST_GAP)
        # A first divided pass is slow for reading its weights, so it is never put off for that.
        rest = _RARITY * (elapsed_s / last_s - 1) if verdict else 0
        self._countdown = int(max(self._gap, rest))
