"""One reply's guesses: whether to make another, by which drafter, and how each turned out."""

import math
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from lumabri.engine.generate.drafts.budget import Budget
from lumabri.engine.generate.drafts.drafter import Drafter, Outlook

# Where guesses can follow in passes of their own, a token waits this share of a pass for some to
# ride with it, and each of those passes is held back this share to fill it.
_TOKEN_DELAY, _GUESS_DELAY = 0.05, 0.4


class Traffic(NamedTuple):
    """What a reply's guesses share the layers with."""

    peers: int  # This is `Layers.peers`. With any, passes overlap.
    replies: int  # All of these wait while one of them guesses.
    pass_rows: int = 0  # Where each pass reads experts from disk, a lone prompt may take so many.


class _Guess(NamedTuple):
    token: int
    chance: float
    drafter: Drafter


class Speculation:
    """A guess is made while its chance of saving a pass is above its cost, as a share of a pass."""

    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self.drafters: Sequence[Drafter] = ()
        self._clock = clock
        self.made = self.accepted = 0
        self._open: list[_Guess] = []  # These follow the reply's last token, and have been fed.
        self._budget = Budget()
        self._settled_at = clock()
        # These two are since then.
        self._guessing_s, self._has_guessed = 0.0, False

    def wants_pass(self, ids: Sequence[int], limit: int, traffic: Traffic) -> bool:
        """Whether a pass of guesses alone should follow those in flight."""
        if traffic.replies > traffic.peers or not self._budget.allows_guessing:
            return False
        return self._choose(ids, limit, traffic, 0, math.inf) is not None

    def propose(
        self, ids: Sequence[int], limit: int, traffic: Traffic, *, with_token: bool
    ) -> list[int]:
        """More guesses, so that at most `limit` are open. They ride `with_token`, or alone."""
        if not self._budget.allows_guessing:
            return []
        first, began, passes = len(self._open), self._clock(), self._budget.passes
        row_cost = passes.of_row() if with_token else 0
        delay = (_TOKEN_DELAY if with_token else _GUESS_DELAY) if traffic.peers else math.inf
        most_s = delay * passes.plain_s
        room_s = most_s if with_token else math.inf
        while choice := self._choose(ids, limit, traffic, row_cost, room_s):
            drafter, outlook = choice
            self._has_guessed = True
            if (token := drafter.guess(ids, self._tokens())) is None:
                break
            self._open.append(_Guess(token, outlook.chance, drafter))
            room_s = max(most_s - (self._clock() - began), 0)
        self._guessing_s += self._clock() - began
        self.made += len(self._open) - first
        return self._tokens()[first:]

    def confirm(self, token: int) -> bool:
        """Returns whether this next token of the reply was guessed, and so has been fed."""
        guess = self._open.pop(0) if self._open else None
        is_right = guess is not None and guess.token == token
        for drafter in self.drafters:
            drafter.score(is_right if guess and guess.drafter is drafter else None)
        self.accepted += is_right
        if not is_right:
            self._open.clear()
        return is_right

    def note_prompt(self, spent_s: float) -> None:
        self._budget.note_plain(spent_s)
        self._settled_at = self._clock()

    def note_pass(self, rows: int, tokens: int, pass_s: float, *, with_token: bool) -> None:
        """A pass has ended, and gave so many tokens."""
        budget, now = self._budget, self._clock()
        # Guessing during a pass can slow it, but not make it quicker.
        is_disturbed = rows == 1 and self._has_guessed and pass_s > budget.passes.plain_s
        if with_token and not is_disturbed:
            budget.passes.record(rows - 1, pass_s)
        # Time in which the reply waited for its reader or its checks is not guessing's doing.
        spent_s = min(now - self._settled_at, pass_s + self._guessing_s)
        if self._has_guessed or not with_token:
            budget.note_guessed(tokens, spent_s)
        else:
            budget.note_plain(spent_s)
        self._settled_at, self._guessing_s, self._has_guessed = now, 0, False

    def restart(self, drafters: Sequence[Drafter]) -> None:
        """Tokens were taken back, or the reply is over, so the old drafters are of no more use."""
        for drafter in self.drafters:
            drafter.close()
        self.drafters, self._open = drafters, []

    def _tokens(self) -> list[int]:
        return [guess.token for guess in self._open]

    def _choose(
        self, ids: Sequence[int], limit: int, traffic: Traffic, row_cost: float, room_s: float
    ) -> tuple[Drafter, Outlook] | None:
        """The drafter whose next guess is worth most, if any is worth making within `room_s`."""
        if len(self._open) >= limit:
            return None
        so_far = math.prod(guess.chance for guess in self._open)
        best, best_gain, guesses = None, 0.0, self._tokens()
        for drafter in self.drafters:
            outlook = drafter.outlook(ids, guesses)
            chance = so_far * outlook.chance
            cost = row_cost + traffic.replies * outlook.cost_s / self._budget.passes.plain_s
            is_fit = chance >= drafter.least_chance and outlook.cost_s <= room_s
            if is_fit and chance - cost >= best_gain:
                best, best_gain = (drafter, outlook), chance - cost
        return best
