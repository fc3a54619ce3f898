"""Guessing that the conversation goes on as it did at the longest earlier match of its end."""

from collections import defaultdict
from collections.abc import Sequence

from lumabri.engine.generate.drafts.drafter import Odds, Outlook
from lumabri.engine.seams import Carry

_KEY = 2  # tokens that must match before a guess is made at all
_CANDIDATES = 8  # of the places where they do, the latest
_LONGEST = 32  # a longer match is no surer


class LookupDrafter:
    """A `Drafter`. It scores its guesses whether or not they are used, since they are free."""

    least_chance = 0.45

    def __init__(self) -> None:
        self._followers: dict[tuple[int, ...], list[int]] = defaultdict(list)
        self._indexed = _KEY
        self._seen = 0
        self._source = self._matched = 0  # where the next guess is, and the match that ends there
        self._odds: dict[int, Odds] = defaultdict(Odds)  # by the order of size of the match

    def observe(self, first: int, rows: Carry) -> None: ...

    def outlook(self, ids: Sequence[int], guesses: Sequence[int]) -> Outlook:
        for end in range(self._seen + 1 if self._seen else len(ids), len(ids) + 1):
            self._step(ids, end)
        self._seen = len(ids)
        if not self._matched or any(self._ahead(ids, n) != g for n, g in enumerate(guesses)):
            return Outlook(0)
        matched = self._matched + len(guesses)
        return Outlook(self._odds_of(matched).chance(prior=1 - 1.6 / matched))

    def guess(self, ids: Sequence[int], guesses: Sequence[int]) -> int:
        return self._ahead(ids, len(guesses))

    def read_ahead(self, ids: Sequence[int]) -> bool:
        return False

    def score(self, is_right: bool | None) -> None: ...

    def close(self) -> None: ...

    def _ahead(self, ids: Sequence[int], steps: int) -> int:
        """A match that runs into the end repeats itself."""
        return ids[self._source + steps % (len(ids) - self._source)]

    def _odds_of(self, matched: int) -> Odds:
        return self._odds[min(matched, _LONGEST).bit_length()]

    def _step(self, ids: Sequence[int], end: int) -> None:
        """Score the guess at the last of `ids[:end]`, and find the next."""
        if self._matched:
            hit = ids[self._source] == ids[end - 1]
            self._odds_of(self._matched).record(hit)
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
