"""What a guesser of tokens must provide. A wrong guess costs time, and never changes a reply."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from lumabri.engine.seams import Carry
from lumabri.kernels import Floats

Draw = Callable[[Floats, Sequence[int]], int]
"""Picks the token after these ids with the reply's own random number, so that the two agree."""

LEAST_MODEL_CHANCE = 0.25

_PRIOR_WEIGHT = 4
_FADE = 0.97  # A reply may turn from prose to quoting and back, so older outcomes count less.


class Outlook(NamedTuple):
    chance: float  # This is that the next guess is right, if those before it are.
    cost_s: float = 0  # Making it takes this long.


class Drafter(Protocol):
    """Serves one reply, on the scheduler's thread.

    Each call's `ids` extend the last one's. `guesses` follow them, and may be another drafter's.
    """

    least_chance: float  # However cheap a row is here, it is somebody's work.

    def observe(self, first: int, rows: Carry) -> None:
        """These left the last layer from position `first` on, and the token after each is known."""

    def outlook(self, ids: Sequence[int], guesses: Sequence[int]) -> Outlook: ...

    def guess(self, ids: Sequence[int], guesses: Sequence[int]) -> int | None:
        """None means that it spent the call catching up with the conversation."""

    def read_ahead(self, ids: Sequence[int]) -> bool:
        """Read a little of a prompt that peers are busy with. Returns whether any was left."""

    def score(self, is_right: bool | None) -> None:
        """A token was drawn. It is None if this drafter had not guessed at it."""

    def close(self) -> None: ...


class DraftSource(Protocol):
    """Weights that guess, shared by a model's replies."""

    def begin(self, ids: list[int], cache_key: str | None, draw: Draw) -> Drafter:
        """`ids` is the reply's own list, which grows."""

    def forget(self) -> None:
        """Give back the memory of finished conversations. Any thread may call it."""


class Odds:
    """How often one kind of guess comes true."""

    def __init__(self) -> None:
        self._hits = self._tries = 0.0

    def record(self, is_right: bool | None) -> None:
        """With no outcome it drifts back to its prior, so that guessing is tried again."""
        self._hits = _FADE * self._hits + bool(is_right)
        self._tries = _FADE * self._tries + (is_right is not None)

    def chance(self, prior: float) -> float:
        return (self._hits + _PRIOR_WEIGHT * prior) / (self._tries + _PRIOR_WEIGHT)
