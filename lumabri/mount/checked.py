"""Which blocks the shim may read: those that have been checked for damage during this run."""

import os
from contextlib import suppress
from pathlib import Path

from lumabri.disk import disk_errors
from lumabri.errors import LumabriError
from lumabri.store.blocks import blocks_of
from lumabri.store.mirror import Mirror
from lumabri.store.source import Extent
from lumabri.store.sparse import MISSING

_AHEAD_BLOCKS = 16


class CheckedBlocks:
    """Keeps `folder/checked`, which has a byte for each block of the model, as `present` does."""

    def __init__(self, mirror: Mirror, folder: Path) -> None:
        self._mirror = mirror
        self._path = folder / "checked"
        # One to spare, since an empty file cannot be mapped.
        self._path.write_bytes(bytes(mirror.manifest.block_count + 1))

    def check(self, *extents: Extent) -> None:
        """Fetch and check the ranges, and then let the shim read them."""
        self._mirror.check(*extents)
        with disk_errors(self._path), self._path.open("r+b") as table:
            for extent in extents:
                blocks = blocks_of(extent)
                table.seek(self._mirror.manifest.first_block[extent.file] + blocks.start)
                table.write(b"\1" * len(blocks))

    def check_ahead(self, extent: Extent) -> None:
        """Spare a reader that goes in order a call for each block that is on this disk already."""
        file, blocks = self._mirror.manifest.files[extent.file], blocks_of(extent)
        if not blocks.start:
            return
        with suppress(LumabriError, OSError):  # It is an error only for whoever reads that far.
            with self._path.open("rb") as table:
                before = self._mirror.manifest.first_block[file.path] + blocks.start - 1
                if os.pread(table.fileno(), 1, before) == b"\0":
                    return
            ahead = self._mirror.present(file.path)[blocks.stop : blocks.stop + _AHEAD_BLOCKS]
            if count := len(ahead.partition(MISSING)[0]):
                self.check(Extent(file.path, *file.span(range(blocks.stop, blocks.stop + count))))
