"""What guessing has cost and saved in one reply, by the clock."""

import statistics
from collections import deque
from itertools import combinations

_GUESSED_ROW_COST = 0.5
_LEAST_PLAIN_PASSES = 2
_ALLOWANCE = 0.025  # This share of a reply's time may be lost on trying.
_OVERDRAFT_PASSES, _MOST_SAVED_PASSES = 0.5, 4


class PassCost:
    """How long a pass takes, by the number of guesses that ride in it."""

    def __init__(self) -> None:
        # Apart, so that a long run of either kind does not push out the other.
        self._plain: deque[tuple[int, float]] = deque(maxlen=7)
        self._drafted: deque[tuple[int, float]] = deque(maxlen=9)
        self.plain_s = 0.0  # It is 0 until it has been measured.

    def record(self, guesses: int, pass_s: float) -> None:
        (self._drafted if guesses else self._plain).append((guesses, pass_s))
        if len(self._plain) >= _LEAST_PLAIN_PASSES:
            self.plain_s = statistics.median_low(s for _, s in self._plain)

    def of_row(self) -> float:
        """What one more row adds, as a share of a plain pass.

        It is small behind a long round trip, and large here, where each row reads experts of its
        own. It is a line through the recent passes, by medians, so one hiccup does not bend it.
        """
        if len(self._drafted) < 3:
            return _GUESSED_ROW_COST
        pairs = combinations(passes := [*self._plain, *self._drafted], 2)
        slopes = [(s - other_s) / (n - other) for (n, s), (other, other_s) in pairs if n != other]
        row_s = statistics.median(slopes)
        plain_s = statistics.median(s - n * row_s for n, s in passes)
        return row_s / plain_s if plain_s > 0 else 1


class Budget:
    """Predictions can be wrong, so guessing stops while it has lost more time than it may.

    Every token earns a small allowance, so it starts again in time. Little of a gain is kept, or
    it would pay for a long run of losses.
    """

    def __init__(self) -> None:
        self.passes = PassCost()
        self._credit_s = 0.0

    @property
    def allows_guessing(self) -> bool:
        plain_s = self.passes.plain_s
        return plain_s > 0 and self._credit_s > -_OVERDRAFT_PASSES * plain_s

    def note_plain(self, spent_s: float) -> None:
        self._add(_ALLOWANCE * spent_s)

    def note_guessed(self, tokens: int, spent_s: float) -> None:
        """So many tokens took so long, with any guessing that went into them."""
        self._add((1 + _ALLOWANCE) * tokens * self.passes.plain_s - spent_s)

    def _add(self, gain_s: float) -> None:
        self._credit_s += gain_s
        if self.passes.plain_s:
            self._credit_s = min(self._credit_s, _MOST_SAVED_PASSES * self.passes.plain_s)
