"""The memory of caches, in pages that copies of a cache share until one of them writes."""

import mmap
import threading
from typing import NamedTuple

import numpy as np

from lumabri.kernels.library import ffi
from lumabri.kernels.tiles import Bytes
from lumabri.machine import clear_pages

PAGE_SLOTS = 64
"""The positions, or pooled entries, in one page. It is `LK_PAGE` in c/kernels.h."""

_SLAB_BYTES = 32 << 20


class CacheSize(NamedTuple):
    """A cache takes `step_bytes` more at every `step_positions`. By default its size is fixed."""

    step_bytes: int
    step_positions: int = 1
    most_steps: int | None = 1  # None for a cache that never forgets

    def most_bytes(self, length: int) -> int:
        steps = -(-length // self.step_positions)
        return self.step_bytes * min(steps, self.most_steps or steps)

    def settled_bytes(self, length: int) -> int:
        """The pages that are full at this length, and that no later position will write to."""
        return 0 if self.most_steps else length // self.step_positions * self.step_bytes


def page_count(slots: int) -> int:
    return -(-slots // PAGE_SLOTS)


def page_bytes_in_use() -> int:
    """The memory of all caches' pages in this process. A shared page counts once."""
    return sum(pool.used_bytes for pool in list(_pools.values()))


class _Pool:
    """Room for pages of one size.

    `malloc` would keep freed pages from the system, and a mapping for each would run into the
    limit on their number. So pages are cut from large mappings, whose addresses are kept for
    reuse while the memory behind them is given back.
    """

    def __init__(self, page_bytes: int) -> None:
        self.page_bytes = page_bytes
        self._vacant: list[tuple[mmap.mmap, int]] = []
        self._count = 0
        self._lock = threading.Lock()

    @property
    def used_bytes(self) -> int:
        with self._lock:
            return (self._count - len(self._vacant)) * self.page_bytes

    def take(self) -> tuple[mmap.mmap, int]:
        """A mapping, and the offset in it of a page of zeros."""
        with self._lock:
            if not self._vacant:
                count = max(1, _SLAB_BYTES // self.page_bytes)
                slab = mmap.mmap(-1, count * self.page_bytes, mmap.MAP_PRIVATE)
                self._vacant.extend((slab, i * self.page_bytes) for i in reversed(range(count)))
                self._count += count
            return self._vacant.pop()

    def give_back(self, slab: mmap.mmap, offset: int) -> None:
        """This takes no lock, since the garbage collector may call it in the middle of `take`."""
        clear_pages(slab, offset, self.page_bytes)
        self._vacant.append((slab, offset))


_pools: dict[int, _Pool] = {}


class _Page:
    """Goes back to its pool when the last cache lets go of it."""

    __slots__ = ("_offset", "_pool", "_slab")

    def __init__(self, pool: _Pool, slab: mmap.mmap, offset: int) -> None:
        self._pool, self._slab, self._offset = pool, slab, offset

    def __del__(self) -> None:
        self._pool.give_back(self._slab, self._offset)

    def data(self) -> Bytes:
        return np.frombuffer(self._slab, np.uint8, self._pool.page_bytes, self._offset)


class Pages:
    """The pages of one cache. `table` lists their addresses, and moves when a page is added."""

    def __init__(self, page_bytes: int) -> None:
        self.page_bytes = -(-page_bytes // mmap.PAGESIZE) * mmap.PAGESIZE
        self._pool = _pools.setdefault(self.page_bytes, _Pool(self.page_bytes))
        self._pages: list[_Page] = []
        self._private: dict[int, Bytes] = {}  # by number: the pages that no copy has seen
        self.table = ffi.new("void *[]", 0)

    def __len__(self) -> int:
        return len(self._pages)

    def __deepcopy__(self, memo: object) -> "Pages":
        twin = Pages(self.page_bytes)
        twin._pages = self._pages.copy()
        twin._move_table(len(self.table), self.table)
        self._private = {}
        return twin

    @property
    def size_bytes(self) -> int:
        """Shared pages count in full."""
        return len(self._pages) * self.page_bytes

    def writable(self, number: int) -> Bytes:
        """A page that this cache alone holds: a copy if it was shared, or zeros if it is new."""
        if number in self._private:
            return self._private[number]
        if number >= len(self.table):
            self._move_table(2 * number + 4, self.table)
        while len(self._pages) < number:
            self.writable(len(self._pages))
        page = _Page(self._pool, *self._pool.take())
        data = page.data()
        if number < len(self._pages):
            data[:] = self._pages[number].data()
        self._pages[number : number + 1] = [page]
        self._private[number], self.table[number] = data, ffi.from_buffer(data)
        return data

    def truncate(self, count: int) -> None:
        while len(self._pages) > count:
            self._pages.pop()
            self._private.pop(len(self._pages), None)

    def _move_table(self, room: int, addresses: object) -> None:
        self.table = ffi.new("void *[]", room)
        ffi.memmove(self.table, addresses, ffi.sizeof(addresses))
