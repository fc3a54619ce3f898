"""Keeping conversations' states, so that a prefix is computed once."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from lumabri.engine.seams import Layers, State

_KEPT = 4
_SMALL_LOSS = 32  # positions that are not worth a copy


@dataclass(eq=False)
class Conversation:
    """`state` has seen the first `state.length` of `ids`."""

    ids: list[int]
    cache_key: str
    state: State


class Prefixes:
    """Keeps a few finished conversations, with at most `positions` between them."""

    def __init__(self, layers: Layers, positions: int) -> None:
        self._layers, self._positions = layers, positions
        self._idle: list[Conversation] = []  # least recently used first

    def take(self, ids: list[int], cache_key: str, running: Iterable[Conversation]) -> Conversation:
        """A conversation that has seen as much of `ids` as any other has, less the last."""
        others = (
            other for other in (*reversed(self._idle), *running) if other.cache_key == cache_key
        )
        shared = {other: _shared(other, ids) for other in others}
        best = max(shared, key=shared.__getitem__, default=None)
        if best is None or not shared[best]:
            return Conversation(ids, cache_key, self._layers.open())
        if best in self._idle and best.state.length - shared[best] <= _SMALL_LOSS:
            self._idle.remove(best)
            best.state.rewind(shared[best])
            return Conversation(ids, cache_key, best.state)
        return Conversation(ids, cache_key, best.state.fork(shared[best]))

    def keep(self, conversation: Conversation) -> None:
        self._idle.append(conversation)
        while len(self._idle) > _KEPT or sum(c.state.length for c in self._idle) > self._positions:
            self._idle.pop(0).state.close()

    def clear(self) -> None:
        while self._idle:
            self._idle.pop().state.close()


def _shared(conversation: Conversation, ids: Sequence[int]) -> int:
    most = min(conversation.state.length, len(ids) - 1)
    return next((i for i in range(most) if conversation.ids[i] != ids[i]), most)
