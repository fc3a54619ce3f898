"""A draft model that knows the reply, and is right as often as it is told to be."""

import math
import random
import time
from dataclasses import dataclass

from lumabri.engine.generate.drafts import budget
from lumabri.engine.generate.drafts.drafter import LEAST_MODEL_CHANCE, Odds, Outlook


def make_guessing_free(monkeypatch):
    """Otherwise the clock would decide whether there is any."""
    monkeypatch.setattr(budget, "_OVERDRAFT_PASSES", math.inf)
    monkeypatch.setattr(budget.PassCost, "of_row", lambda _: 0)


class ScriptedDrafter:
    """`text` is the prompt and the reply. Each guess takes `guess_s`, and no processor."""

    least_chance = LEAST_MODEL_CHANCE

    def __init__(self, text, chance, guess_s=0, sleep=time.sleep):
        self._text, self._chance, self._guess_s, self._sleep = text, chance, guess_s, sleep
        self._odds = Odds()

    def observe(self, first, rows): ...

    def outlook(self, ids, guesses):
        return Outlook(self._odds.chance(0.75), self._guess_s)

    def guess(self, ids, guesses):
        self._sleep(self._guess_s)
        position = len(ids) + len(guesses)
        token = self._text[min(position, len(self._text) - 1)]
        return token if random.Random(position).random() < self._chance else token ^ 1

    def read_ahead(self, ids):
        return False

    def score(self, is_right):
        self._odds.record(is_right)

    def close(self): ...


@dataclass
class ScriptedDrafts:
    """A reply follows the first of `texts` that begins as it does."""

    texts: list
    chance: float
    guess_s: float = 0

    def begin(self, ids, cache_key, draw):
        text = next((text for text in self.texts if text[: len(ids)] == ids), ids)
        return ScriptedDrafter(text, self.chance, self.guess_s)

    def forget(self): ...
