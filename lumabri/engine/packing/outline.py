"""The shape and file sizes of a model's pack, told before any weights are downloaded or read."""

from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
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
from lumabri.errors import BadInput
from lumabri.settings import typed_path
from lumabri.store.folder import Folder
from lumabri.store.source import Store

Planner = Callable[[str], Plan]
"""Plans one model in any `quant`."""


class Outline(Pack):
    """A pack whose files have sizes, and cannot be read."""

    def __init__(
        self,
        of: Pack | Plan,
        download_bytes: int | None = None,  # It is None where there is only a config.
        planner: Planner | None = None,
    ) -> None:
        sizes = of.store.sizes if isinstance(of, Pack) else of.sizes
        self.store = cast(Store, SimpleNamespace(sizes=sizes))
        self.family, self.quant, self.experts = of.family, of.quant, of.experts
        self._quant_name, self.layer_count = of.quant_name, of.family.num_hidden_layers
        self.download_bytes, self._planner = download_bytes, planner

    @property
    def quant_name(self) -> str:
        return self._quant_name

    def choices(self) -> list["Outline"]:
        """The different packs that rounding the model can give. A finished pack has none."""
        if not self._planner:
            return []
        plans: list[Plan] = []
        for quant in ("q8", "q4", "q4s"):
            with suppress(BadInput):  # It would round published codes again.
                plan = self._planner(quant)
                if all(plan.sizes != other.sizes for other in plans):
                    plans.append(plan)
        return [Outline(plan, self.download_bytes) for plan in plans]


def outline_of(model: str, quant: str | None, home: Path) -> Outline:
    """`model` is anything that can be packed, a pack, a folder with a config.json, or a shape."""
    if ((folder := typed_path(model)) / DESCRIPTION_FILE).is_file():
        check_quant(folder, quant)
        with closing(Folder(folder, home)) as files:
            return Outline(Pack(files), 0)
    quant = quant or "q8"
    if model in real.CONFIGS and not folder.exists():
        planner = partial(Plan, real.CONFIGS[model], mxfp4=model in real.MXFP4_EXPERTS)
        return Outline(planner(quant), None, planner)
    shards = open_shards(model)
    return (_of_weights if any(map(is_weights, shards.sizes)) else _of_config)(shards, quant)


def _of_config(shards: Shards, quant: str) -> Outline:
    config = read_json(shards, "config.json")
    families.from_config(config)
    fp8_block(config)  # These two refuse what could not be packed.
    declared = declared_expert_format(config)
    planner = partial(Plan, config, kept=lambda t: declared if ".experts." in t.name else None)
    return Outline(planner(quant), None, planner)


def _of_weights(shards: Shards, quant: str) -> Outline:
    source = open_source(shards, hurry=True)
    plan = plan_for(source, quant)
    files = {file for own in plan.sizes for file in source.values_by_shard(plan.tensors_of(own))}
    download_bytes = sum(shards.sizes.get(file, 0) for file in files if not shards.is_here(file))
    return Outline(plan, download_bytes, partial(plan_for, source, with_head=bool(plan.head)))
