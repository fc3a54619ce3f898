"""Quick checksums, which notice damage to a block on this disk.

A checksum is XXH3's 64 bits. It is no defence against a forger, so nothing from a peer is judged
by one, and none leaves this machine but inside a copy of a pack's folder.
"""

import mmap
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property

from xxhash import xxh3_64, xxh3_64_digest

from lumabri.machine import usable_cores
from lumabri.store.blocks import blocks_of, runs
from lumabri.store.source import Extent
from lumabri.trust.manifest import BLOCK_BYTES

CHECKSUM_BYTES = 8

_RUN_BLOCKS = 4
_MOST_THREADS = 8  # these many already read as fast as memory delivers


def checksum(data: bytes | memoryview) -> bytes:
    """Other threads run meanwhile: xxhash releases the GIL for a large input."""
    return xxh3_64_digest(data)


def block_checksum(checksums: bytes, block: int) -> bytes:
    return checksums[block * CHECKSUM_BYTES : (block + 1) * CHECKSUM_BYTES]


def read_block(descriptor: int, block: int) -> bytes:
    """A bad sector is damage like any other, so it reads as nothing, which fails every check."""
    with suppress(OSError):
        return os.pread(descriptor, BLOCK_BYTES, block * BLOCK_BYTES)
    return b""


class _ThreadBuffer(threading.local):
    def __init__(self) -> None:
        self.view = memoryview(mmap.mmap(-1, BLOCK_BYTES, flags=mmap.MAP_PRIVATE))


_buffer = _ThreadBuffer()


def matches_on_disk(descriptor: int, block: int, wanted: bytes) -> bool:
    """Whether a block has this checksum.

    Each thread reads into one buffer, since the page faults of new ones would double the time.
    """
    with suppress(OSError):
        size = os.preadv(descriptor, [_buffer.view], block * BLOCK_BYTES)
        return checksum(_buffer.view[:size]) == wanted
    return False


class Checksummer:
    """Works out the checksums of a file's blocks, from chunks of any size."""

    def __init__(self) -> None:
        self.size = 0
        self._whole_blocks = bytearray()
        self._last_block = xxh3_64()

    @property
    def checksums(self) -> bytes:
        partial = self._last_block.digest() if self.size % BLOCK_BYTES else b""
        return bytes(self._whole_blocks) + partial

    def add(self, chunk: bytes | memoryview) -> None:
        rest = memoryview(chunk).cast("B")
        while rest:
            part = rest[: BLOCK_BYTES - self.size % BLOCK_BYTES]
            self._last_block.update(part)
            self.size += len(part)
            rest = rest[len(part) :]
            if self.size % BLOCK_BYTES == 0:
                self._whole_blocks += self._last_block.digest()
                self._last_block.reset()

    def passing(self, chunks: Iterable[bytes | memoryview]) -> Iterator[bytes | memoryview]:
        """The same chunks, each added on its way."""
        for chunk in chunks:
            self.add(chunk)
            yield chunk


class FirstUse:
    """Has each block checked the first time that it is asked for, on several cores."""

    def __init__(self, sizes: Mapping[str, int]) -> None:
        self._checked = {file: bytearray(-(-size // BLOCK_BYTES)) for file, size in sizes.items()}
        self._claimed: set[tuple[str, int]] = set()  # The blocks that a `copy` is checking now.
        self._doubted: set[tuple[str, int]] = set()  # Those that one has failed on.
        self._claims_changed = threading.Condition()

    @cached_property
    def _threads(self) -> int:
        return min(usable_cores(), _MOST_THREADS)

    def check(self, extents: Iterable[Extent], check_blocks: Callable[[str, range], None]) -> None:
        """`check_blocks` is given a file and some blocks, and raises unless they are then sound.

        It is not kept, since a cycle with its store would keep the weights mapped after a close.
        """
        new: dict[str, set[int]] = {}
        for extent in extents:
            checked, blocks = self._checked[extent.file], blocks_of(extent)
            if 0 in checked[blocks.start : blocks.stop]:
                new.setdefault(extent.file, set()).update(n for n in blocks if not checked[n])
        queue = deque((file, run) for file in new for run in runs(sorted(new[file]), _RUN_BLOCKS))
        helpers = min(self._threads, len(queue)) - 1
        if helpers <= 0:
            self._work(queue, check_blocks)
            return
        with ThreadPoolExecutor(helpers, thread_name_prefix="check") as pool:
            shares = [pool.submit(self._work, queue, check_blocks) for _ in range(helpers)]
            self._work(queue, check_blocks)
        for share in shares:
            share.result()

    def copy(self, extent: Extent, copy_checking: Callable[[list[int]], bool]) -> bool:
        """Returns whether a range was read well, and all its blocks are known to be sound.

        `copy_checking` reads the range, checks the blocks that it is given, and says if all is
        well. A block that two ranges share is given to one of them, and the other waits for it.
        One that has failed may have been mended between their reads, so that verdict is not shared.
        """
        checked = self._checked[extent.file]
        new = {(extent.file, block) for block in blocks_of(extent) if not checked[block]}
        if not new:
            return copy_checking([])
        with self._claims_changed:
            own = new - self._claimed
            self._claimed |= own
        try:
            if not copy_checking(sorted(block for _, block in own)):
                self._doubted |= own
                return False
            for _, block in own:
                checked[block] = 1
        finally:
            with self._claims_changed:
                self._claimed -= own
                self._claims_changed.notify_all()
        with self._claims_changed:
            self._claims_changed.wait_for(lambda: self._claimed.isdisjoint(new))
        return self._doubted.isdisjoint(new - own) and all(checked[block] for _, block in new)

    def _work(
        self, queue: deque[tuple[str, range]], check_blocks: Callable[[str, range], None]
    ) -> None:
        try:
            while True:
                try:
                    file, blocks = queue.popleft()
                except IndexError:
                    return
                check_blocks(file, blocks)
                self._checked[file][blocks.start : blocks.stop] = b"\1" * len(blocks)
        finally:
            queue.clear()  # A failure or a Ctrl-C stops the other threads too.
