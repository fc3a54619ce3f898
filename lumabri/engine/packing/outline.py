"""The shape and file sizes of a model's pack, told before any weights are downloaded or read."""

from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace
from typing import cast

from lumabri.engine import families
from lumabri.engine.fixture import real
from lumabri.engine.pack import Pack
from lumabri.engine.pack.layout import DESCRIPTION_FILE
from lumabri.engine.packing import check_quant, open_shards
from lumabri.engine.packing.packer import open_source, plan_for
from lumabri.engine.packing.plan import Plan
from lumabri.engine.packing.quantization import declared_expert_format, fp8_block
from lumabri.engine.packing.shards import Shards, is_weights, read_json
from lumabri.settings import typed_path
from lumabri.store.folder import Folder
from lumabri.store.source import Store


class Outline(Pack):
    """A pack whose files have sizes, and cannot be read."""

    def __init__(
        self, of: Pack | Plan, sizes: Mapping[str, int], download_bytes: int | None = None
    ) -> None:
        self.store = cast(Store, SimpleNamespace(sizes=sizes))
        self.family, self.quant, self.experts = of.family, of.quant, of.experts
        self._quant_name, self.layer_count = of.quant_name, of.family.num_hidden_layers
        self.download_bytes = download_bytes  # It is None where there is only a config.

    @property
    def quant_name(self) -> str:
        return self._quant_name


def outline_of(model: str, quant: str | None, home: Path) -> Outline:
    """`model` is anything that can be packed, a pack, a folder with a config.json, or a shape."""
    if ((folder := typed_path(model)) / DESCRIPTION_FILE).is_file():
        check_quant(folder, quant)
        with closing(Folder(folder, home)) as files:
            return Outline(Pack(files), files.sizes, 0)
    if model in real.CONFIGS and not folder.exists():
        plan = Plan(real.CONFIGS[model], quant or "q8", mxfp4=model in real.MXFP4_EXPERTS)
        return Outline(plan, plan.sizes)
    plan, download_bytes = _plan(open_shards(model), quant or "q8")
    return Outline(plan, plan.sizes, download_bytes)


def _plan(shards: Shards, quant: str) -> tuple[Plan, int | None]:
    if not any(map(is_weights, shards.sizes)):
        config = read_json(shards, "config.json")
        families.from_config(config)
        fp8_block(config)  # These two refuse what could not be packed.
        declared = declared_expert_format(config)
        return Plan(config, quant, kept=lambda t: declared if ".experts." in t.name else None), None
    source = open_source(shards, hurry=True)
    plan = plan_for(source, quant)
    files = {file for own in plan.sizes for file in source.values_by_shard(plan.tensors_of(own))}
    return plan, sum(shards.sizes.get(file, 0) for file in files if not shards.is_here(file))
