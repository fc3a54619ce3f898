"""What a model takes to run, told before any of its weights are downloaded or read."""

from dataclasses import dataclass

from lumabri.engine.pack import is_head_file
from lumabri.engine.pack.layout import ENDS_FILE, QUANTS
from lumabri.engine.pack.matrices import Blanks
from lumabri.engine.packing.outline import Outline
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


def needs_of(outline: Outline, context: int | None = None) -> Needs:
    family, layout, sizes = outline.family, outline.experts, outline.store.sizes
    longest, layers = family.max_position_embeddings, range(outline.layer_count)
    if (context := context or min(USUAL_CONTEXT, longest)) > longest:
        raise BadInput(f"this model holds at most {longest:,} tokens; lower --ctx")
    blanks = Weights(Blanks(), QUANTS[outline.quant][0])
    for layer in layers:
        family.layer(blanks, layer)

    dense_bytes = sizes[ENDS_FILE] + outline.dense_bytes(layers)
    head_bytes = sum(size for file, size in sizes.items() if is_head_file(file))
    return Needs(
        quant=outline.quant_name,
        download_bytes=outline.download_bytes,
        pack_bytes=dense_bytes + sum(map(layout.file_bytes, layout.layers)) + head_bytes,
        chatter_ram_bytes=dense_bytes,
        span_chatter_ram_bytes=sizes[ENDS_FILE],
        swarm_ram_bytes=sum(layout.all_of(layer).size for layer in layout.layers),
        experts=len(layout.layers) * layout.count,
        expert_bytes=layout.mean_bytes,
        expert_bytes_per_token=outline.active_bytes(layers),
        context=context,
        context_bytes=sum(cache.most_bytes(context) for cache in blanks.caches),
    )
