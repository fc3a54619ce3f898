"""Between ranges of bytes and the blocks that hashes cover."""

from collections.abc import Iterable, Iterator, Mapping

from lumabri.errors import BadInput
from lumabri.store.source import Extent
from lumabri.trust.manifest import BLOCK_BYTES, HASH_BYTES


def check_extent(extent: Extent, sizes: Mapping[str, int]) -> None:
    file, offset, size = extent
    if file not in sizes:
        raise BadInput(f"the model has no file {file[:80]!r}; ask for one that its manifest lists")
    if offset < 0 or size < 0 or offset + size > sizes[file]:
        raise BadInput(
            f"{file} has {sizes[file]} bytes, and so no {size} at offset {offset}; "
            "ask for a range within it"
        )


def blocks_of(extent: Extent) -> range:
    """The blocks of its file that an extent touches."""
    if not extent.size:
        return range(0)
    return range(extent.offset // BLOCK_BYTES, (extent.offset + extent.size - 1) // BLOCK_BYTES + 1)


def by_block(extent: Extent) -> Iterator[Extent]:
    """An extent, cut at the boundaries of its file's blocks."""
    file, offset, size = extent
    for block in blocks_of(extent):
        start = max(offset, block * BLOCK_BYTES)
        yield Extent(file, start, min(offset + size, (block + 1) * BLOCK_BYTES) - start)


def cut_out(extent: Extent, blocks: Iterable[bytes]) -> bytes:
    """An extent's bytes, from those of the blocks that it touches."""
    start = extent.offset % BLOCK_BYTES
    return b"".join(blocks)[start : start + extent.size]


def block_hash(hashes: bytes, block: int) -> bytes:
    return hashes[block * HASH_BYTES : (block + 1) * HASH_BYTES]


def runs(numbers: Iterable[int], longest: int) -> Iterator[range]:
    """Group rising numbers into consecutive ranges."""
    run = range(0)
    for number in numbers:
        if run and number == run.stop and len(run) < longest:
            run = range(run.start, number + 1)
            continue
        if run:
            yield run
        run = range(number, number + 1)
    if run:
        yield run
