"""Guessing the next few tokens, so that one pass can check them all."""

import statistics
from collections import defaultdict, deque
from collections.abc import Sequence
from itertools import combinations
from typing import Protocol

_KEY = 2  # tokens that must match before a guess is made at all
_CANDIDATES = 8  # of the places where they do, the latest
_LONGEST = 32  # a longer match is no surer
_PRIOR_WEIGHT = 4
_LEAST_CHANCE = 0.45  # however cheap rows are here, they are somebody's work
_GUESSED_ROW_COST = 0.5


class Drafter(Protocol):
    """Serves one generation. A wrong guess costs time, and never changes the reply."""

    def propose(self, ids: Sequence[int], limit: int) -> list[int]:
        """Up to `limit` tokens that may follow `ids`. Each call's `ids` extend the last one's."""

    def observe(self, drafted: int, pass_s: float) -> None:
        """How many tokens a pass had drafted, and how long it took."""


class RowCost:
    """What a drafted row adds to a pass, as a share of a pass without any.

    It is small behind a long round trip, and large here, where each row reads experts of its own.
    """

    def __init__(self) -> None:
        # Apart, so that a long run of either kind does not push out the other.
        self._plain: deque[tuple[int, float]] = deque(maxlen=7)
        self._drafted: deque[tuple[int, float]] = deque(maxlen=9)

    def record(self, drafted: int, pass_s: float) -> None:
        (self._drafted if drafted else self._plain).append((drafted, pass_s))

    def estimate(self) -> float:
        """A line through the recent passes, by medians, so that one hiccup does not bend it."""
        pairs = combinations(passes := [*self._plain, *self._drafted], 2)
        slopes = [(s - other_s) / (n - other) for (n, s), (other, other_s) in pairs if n != other]
        if len(self._drafted) < 3 or not slopes:
            return _GUESSED_ROW_COST
        row_s = statistics.median(slopes)
        plain_s = statistics.median(s - n * row_s for n, s in passes)
        return row_s / plain_s if plain_s > 0 else 1


class Odds:
    """How often a guess comes true, by the length of the match behind it."""

    def __init__(self) -> None:
        self._hits = [0.0] * (_LONGEST.bit_length() + 1)
        self._tries = [0.0] * (_LONGEST.bit_length() + 1)

    def record(self, matched: int, hit: bool) -> None:
        """Older outcomes fade, since a reply may turn from prose to quoting and back."""
        kind = min(matched, _LONGEST).bit_length()
        self._hits[kind] = 0.97 * self._hits[kind] + hit
        self._tries[kind] = 0.97 * self._tries[kind] + 1

    def chance(self, matched: int) -> float:
        kind = min(matched, _LONGEST).bit_length()
        prior = 1 - 1.6 / matched
        return (self._hits[kind] + _PRIOR_WEIGHT * prior) / (self._tries[kind] + _PRIOR_WEIGHT)


class LookupDrafter:
    """Proposes what followed the longest earlier match of the conversation's end.

    A draft goes on for as long as the chance of saving a pass exceeds the cost of one more row.
    Guesses are scored whether or not they were sent, so drafting can stop and start again for free.
    """

    def __init__(self) -> None:
        self._followers: dict[tuple[int, ...], list[int]] = defaultdict(list)
        self._indexed = _KEY
        self._seen = 0
        self._source = self._matched = 0  # where the next guess is, and the match that ends there
        self._odds, self._cost = Odds(), RowCost()

    def propose(self, ids: Sequence[int], limit: int) -> list[int]:
        for end in range(self._seen + 1 if self._seen else len(ids), len(ids) + 1):
            self._step(ids, end)
        self._seen = len(ids)
        if not self._matched or self._odds.chance(self._matched) < _LEAST_CHANCE:
            return []
        draft: list[int] = []
        chance, least = 1.0, max(_LEAST_CHANCE, self._cost.estimate())
        for ahead in range(limit):
            chance *= self._odds.chance(self._matched + ahead)
            if chance < least:
                break
            # A match that runs into the end repeats itself.
            draft.append(ids[self._source + ahead % (len(ids) - self._source)])
        return draft

    def observe(self, drafted: int, pass_s: float) -> None:
        self._cost.record(drafted, pass_s)

    def _step(self, ids: Sequence[int], end: int) -> None:
        """Score the guess at the last of `ids[:end]`, and find the next."""
        if self._matched:
            hit = ids[self._source] == ids[end - 1]
            self._odds.record(self._matched, hit)
            if hit and self._matched >= _LONGEST:
                self._source += 1
                return
        for follower in range(self._indexed, end):
            self._followers[tuple(ids[follower - _KEY : follower])].append(follower)
        self._indexed = max(self._indexed, end)
        places = self._followers.get(tuple(ids[max(end - _KEY, 0) : end]), [])[-_CANDIDATES:]
        if self._matched and hit:
            places.append(self._source + 1)
        matches = ((_match(ids, place, end), place) for place in places)
        self._matched, self._source = max(matches, default=(0, 0))


def _match(ids: Sequence[int], place: int, end: int) -> int:
    """How many tokens before `place` are the same as those before `end`."""
    most = min(place, _LONGEST)
    return next((n for n in range(most) if ids[place - 1 - n] != ids[end - 1 - n]), most)
