"""Reading a range of a file into a caller's buffer, and checking its new blocks on the way."""

import mmap
import os
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager

from lumabri.machine import bypass_page_cache, huge_pages
from lumabri.store.source import Extent
from lumabri.trust.manifest import BLOCK_BYTES


def pages_of(extent: Extent) -> range:
    """The offsets of the whole pages around an extent, which is what a direct read must ask for."""
    stop = extent.offset + extent.size
    return range(extent.offset - extent.offset % mmap.PAGESIZE, stop + -stop % mmap.PAGESIZE)


def place_of(extent: Extent, buffer: memoryview) -> memoryview:
    """Where an extent lies in a buffer that holds its pages."""
    return buffer[extent.offset % mmap.PAGESIZE :][: extent.size]


class _OpenFile:
    """It is closed when the last reader lets go, so its number cannot be reused under a read."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = os.dup(descriptor)
        weakref.finalize(self, os.close, self.descriptor).atexit = False


class _Edges(threading.local):
    """A range's first and last blocks may reach beyond it, but a checksum covers a whole block."""

    def __init__(self) -> None:
        self.both: memoryview | None = None

    def pair(self) -> tuple[memoryview, memoryview]:
        self.both = self.both or memoryview(huge_pages(2 * BLOCK_BYTES))
        return self.both[:BLOCK_BYTES], self.both[BLOCK_BYTES:]


class Copier:
    """Any thread may call it.

    Files stay open, since after each call to the system a thread must wait for the interpreter.
    """

    def __init__(
        self, opened: Callable[[str], AbstractContextManager[int]], sizes: Mapping[str, int]
    ) -> None:
        self._opened, self._sizes = opened, sizes
        self._files: dict[tuple[str, bool], _OpenFile] = {}
        self._edges = _Edges()

    def copy(
        self,
        extent: Extent,
        buffer: memoryview,
        direct: bool,
        is_sound: Callable[[str, int, memoryview], bool],
        blocks: Sequence[int],
    ) -> bool:
        """Fill a buffer with an extent's pages, in one read. Returns whether all is well.

        `blocks` are those of the extent's that are to be checked, in rising order.
        """
        pages, file_bytes = pages_of(extent), self._sizes[extent.file]
        start, stop, parts = pages.start, pages.stop, [buffer[: len(pages)]]
        edges: dict[int, memoryview] = {}
        if blocks and blocks[0] * BLOCK_BYTES < start:
            edges[blocks[0]] = first = self._edges.pair()[0]
            parts.insert(0, first[: start % BLOCK_BYTES])
            start = blocks[0] * BLOCK_BYTES
        if blocks and (blocks[-1] + 1) * BLOCK_BYTES > stop:
            parts.append(edges.setdefault(blocks[-1], self._edges.pair()[1])[stop % BLOCK_BYTES :])
            stop = (blocks[-1] + 1) * BLOCK_BYTES
        file = self._open(extent.file, direct)
        try:
            if os.preadv(file.descriptor, parts, start) != min(stop, file_bytes) - start:
                return False
        except OSError:  # A bad sector is damage like any other.
            return False

        for block in blocks:
            at = block * BLOCK_BYTES
            low, high = max(at, pages.start), min(at + BLOCK_BYTES, pages.stop)
            data = buffer[low - pages.start : high - pages.start]
            if block in edges:
                edges[block][low - at : high - at] = data
                data = edges[block]
            if not is_sound(extent.file, block, data[: file_bytes - at]):
                return False
        return True

    def close(self) -> None:
        self._files.clear()

    def _open(self, name: str, direct: bool) -> _OpenFile:
        if (file := self._files.get((name, direct))) is None:
            with self._opened(name) as descriptor:
                if direct:
                    bypass_page_cache(descriptor)
                file = self._files.setdefault((name, direct), _OpenFile(descriptor))
        return file
