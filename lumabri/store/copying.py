"""Reading a range of a file into a caller's buffer, and checking its new blocks on the way."""

import mmap
import threading
from collections.abc import Callable, Sequence

from lumabri.machine import huge_pages, read_at
from lumabri.store.source import Extent
from lumabri.trust.manifest import BLOCK_BYTES


class _Edges(threading.local):
    """A range's first and last blocks may reach beyond it, but a checksum covers a whole block."""

    def __init__(self) -> None:
        self.both: memoryview | None = None

    def pair(self) -> tuple[memoryview, memoryview]:
        self.both = self.both or memoryview(huge_pages(2 * BLOCK_BYTES))
        return self.both[:BLOCK_BYTES], self.both[BLOCK_BYTES:]


_edges = _Edges()


def pages_of(extent: Extent) -> range:
    """The offsets of the whole pages around an extent, which is what a direct read must ask for."""
    stop = extent.offset + extent.size
    return range(extent.offset - extent.offset % mmap.PAGESIZE, stop + -stop % mmap.PAGESIZE)


def place_of(extent: Extent, buffer: memoryview) -> memoryview:
    """Where an extent lies in a buffer that holds its pages."""
    return buffer[extent.offset % mmap.PAGESIZE :][: extent.size]


def copy_checking(
    descriptor: int,
    file_bytes: int,
    pages: range,
    buffer: memoryview,
    blocks: Sequence[int],
    is_sound: Callable[[int, memoryview], bool],
    *,
    direct: bool,
) -> bool:
    """Fill a buffer with these pages, in one read. Returns whether all is well.

    `blocks` are those to check, in rising order. Each of them overlaps the pages.
    """
    start, stop, parts = pages.start, pages.stop, [buffer[: len(pages)]]
    edges: dict[int, memoryview] = {}
    if blocks and blocks[0] * BLOCK_BYTES < start:
        edges[blocks[0]] = first = _edges.pair()[0]
        parts.insert(0, first[: start % BLOCK_BYTES])
        start = blocks[0] * BLOCK_BYTES
    if blocks and (blocks[-1] + 1) * BLOCK_BYTES > stop:
        parts.append(edges.setdefault(blocks[-1], _edges.pair()[1])[stop % BLOCK_BYTES :])
        stop = (blocks[-1] + 1) * BLOCK_BYTES
    try:
        if read_at(descriptor, parts, start, direct=direct) != min(stop, file_bytes) - start:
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
        if not is_sound(block, data[: file_bytes - at]):
            return False
    return True
