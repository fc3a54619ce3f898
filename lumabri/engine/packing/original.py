"""The checkpoint that a stored pack was made from, where it is still on this disk."""

from collections.abc import Iterable
from pathlib import Path

from lumabri.engine.pack.layout import DESCRIPTION_FILE
from lumabri.engine.packing.checkpoint import Checkpoint
from lumabri.engine.packing.contents import Quantizer, contents
from lumabri.engine.packing.packer import open_source, plan_for
from lumabri.engine.packing.shards import FolderShards
from lumabri.errors import BadInput


class Original:
    """Makes any file of the pack again. Making one raises `BadInput` if a shard is missing."""

    def __init__(self, folder: Path, quant: str, with_head: bool) -> None:
        """An older pack lacks the draft head that its checkpoint has, and stays without it."""
        self._source = source = open_source(FolderShards(folder))
        self._plan = plan = plan_for(source, quant, with_head)
        if with_head and not plan.head:
            raise BadInput(f"{folder} no longer has its draft head")
        self.is_tied_by_mistake = isinstance(source, Checkpoint) and source.is_tied_by_mistake
        reads = (source.values_by_shard(plan.tensors_of(file)) for file in plan.sizes)
        for shard in set[str]().union(*reads):
            source.check_file(shard)
        self._small_files = source.companions() | {DESCRIPTION_FILE: plan.description.encode()}
        self.sizes = plan.sizes | {file: len(data) for file, data in self._small_files.items()}

    def contents(self, file: str) -> Iterable[bytes | memoryview]:
        if file in self._plan.sizes:
            return contents(self._plan, file, Quantizer(self._source))
        return [self._small_files[file]]
