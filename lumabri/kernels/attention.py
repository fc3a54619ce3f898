"""The cache of keys and values, and attention over it."""

import copy
from typing import Any

import numpy as np

from lumabri.kernels.library import Floats, check, ffi, floats, native, require
from lumabri.kernels.pages import PAGE_SLOTS, CacheSize, Pages, page_count
from lumabri.kernels.tiles import LANES

_PIECE_ROWS = 128  # a window's cache has room for this many positions beyond the window
_ENDLESS = 1 << 30  # the capacity of a cache that has no window


def _whole_tiles(count: int) -> int:
    return -(-count // LANES) * LANES


class KVCache:
    """One layer's keys and values for one conversation, laid out as `lk_cache` describes.

    It grows on demand. With a `window` it stops growing, and wraps round. A deep copy shares
    every page that neither side writes to afterwards.
    """

    def __init__(self, heads: int, key_dim: int, value_dim: int, half: bool, window: int = 0):
        self.form = heads, key_dim, value_dim, window
        self._window, self._half = window, half
        self._capacity = _whole_tiles(window + _PIECE_ROWS) if window else _ENDLESS
        self._oldest = 0  # the first position that has not been overwritten
        slot_bytes = heads * (key_dim + _whole_tiles(value_dim)) * (2 if half else 4)
        self._pages = Pages(PAGE_SLOTS * slot_bytes)
        self._ready = range(0)  # the positions that `_struct` can take as it is
        self._struct = ffi.NULL

    def __deepcopy__(self, memo: object) -> "KVCache":
        self._ready = range(0)
        twin = copy.copy(self)
        twin._pages = copy.deepcopy(self._pages)
        return twin

    @property
    def size_bytes(self) -> int:
        return self._pages.size_bytes

    @property
    def size(self) -> CacheSize:
        most_pages = page_count(self._capacity) if self._window else None
        return CacheSize(self._pages.page_bytes, PAGE_SLOTS, most_pages)

    def reach(self, length: int) -> int:
        """The furthest position, up to `length`, from which the conversation can go on."""
        return length if max(0, length + 1 - self._window) >= self._oldest else 0

    def truncate(self, length: int) -> None:
        if length == 0:
            self._oldest = 0
        self._pages.truncate(page_count(length))
        self._ready = range(0)

    def attend(
        self,
        qkv: Floats,
        first: int,
        heads: int,
        scale: float,
        sinks: Floats | None = None,
        bias: Floats | None = None,
    ) -> Floats:
        """Remember the rows as positions `first` on, and attend: [rows, heads * value_dim].

        A row of `qkv` is `heads` queries, then the keys, then the values. `sinks` is [heads], and
        `bias` is [rows, heads, distances].
        """
        rows, width = qkv.shape
        own_heads, key_dim, value_dim, _ = self.form
        require(width == (heads + own_heads) * key_dim + own_heads * value_dim)
        require(heads % own_heads == 0 and first >= 0)
        require(sinks is None or sinks.shape == (heads,))
        require(bias is None or bias.shape[:-1] == (rows, heads))
        out = np.empty((rows, heads * value_dim), np.float32)
        piece = _PIECE_ROWS if self._window else rows
        for start in range(0, rows, piece):
            stop = min(rows, start + piece)
            biases = (ffi.NULL, 0) if bias is None else (floats(bias[start:stop]), bias.shape[-1])
            attention = (heads, scale, self._window, floats(sinks), *biases)
            check(
                native.lib.lk_attend(
                    [attention],
                    self.room_for(first + start, first + stop),
                    floats(qkv[start:stop]),
                    first + start,
                    stop - start,
                    floats(out[start:stop]),
                )
            )
        return out

    def room_for(self, first: int, end: int) -> Any:
        """The `lk_cache`, ready to take the positions from `first` to `end`, for one call."""
        if end > self._capacity:
            self._oldest = max(self._oldest, end - self._capacity)
        if first not in self._ready or end > self._ready.stop:
            self._claim(first, end)
        return self._struct

    def _claim(self, first: int, end: int) -> None:
        """Make the pages of these positions this cache's own."""
        # A kernel reads every page before those that it writes, so they must exist.
        while len(self._pages) < page_count(min(first, self._capacity)):
            self._pages.writable(len(self._pages))
        position = first
        while position < end:
            slot = position % self._capacity
            self._pages.writable(slot // PAGE_SLOTS)
            position += min(PAGE_SLOTS - slot % PAGE_SLOTS, self._capacity - slot)
        self._ready = range(first, position)
        fields = self._pages.table, *self.form[:3], self._capacity, self._half
        self._struct = ffi.new("lk_cache *", fields)
