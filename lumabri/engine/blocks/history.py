"""Caches of bounded size, and how they can still be rewound.

A window or a recurrence forgets, so alone it can only go back a few positions: enough to reject a
draft. A chat goes back further, since its next turn usually drops the reasoning from the last
reply. For that, each such cache keeps a copy of itself from the end of the latest prompts.
"""

import copy
from collections.abc import Callable, Iterator
from typing import Any, Generic

import numpy as np
from numpy.typing import NDArray

from lumabri.engine.run.batch import Batch, C
from lumabri.engine.seams import EXACT_REWIND
from lumabri.engine.weights import Weights
from lumabri.kernels import CacheSize

_BOOKMARKS = 2
_SPARE_ROWS = 8  # so that a trail moves once in this many steps


def trail_size(history: int, row_bytes: int) -> CacheSize:
    return CacheSize((history + EXACT_REWIND + _SPARE_ROWS) * row_bytes)


class Trail:
    """The rows of the last `history` positions. Those before the first position are zeros."""

    def __init__(self, history: int) -> None:
        self._history = history
        self.truncate(0)

    @property
    def size_bytes(self) -> int:
        return self._rows.nbytes

    def reach(self, length: int) -> int:
        return length if length - self._history >= self._start else 0

    def truncate(self, length: int) -> None:
        if length == 0:
            self._start = -self._history  # the position of the first row
            self._rows: NDArray[Any] = np.empty((0, 0))

    def extend(self, x: NDArray[Any], first: int, since: int | None = None) -> NDArray[Any]:
        """Put `x` at position `first`, and return it after its history, or from `since` on."""
        if not self._rows.size:
            self._rows = np.zeros((self._history, x.shape[1]), x.dtype)
        at, end = first - self._start, first + len(x) - self._start
        begin = at - self._history if since is None else since - self._start
        if end <= len(self._rows):
            self._rows[at:end] = x
            return self._rows[begin:end]
        rows = np.concatenate([self._rows[:at], x])
        dropped = max(0, end - self._history - EXACT_REWIND)
        self._rows = np.concatenate([rows[dropped:], np.zeros((_SPARE_ROWS, x.shape[1]), x.dtype)])
        self._start += dropped
        return rows[begin:]


class Bounded(Generic[C]):
    """As `Batch.conversations`, for a block whose caches forget.

    `sizes` are the parts of a deep copy of one cache, which is what a bookmark holds.
    """

    def __init__(self, w: Weights, new_cache: Callable[[], C], *sizes: CacheSize) -> None:
        self._new_cache = new_cache
        w.caches.extend(sizes * (1 + _BOOKMARKS))

    def __call__(self, batch: Batch) -> Iterator[tuple[C, int, slice]]:
        for marked, first, rows in batch.conversations(self._new_marked):
            yield marked.before(first, rows.stop - rows.start), first, rows

    def _new_marked(self) -> "_Bookmarked[C]":
        return _Bookmarked(self._new_cache())


def trails(w: Weights, history: int, row_bytes: int) -> Bounded[Trail]:
    return Bounded(w, lambda: Trail(history), trail_size(history, row_bytes))


class _Bookmarked(Generic[C]):
    """All the caches of a state see the same feeds, so their bookmarks are at the same places."""

    def __init__(self, cache: C) -> None:
        self._live = cache
        self._marks: list[tuple[int, C]] = []  # each with the last position that it is good for
        self._in_prompt = False

    def __deepcopy__(self, memo: object) -> "_Bookmarked[C]":
        """Bookmarks are never written to, so copies share them."""
        twin = copy.copy(self)
        twin._live = copy.deepcopy(self._live)
        return twin

    @property
    def size_bytes(self) -> int:
        return self._live.size_bytes + sum(cache.size_bytes for _, cache in self._marks)

    def before(self, first: int, rows: int) -> C:
        """The cache, for a feed. A prompt has ended when a short feed follows a long one."""
        in_prompt = rows > EXACT_REWIND
        if self._in_prompt and not in_prompt and first:
            self._marks = [*self._marks, (first, copy.deepcopy(self._live))][-_BOOKMARKS:]
        self._in_prompt = in_prompt
        return self._live

    def reach(self, length: int) -> int:
        marked = (cache.reach(min(length, end)) for end, cache in self._marks)
        return max([self._live.reach(length), *marked])

    def truncate(self, length: int) -> None:
        if self._live.reach(length) < length:
            fitting = (c for end, c in self._marks if end >= length and c.reach(length) == length)
            self._live = copy.deepcopy(next(fitting))
        self._live.truncate(length)
        marks = [(min(end, length), cache) for end, cache in self._marks]
        self._marks = [(end, cache) for end, cache in marks if cache.reach(end)]
