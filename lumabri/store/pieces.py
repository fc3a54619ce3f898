"""Pieces: the units in which peers say what they hold, and in which donors are assigned it."""

from lumabri.bitset import Bitset
from lumabri.store.source import Extent
from lumabri.trust.manifest import BLOCK_BYTES, Manifest

_MOST_PIECES = 4096


class Pieces:
    """Equal runs of the model's blocks, whatever its files, so even one huge file is shared out."""

    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self._blocks_each = max(1, -(-manifest.block_count // _MOST_PIECES))
        self.size_bytes = self._blocks_each * BLOCK_BYTES
        self.count = max(1, -(-manifest.block_count // self._blocks_each))
        self.every = Bitset.below(self.count)

    def of(self, file: str, blocks: range) -> Bitset:
        """The set of pieces that some blocks of a file, at least one, belong to."""
        first, last = (
            (self._manifest.first_block[file] + blocks[end]) // self._blocks_each for end in (0, -1)
        )
        return Bitset.below(last + 1 - first).shifted(first)

    def extents(self, piece: int) -> list[Extent]:
        numbers = range(piece * self._blocks_each, (piece + 1) * self._blocks_each)
        return [
            Extent(file.path, *file.span(blocks)) for file, blocks in self._manifest.split(numbers)
        ]

    def tally(self, marks: bytes) -> tuple[Bitset, Bitset]:
        """From a mark for each block of the model, the sets of whole and of partial pieces."""
        whole, partial = [], []
        for piece in range(self.count):
            own = marks[piece * self._blocks_each : (piece + 1) * self._blocks_each]
            if not (missing := own.count(0)):
                whole.append(piece)
            elif missing < len(own):
                partial.append(piece)
        return Bitset(whole), Bitset(partial)
