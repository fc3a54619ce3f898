"""Zero-copy views of files."""

import mmap
from collections.abc import Callable
from contextlib import AbstractContextManager

from lumabri.limits import KIB, MIB
from lumabri.machine import fence_advice
from lumabri.store.source import Extent

# One page fault may map this much around it, which releasing the range alone would leave behind.
_FAULT_BYTES = 2 * MIB
# The kernel cuts each `MADV_WILLNEED` down to the disk's read-ahead size. This is the default.
_ADVICE_BYTES = 128 * KIB
# A fence may cost two of the 65,530 areas that Linux allows a process by default.
_MOST_FENCES = 16_384


class Mappings:
    """One read-only mapping of each whole file, so that 82,000 experts cost no more than one.

    A mapping ends when its last view is collected.

    A range is fenced from `anticipate` until `release`, so that it takes no more RAM than its
    size. A fault maps the page cache around it, but never past the end of its area, and a range
    becomes an area of its own when any flag sets it apart. Being left out of core dumps will do.
    """

    def __init__(self, opened: Callable[[str], AbstractContextManager[int]]) -> None:
        self._opened = opened
        self._maps: dict[str, mmap.mmap] = {}
        self._fence_advice = fence_advice()
        self._fenced: set[Extent] = set()

    def view(self, extent: Extent) -> memoryview:
        file, offset, size = extent
        if not size:
            return memoryview(b"")
        if (mapping := self._maps.get(file)) is None:
            with self._opened(file) as descriptor:
                mapping = self._maps.setdefault(file, mmap.mmap(descriptor, 0, prot=mmap.PROT_READ))
        return memoryview(mapping)[offset : offset + size]

    def anticipate(self, extent: Extent) -> None:
        file, offset, size = extent
        if size and (mapping := self._maps.get(file)) is not None:
            if self._fence_advice and len(self._fenced) < _MOST_FENCES:
                self._fenced.add(extent)
                _advise(mapping, self._fence_advice[0], offset, size)
            for start in range(offset - offset % mmap.PAGESIZE, offset + size, _ADVICE_BYTES):
                _advise(
                    mapping, mmap.MADV_WILLNEED, start, min(_ADVICE_BYTES, offset + size - start)
                )

    def release(self, extent: Extent) -> None:
        file, offset, size = extent
        if size and (mapping := self._maps.get(file)) is not None:
            _advise(mapping, mmap.MADV_DONTNEED, offset, size, _FAULT_BYTES)
            if self._fence_advice and extent in self._fenced:
                self._fenced.discard(extent)
                _advise(mapping, self._fence_advice[1], offset, size)

    def close(self) -> None:
        self._maps.clear()


def _advise(
    mapping: mmap.mmap, advice: int, offset: int, size: int, unit_bytes: int = mmap.PAGESIZE
) -> None:
    """The range is widened to whole units."""
    start = offset - offset % unit_bytes
    stop = offset + size + -(offset + size) % unit_bytes
    mapping.madvise(advice, start, min(stop, len(mapping)) - start)
