"""What a model takes to run, told from its config before any weights are downloaded."""

from dataclasses import dataclass

from lumabri.engine.pack.layout import ENDS_FILE
from lumabri.engine.packing.packer import open_source, plan_for, unopened_shard
from lumabri.engine.packing.plan import Plan
from lumabri.engine.packing.shards import Shards, read_json


@dataclass(frozen=True)
class Needs:
    """The RAM figures are for weights. A conversation's cache comes on top, wherever layers run."""

    download_bytes: int
    pack_bytes: int
    chatter_ram_bytes: int  # with its experts on peers
    span_chatter_ram_bytes: int  # with whole layers on peers
    swarm_ram_bytes: int  # to hold every expert once
    experts: int
    expert_bytes: int
    expert_bytes_per_token: int


def needs_of(shards: Shards, quant: str) -> Needs:
    if only := unopened_shard(shards):
        plan, weights = Plan(read_json(shards, "config.json"), quant), {only}
    else:
        source = open_source(shards)
        plan = plan_for(source, quant)
        weights = {s for f in plan.sizes for s in source.values_by_shard(plan.tensors_of(f))}
    layout, size = plan.experts, plan.experts.mean_bytes
    experts = len(layout.layers) * layout.count
    return Needs(
        download_bytes=sum(shards.sizes.get(f, 0) for f in weights if not shards.is_here(f)),
        pack_bytes=sum(plan.sizes.values()),
        chatter_ram_bytes=sum(plan.sizes[file] for file in plan.dense_files),
        span_chatter_ram_bytes=plan.sizes[ENDS_FILE],
        swarm_ram_bytes=experts * size,
        experts=experts,
        expert_bytes=size,
        expert_bytes_per_token=len(layout.layers) * layout.top_k * size,
    )
