"""The manifest: how one digest, the model root, vouches for every byte of a model.

    root  = SHA-256 of the manifest, which gives each file's path, size and
    digest = SHA-256 of its hash list, which is the
    hashes = SHA-256 of each block, back to back

A reader loads only the hash lists of the files that it reads.
"""

import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from hashlib import sha256
from itertools import accumulate
from pathlib import PurePosixPath

from lumabri.errors import BadInput
from lumabri.limits import (
    MAX_FILE_BYTES,
    MAX_FILES,
    MAX_MANIFEST_BYTES,
    MAX_MODEL_BYTES,
    MAX_PATH_BYTES,
    MIB,
)

BLOCK_BYTES = MIB
HASH_BYTES = 32

_HEADER = "lumabri manifest 1\n"
_LINE = re.compile(r"([0-9a-f]{64}) ([0-9]{1,20}) (.+)")
_MAX_PART_BYTES = 255  # of one name in a Linux folder
_MAX_PARTS = 32


def digest(data: bytes | bytearray | memoryview) -> bytes:
    return sha256(data).digest()


@dataclass(frozen=True, order=True)
class File:
    path: str
    size: int
    digest: bytes

    @property
    def block_count(self) -> int:
        return -(-self.size // BLOCK_BYTES)

    def span(self, blocks: range) -> tuple[int, int]:
        """The offset and size of consecutive blocks. A file's last block may be short."""
        offset = blocks.start * BLOCK_BYTES
        return offset, min(blocks.stop * BLOCK_BYTES, self.size) - offset


class Manifest:
    """Files, sorted by path. Blocks are numbered across the model in that order."""

    def __init__(self, files: Iterable[File]) -> None:
        self._sorted = sorted(files)
        _check(self._sorted)
        lines = (f"{file.digest.hex()} {file.size} {file.path}\n" for file in self._sorted)
        self.encoded = (_HEADER + "".join(lines)).encode()
        _check_length(self.encoded)
        self.root = digest(self.encoded)
        self.files = {file.path: file for file in self._sorted}
        self.sizes = {file.path: file.size for file in self._sorted}
        self.size_bytes = sum(self.sizes.values())
        self._starts = list(accumulate((file.block_count for file in self._sorted), initial=0))
        self.first_block = dict(zip(self.files, self._starts, strict=False))
        self.block_count = self._starts[-1]

    @classmethod
    def decode(cls, data: bytes) -> "Manifest":
        """Accepts only what `encoded` would give, so that a model has exactly one root."""
        _check_length(data)
        text = data.decode(errors="replace")
        if not text.startswith(_HEADER):
            raise BadInput("the manifest is in an unknown format; upgrade lumabri")
        matches = map(_LINE.fullmatch, text.removeprefix(_HEADER).split("\n"))
        manifest = cls(File(m[3], int(m[2]), bytes.fromhex(m[1])) for m in matches if m)
        if manifest.encoded != data:
            raise BadInput("the manifest is malformed; ask the operator to publish the model again")
        return manifest

    def split(self, numbers: range) -> Iterator[tuple[File, range]]:
        """Turn a range of the model's block numbers into ranges of each file's blocks."""
        start, stop = numbers.start, min(numbers.stop, self.block_count)
        while start < stop:
            index = bisect_right(self._starts, start) - 1
            first, end = self._starts[index], min(stop, self._starts[index + 1])
            yield self._sorted[index], range(start - first, end - first)
            start = end


def is_plain_path(path: str) -> bool:
    """Whether a path stays inside its folder, names nothing hidden, and is safe to print."""
    parts = path.split("/")
    return (
        path.isprintable()
        and "\\" not in path
        and len(path.encode()) <= MAX_PATH_BYTES
        and len(parts) <= _MAX_PARTS
        and all(0 < len(p.encode()) <= _MAX_PART_BYTES and not p.startswith(".") for p in parts)
    )


def _check(files: list[File]) -> None:
    if not 1 <= len(files) <= MAX_FILES:
        raise BadInput(f"the model has {len(files)} files; publish from 1 to {MAX_FILES}")
    taken: set[str] = set()
    for file in files:
        if not is_plain_path(file.path):
            raise BadInput(
                f"{file.path[:80]!r} is not a safe file name; publish the model without it"
            )
        # Sorted, so a file comes before any path that treats it as a folder.
        if taken.intersection([file.path, *map(str, PurePosixPath(file.path).parents)]):
            raise BadInput(f"{file.path!r} clashes with another file; publish the model without it")
        taken.add(file.path)
    if (
        sum(file.size for file in files) > MAX_MODEL_BYTES
        or max(f.size for f in files) > MAX_FILE_BYTES
    ):
        raise BadInput(
            f"the model is too large; keep each file within {MAX_FILE_BYTES >> 40} TiB, "
            f"and the whole within {MAX_MODEL_BYTES >> 40} TiB"
        )


def _check_length(encoded: bytes) -> None:
    if len(encoded) > MAX_MANIFEST_BYTES:
        raise BadInput(f"the manifest exceeds {MAX_MANIFEST_BYTES // MIB} MiB; publish fewer files")
