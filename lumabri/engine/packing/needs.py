"""What a model takes to run, told before any of its weights are downloaded or read."""

from dataclasses import dataclass
from pathlib import Path

from lumabri.engine.pack import is_head_file
from lumabri.engine.pack.layout import ENDS_FILE, QUANTS, dense_file, expert_file
from lumabri.engine.packing.outline import Outline, outline_of
from lumabri.engine.packing.plan import DenseFilePlan
from lumabri.engine.weights import Weights
from lumabri.errors import BadInput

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
    return needs_in(outline_of(model, quant, home), context)


def needs_in(outline: Outline, context: int | None) -> Needs:
    family, quant, layout, sizes = (
        outline.family,
        outline.quant,
        outline.experts,
        outline.store.sizes,
    )
    longest, layers = family.max_position_embeddings, range(family.num_hidden_layers)
    if (context := context or min(USUAL_CONTEXT, longest)) > longest:
        raise BadInput(f"this model holds at most {longest:,} tokens; lower --ctx")
    blanks = Weights(DenseFilePlan(), QUANTS[quant][0])
    for layer in layers:
        family.layer(blanks, layer)

    dense_bytes = sum(sizes[file] for file in (ENDS_FILE, *map(dense_file, layers)))
    expert_bytes = [layout.extent(layer, 0).size for layer in layout.layers]
    routed_bytes = sum(sizes[expert_file(layer)] for layer in layout.layers)
    head_bytes = sum(size for file, size in sizes.items() if is_head_file(file))
    return Needs(
        quant=outline.quant_name,
        download_bytes=outline.download_bytes,
        pack_bytes=dense_bytes + routed_bytes + head_bytes,
        chatter_ram_bytes=dense_bytes,
        span_chatter_ram_bytes=sizes[ENDS_FILE],
        swarm_ram_bytes=layout.count * sum(expert_bytes),
        experts=len(layout.layers) * layout.count,
        expert_bytes=sum(expert_bytes) // len(expert_bytes),
        expert_bytes_per_token=layout.top_k * sum(expert_bytes),
        context=context,
        context_bytes=sum(cache.most_bytes(context) for cache in blanks.caches),
    )
