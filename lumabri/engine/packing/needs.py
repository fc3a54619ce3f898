"""What a model takes to run, told before any of its weights are downloaded or read."""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from lumabri.engine import families
from lumabri.engine.pack import Pack
from lumabri.engine.pack.layout import (
    DESCRIPTION_FILE,
    ENDS_FILE,
    QUANTS,
    dense_file,
    expert_file,
)
from lumabri.engine.packing import check_quant, open_shards
from lumabri.engine.packing.packer import open_source, plan_for
from lumabri.engine.packing.plan import DenseFilePlan, Plan
from lumabri.engine.packing.quantization import declared_expert_format, fp8_block
from lumabri.engine.packing.shards import Shards, is_weights, read_json
from lumabri.engine.weights import Weights
from lumabri.errors import BadInput
from lumabri.settings import typed_path
from lumabri.store.folder import Folder

USUAL_CONTEXT = 8192


@dataclass(frozen=True)
class Needs:
    """The first three RAM figures are for weights. Each conversation's cache comes on top."""

    quant: str
    download_bytes: int | None  # None where there is only a config
    pack_bytes: int
    chatter_ram_bytes: int  # with its experts on peers
    span_chatter_ram_bytes: int  # with whole layers on peers
    swarm_ram_bytes: int  # to hold every expert once
    experts: int
    expert_bytes: int  # on average
    expert_bytes_per_token: int
    context: int
    context_bytes: int  # of one conversation of that many tokens, wherever the layers run


def needs_of(model: str, quant: str | None, home: Path, context: int | None = None) -> Needs:
    """`model` is anything that can be packed, a pack, or a folder that has only a config.json."""
    if ((folder := typed_path(model)) / DESCRIPTION_FILE).is_file():
        check_quant(folder, quant)
        with closing(Folder(folder, home)) as files:
            pack = Pack(files)
        return _needs(pack, files.sizes, 0, context)
    plan, download_bytes = _plan(open_shards(model), quant or "q8")
    return _needs(plan, plan.sizes, download_bytes, context)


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


def _needs(
    model: Pack | Plan,
    sizes: Mapping[str, int],
    download_bytes: int | None,
    context: int | None,
) -> Needs:
    family, layout = model.family, model.experts
    longest, layers = family.max_position_embeddings, range(family.num_hidden_layers)
    if (context := context or min(USUAL_CONTEXT, longest)) > longest:
        raise BadInput(f"this model holds at most {longest:,} tokens; lower --ctx")
    blanks = Weights(DenseFilePlan(), QUANTS[model.quant][0])
    for layer in layers:
        family.layer(blanks, layer)

    dense_bytes = sum(sizes[file] for file in (ENDS_FILE, *map(dense_file, layers)))
    expert_bytes = [layout.extent(layer, 0).size for layer in layout.layers]
    return Needs(
        quant=model.quant_name,
        download_bytes=download_bytes,
        pack_bytes=dense_bytes + sum(sizes[expert_file(layer)] for layer in layout.layers),
        chatter_ram_bytes=dense_bytes,
        span_chatter_ram_bytes=sizes[ENDS_FILE],
        swarm_ram_bytes=layout.count * sum(expert_bytes),
        experts=len(layout.layers) * layout.count,
        expert_bytes=sum(expert_bytes) // len(expert_bytes),
        expert_bytes_per_token=layout.top_k * sum(expert_bytes),
        context=context,
        context_bytes=sum(cache.most_bytes(context) for cache in blanks.caches),
    )
