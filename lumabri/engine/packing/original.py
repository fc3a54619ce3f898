"""The checkpoint that a stored pack was made from, where it is still on this disk."""

from collections.abc import Iterable
from pathlib import Path

from lumabri.disk import disk_errors
from lumabri.engine.pack.layout import DESCRIPTION_FILE
from lumabri.engine.packing.checkpoint import Checkpoint
from lumabri.engine.packing.contents import Quantizer, contents, description
from lumabri.engine.packing.packer import plan_for
from lumabri.engine.packing.shards import COMPANIONS, FolderShards, matches


class Original:
    """Makes any file of the pack again. Making one raises `BadInput` if a shard is missing."""

    def __init__(self, folder: Path, quant: str) -> None:
        self._shards = shards = FolderShards(folder)
        self._checkpoint = checkpoint = Checkpoint(shards)
        self._plan = plan = plan_for(checkpoint, quant)
        reads = (checkpoint.values_by_shard(plan.tensors_of(file)) for file in plan.sizes)
        for shard in set[str]().union(*reads):
            checkpoint.check_file(shard)
        companions = {f: size for f, size in shards.sizes.items() if matches(f, COMPANIONS)}
        self.sizes = plan.sizes | companions | {DESCRIPTION_FILE: len(description(plan))}

    def contents(self, file: str) -> Iterable[bytes | memoryview]:
        if file in self._plan.sizes:
            return contents(self._plan, file, Quantizer(self._checkpoint))
        if file == DESCRIPTION_FILE:
            return [description(self._plan)]
        with disk_errors(path := self._shards.get(file)):
            return [path.read_bytes()]
