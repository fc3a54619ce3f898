"""What a layer knows about the rows that pass through it."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from lumabri.engine.seams import Experts


class BlockCache(Protocol):
    """What one block remembers of one conversation.

    `copy.deepcopy` must work on it. Whatever grows with the conversation belongs in
    `kernels.pages`, so that copies share it. The block adds its size to `Weights.caches`.
    """

    @property
    def size_bytes(self) -> int: ...

    def reach(self, length: int) -> int:
        """The furthest position, up to `length`, from which the conversation can go on.

        That is `length` itself within `EXACT_REWIND` of the longest that the cache has been.
        """

    def truncate(self, length: int) -> None:
        """Go back to a position that `reach` allows."""


C = TypeVar("C", bound=BlockCache)
T = TypeVar("T")


class Segment(NamedTuple):
    """Consecutive rows of one conversation."""

    caches: dict[object, Any]
    first: int  # the position of its first row
    rows: slice


class Batch:
    """One pass over the rows of one or more conversations."""

    def __init__(self, segments: Sequence[Segment], experts: Experts) -> None:
        self.experts = experts
        self._segments = segments
        self._shared: dict[Hashable, Any] = {}

    @cached_property
    def positions(self) -> NDArray[np.int64]:
        """Each row's position in its conversation."""
        return np.concatenate(
            [np.arange(first, first + rows.stop - rows.start) for _, first, rows in self._segments]
        )

    def conversations(self, new_cache: Callable[[], C]) -> Iterator[tuple[C, int, slice]]:
        """Each conversation's cache, first position and rows.

        `new_cache` belongs to the block that asks. It makes the cache, and is its key too.
        """
        for caches, first, rows in self._segments:
            if new_cache not in caches:
                caches[new_cache] = new_cache()
            yield caches[new_cache], first, rows

    def shared(self, key: Hashable, compute: Callable[[NDArray[np.int64]], T]) -> T:
        """A table or buffer for these positions, made once for all the layers that use it."""
        if key not in self._shared:
            self._shared[key] = compute(self.positions)
        value: T = self._shared[key]
        return value


def join(parts: list[NDArray[Any]]) -> NDArray[Any]:
    """The conversations' results as one array."""
    return parts[0] if len(parts) == 1 else np.concatenate(parts)
