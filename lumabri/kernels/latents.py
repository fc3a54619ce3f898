"""A cache of entries that all heads share, attention over it, and choosing within it."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from lumabri.kernels.library import Floats, check, ffi, floats, native, pointer, require
from lumabri.kernels.pages import PAGE_SLOTS, CacheSize, Pages, page_count
from lumabri.kernels.tiles import LANES, pad

Chosen = NDArray[np.int32]
"""[rows, budget] numbers of entries. A negative one stands for none."""

_LARGEST_HALF = 65504


def as_entries(x: Floats, half: bool) -> NDArray[Any]:
    """Rows in the type and width that a cache stores."""
    x = pad(x, 1, LANES)
    return x.clip(-_LARGEST_HALF, _LARGEST_HALF).astype(np.float16) if half else x


class Latents:
    """One layer's entries for one conversation: one for every `pool` positions.

    A deep copy shares every page that neither side writes to afterwards.
    """

    def __init__(self, dim: int, half: bool, pool: int = 1) -> None:
        require(dim > 0 and pool > 0)
        self._dim, self._half, self._pool = dim, half, pool
        entry = as_entries(np.zeros((1, dim), np.float32), half)
        self._kind, self._width, self._entry_bytes = entry.dtype, entry.size, entry.nbytes
        self._pages = Pages(PAGE_SLOTS * self._entry_bytes)

    @property
    def size_bytes(self) -> int:
        return self._pages.size_bytes

    @property
    def size(self) -> CacheSize:
        return CacheSize(self._pages.page_bytes, PAGE_SLOTS * self._pool, None)

    def reach(self, length: int) -> int:
        return length

    def truncate(self, length: int) -> None:
        """Later entries of the last page stay hidden until they are put again."""
        self._pages.truncate(page_count(length // self._pool))

    def put(self, entries: Floats, index: int) -> None:
        require(index >= 0 and entries.shape[1:] == (self._dim,))
        data = as_entries(entries, self._half).astype(self._kind, copy=False).ravel().view(np.uint8)
        page_bytes = PAGE_SLOTS * self._entry_bytes
        number, start = divmod(int(index) * self._entry_bytes, page_bytes)
        while data.size:
            part, data = data[: page_bytes - start], data[page_bytes - start :]
            self._pages.writable(number)[start : start + part.size] = part
            number, start = number + 1, 0

    def attend(
        self,
        queries: Floats,
        first: int,
        value_dim: int,
        scale: float,
        *,
        sinks: Floats | None = None,
        chosen: Chosen | None = None,
        recent: NDArray[Any] | None = None,
    ) -> Floats:
        """[rows, heads, dim] queries at positions `first` on, to [rows, heads, value_dim].

        `recent` is a window that the queries see as well: `as_entries` of the positions just
        before the first, and then of their own.
        """
        rows, heads, _ = queries.shape
        require(0 < value_dim <= self._dim and (sinks is None or sinks.shape == (heads,)))
        choice = window = (ffi.NULL, 0)
        if chosen is not None:
            require(chosen.ndim == 2 and len(chosen) == rows)
            choice = pointer(np.ascontiguousarray(chosen, np.int32), "int32_t[]"), chosen.shape[1]
        if recent is not None:
            require(recent.dtype == self._kind and len(recent) >= rows)
            require(recent.shape[1:] == (self._width,))
            window = pointer(recent), len(recent) - rows + 1
        out = np.empty((rows, heads, value_dim), np.float32)
        attention = (heads, value_dim, scale, floats(sinks), *choice, *window)
        latents = self._describe(queries, first)
        check(
            native.lib.lk_attend_latents(
                [attention], latents, floats(queries), first, rows, floats(out)
            )
        )
        return out

    def choose(self, queries: Floats, weights: Floats, first: int, budget: int) -> Chosen:
        """The entries whose positive scores, weighted by head, add up to the most."""
        rows, heads, _ = queries.shape
        require(weights.shape == (rows, heads) and budget > 0)
        chosen = np.empty((rows, budget), np.int32)
        latents, out = self._describe(queries, first), pointer(chosen, "int32_t[]")
        check(
            native.lib.lk_choose_latents(
                latents, floats(queries), floats(weights), heads, first, rows, budget, out
            )
        )
        return chosen

    def _describe(self, queries: Floats, first: int) -> list[tuple[Any, ...]]:
        rows, heads, dim = queries.shape
        require(heads > 0 and dim == self._dim and first >= 0)
        require((first + rows) // self._pool <= len(self._pages) * PAGE_SLOTS)
        return [(self._pages.table, dim, self._half, self._pool)]
