"""Packs of any size that take no disk: every header is real, and every weight is a hole."""

import os

from lumabri.engine.packing.writer import PackWriter
from lumabri.store.checksum_list import LIST_FILE, FileChecksums, write_list
from lumabri.store.checksums import checksum, read_block
from lumabri.store.folder import Folder
from lumabri.telemetry import no_progress
from lumabri.trust.manifest import BLOCK_BYTES, digest


def write_hollow_pack(plan, out):
    writer = PackWriter(plan, out, "hollow", no_progress)
    for file, dense in plan.dense_files.items():
        writer.add(file, [dense.header])
    for file, layer in plan.expert_files.items():
        writer.add(file, [plan.experts.header(layer)])
    writer.finish()
    for file, size_bytes in plan.sizes.items():
        os.truncate(out / file, size_bytes)
    paths = (path for path in out.iterdir() if path.name != LIST_FILE)
    listed = {p.name: FileChecksums(p.stat().st_size, of_each_block(checksum, p)) for p in paths}
    write_list(out / LIST_FILE, listed)
    return out


def of_each_block(function, path):
    """The results back to back, without reading terabytes of zeros."""
    count = -(-path.stat().st_size // BLOCK_BYTES)
    results = [function(bytes(BLOCK_BYTES))] * count
    with path.open("rb") as file:
        for end in (0, count - 1):
            results[end] = function(read_block(file.fileno(), end))
    return b"".join(results)


class HollowFolder(Folder):
    def remember_hashes(self):
        """Leave in its home what hashing would."""
        for file, path in self._real.items():
            self._memos.keep(path, self._stamps[file], of_each_block(digest, path))
