"""Keeping conversations' states, so that a prefix is computed once.

Only checked positions are ever reused, so one reply cannot inherit a lie told to another.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

from lumabri.engine.seams import Review, State

_KEPT = 4
_SMALL_LOSS = 32  # This few positions are worth neither a copy nor a wait.


class Prefix(NamedTuple):
    """`state` has seen the first `state.length` of `ids`."""

    ids: list[int]
    cache_key: str | None
    state: State


class StateOwner(Protocol):
    """As much of `Layers` as is needed here."""

    def open(self) -> State: ...

    def review(self, state: State, *, hurry: bool) -> Review: ...


class Prefixes:
    """Keeps a few finished conversations, with at most `positions` between them."""

    def __init__(self, layers: StateOwner, positions: int) -> None:
        self._layers, self._positions = layers, positions
        self._idle: list[Prefix] = []  # The least recently used comes first.

    def take(
        self, ids: list[int], cache_key: str | None, running: Iterable[Prefix]
    ) -> State | None:
        """A state that has seen as much of `ids` as any other has, less the last.

        Returns None if a much longer prefix is about to be checked, so that it pays to ask again.
        """
        best, usable, coming = None, 0, 0
        for other in (*reversed(self._idle), *running) if cache_key is not None else ():
            if other.cache_key == cache_key and (shared := _shared(other, ids)) > usable:
                review = self._layers.review(other.state, hurry=shared > _SMALL_LOSS)
                if min(shared, review.checked) > usable:
                    best, usable = other, min(shared, review.checked)
                if review.checking and not (review.refuted or review.error):
                    coming = max(coming, shared)
        if coming > usable + _SMALL_LOSS:
            return None
        if best is None:
            return self._layers.open()
        others = [idle for idle in self._idle if idle is not best]
        if len(others) == len(self._idle) or best.state.length > usable + _SMALL_LOSS:
            return best.state.fork(usable)
        self._idle = others
        best.state.rewind(usable)
        return best.state

    def keep(self, prefix: Prefix) -> None:
        self._idle.append(prefix)
        while len(self._idle) > _KEPT or sum(p.state.length for p in self._idle) > self._positions:
            self._idle.pop(0).state.close()

    def clear(self) -> None:
        while self._idle:
            self._idle.pop().state.close()


def _shared(prefix: Prefix, ids: Sequence[int]) -> int:
    most = min(prefix.state.length, len(prefix.ids), len(ids) - 1)
    return next((i for i in range(most) if prefix.ids[i] != ids[i]), most)
