"""Running the plainest layers in fewer calls. The bits stay the same."""

from collections.abc import Sized

from lumabri.engine.blocks.attention import Attention, QueryKeyNorms
from lumabri.engine.blocks.decoder import DecoderLayer
from lumabri.engine.blocks.moe import MoE
from lumabri.engine.blocks.norm import RMSNorm
from lumabri.engine.dense import Dense, current_products
from lumabri.engine.family import Layer
from lumabri.engine.run.batch import Batch
from lumabri.engine.run.experts import LocalExperts
from lumabri.engine.seams import Carry, ExpertCall, Experts
from lumabri.kernels import Format, Matrix
from lumabri.kernels.fused import PlainLayer, Workspace


def fuse(layer: Layer, experts: Experts | None) -> Layer:
    """A quicker equal of a layer whose blocks use few of their options. Any other is returned.

    If a batch has these `experts`, and they are on this processor, the kernel runs them itself.
    """
    if type(layer) is not DecoderLayer:
        return layer
    attention, moe, first, second = layer.mixer, layer.mlp, layer.mixer_norm, layer.mlp_norm
    adjust = attention.adjust if type(attention) is Attention else None
    norms = [adjust.of_queries, adjust.of_keys] if isinstance(adjust, QueryKeyNorms) else []
    if not (
        type(attention) is Attention
        and type(moe) is MoE
        and all(type(norm) is RMSNorm for norm in (first, second, *norms))
        and isinstance(attention.qkv, Dense)
        and isinstance(attention.output, Dense)
        and isinstance(moe.router, Dense | Matrix)
        and (norms or not adjust)
        and not (attention.gate or attention.window or moe.shared)
        and attention.sinks is None
        and moe.shape.format != Format.F32
    ):
        return layer
    rope, router = (
        attention.rope,
        moe.router.kernel if isinstance(moe.router, Dense) else moe.router,
    )
    kernel = PlainLayer(
        (first.weight, second.weight),
        (attention.qkv.kernel, attention.output.kernel, router),
        moe.routing,
        moe.shape,
        experts.table(moe.layer) if type(experts) is LocalExperts else None,
        heads=attention.heads,
        head_dim=attention.head_dim,
        scale=attention.scale,
        pairs=rope.dim // 2,
        adjacent=rope.adjacent,
        eps=first.eps,
        gain=layer.gain,
        query_key_norms=[(norm.weight, norm.eps) for norm in norms],
    )

    def new_workspace(positions: Sized) -> Workspace:
        return Workspace(len(positions), moe.shape, moe.routing.top_k)

    def fused(carry: Carry, batch: Batch) -> Carry:
        if current_products.get():
            return layer(carry, batch)
        work = batch.shared(kernel.form, new_workspace)
        work.take(carry["hidden"])
        caches = batch.conversations(attention.new_cache)
        if not kernel.run(work, rope.at(batch), caches, may_run_experts=batch.experts is experts):
            call = ExpertCall(moe.layer, *work.call())
            kernel.after_experts(work, batch.experts.start(call)())
        return {"hidden": work.hidden}

    return fused
