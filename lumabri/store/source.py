"""The seam for bytes: a model's files, wherever they are."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol


class Extent(NamedTuple):
    """A range of one file. `file` is relative to the model's folder, with `/` between parts."""

    file: str
    offset: int
    size: int


class ByteSource(Protocol):
    """Read-only files. Any thread may call any method.

    A method delivers exactly the right bytes or raises `LumabriError`: never fewer, never zeros
    for what is missing, never what a disk has damaged. An unknown file, or a range past its end,
    is `BadInput`.
    """

    @property
    def sizes(self) -> Mapping[str, int]:
        """Every file's true size."""

    @property
    def root(self) -> bytes:
        """The model root, a digest over every file. A folder hashes itself when first asked."""

    def read(self, extent: Extent) -> bytes: ...

    def close(self) -> None: ...


class Store(ByteSource, Protocol):
    """`ByteSource` kept on this machine's disk, so that they can be mapped."""

    def has(self, extent: Extent) -> bool:
        """Whether the range is on this disk already."""

    def fetch(self, *extents: Extent) -> None:
        """Bring the ranges to this disk, and no block that they do not touch."""

    def check(self, *extents: Extent) -> None:
        """Fetch the ranges, and check each block for damage if this store has not done so yet.

        `map` does this too. Doing it first for many ranges lets several cores share the work.
        """

    def map(self, extent: Extent) -> memoryview:
        """Check the range, and return a read-only view of it that outlives `close`.

        The view's address is its offset in the file, modulo the page size.
        """

    def copy(self, extent: Extent, buffer: memoryview, *, direct: bool) -> memoryview:
        """Read the range into a buffer, checked as by `check`, and return the view of it there.

        The buffer begins on a page, and has room for `copying.pages_of(extent)`. The check uses
        the bytes of the same read. A `direct` read leaves nothing in the page cache.
        """

    def anticipate(self, extent: Extent) -> None:
        """Start reading a mapped range into RAM, and return at once."""

    def release(self, extent: Extent) -> None:
        """Give back the RAM behind a mapped range. Its views stay valid, and reread the disk."""
