"""Packs of any size that take no disk: every header is real, and every weight is a hole."""

import os

from lumabri.disk import write_whole
from lumabri.engine.packing.writer import PackWriter
from lumabri.store.folder import Folder
from lumabri.store.source import Extent
from lumabri.telemetry import no_progress
from lumabri.trust.manifest import BLOCK_BYTES, digest


def write_hollow_pack(plan, out):
    writer = PackWriter(plan, out, "hollow", no_progress)
    for file in plan.sizes:
        writer.add(file, [plan.dense_files.get(file, plan.experts).header])
    writer.finish()
    for file, size_bytes in plan.sizes.items():
        os.truncate(out / file, size_bytes)
    return out


class HollowFolder(Folder):
    def remember_hashes(self):
        """Leave in its home what hashing would, without reading terabytes of zeros."""
        zeros = digest(bytes(BLOCK_BYTES))
        for file, size in self.sizes.items():
            starts = range(0, size, BLOCK_BYTES)
            hashes = [zeros] * len(starts)
            for end in (0, -1):
                block = Extent(file, starts[end], min(BLOCK_BYTES, size - starts[end]))
                hashes[end] = digest(self.read(block))
            write_whole(self._memo_path(file), self._seal(file, b"".join(hashes)))
