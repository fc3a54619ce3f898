"""DeepSeek V4: compressed attention inside hyper-connections.

The first layers take each token's experts from a table, so the carry brings them the token ids.
"""

from collections.abc import Container
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray

from lumabri import kernels
from lumabri.engine import config
from lumabri.engine.blocks.compressed import CompressedAttention, CompressedConfig
from lumabri.engine.blocks.decoder import Branch, DecoderEnds, layer_norms
from lumabri.engine.blocks.hyper import (
    HyperConfig,
    HyperConnection,
    HyperEnds,
    StreamReader,
    mean_of_streams,
)
from lumabri.engine.blocks.mlp import W_NAMES, usual_mlp
from lumabri.engine.blocks.moe import MoE, separate_expert
from lumabri.engine.blocks.norm import RMSNorm
from lumabri.engine.blocks.rope import RopeConfig, RopeParameters
from lumabri.engine.config import Count, Few
from lumabri.engine.family import CarryShapes, Ends, Expert, Layer, Mixture
from lumabri.engine.run.batch import Batch
from lumabri.engine.seams import Carry
from lumabri.engine.weights import Weights
from lumabri.errors import BadInput
from lumabri.kernels import Activation, ExpertShape, Floats, Routing, Scoring

_Kind = Literal["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"]
_KIND_OF_RATIO = {
    0: "sliding_attention",
    4: "compressed_sparse_attention",
    128: "heavily_compressed_attention",
}


@dataclass(frozen=True)
class _Pools:
    compressed_sparse_attention: Few = 4
    heavily_compressed_attention: Few = 128


@dataclass(frozen=True, kw_only=True)
class Model(CompressedConfig, HyperConfig, RopeConfig):
    SKIPPED = r"mtp\..*"
    RESPELLINGS: ClassVar = {
        r"^model\.": "",
        r"^embed_tokens\.": "embed.",
        r"^hc_head\.hc_": "hc_head_",
        r"\.attn\.norm\.": ".attn.kv_norm.",
    }

    layer_types: tuple[_Kind, ...]
    compress_rates: _Pools
    compress_rope: RopeParameters  # of the layers that pool
    num_hash_layers: Count = 0
    mlp_layer_types: tuple[Literal["hash_moe", "moe"], ...] | None = None
    moe_intermediate_size: int
    n_routed_experts: int
    num_experts_per_tok: int
    routed_scaling_factor: float
    swiglu_limit: float
    expert_dtype: Literal["fp4", "fp8"] | None = None
    n_shared_experts: Literal[1] = 1
    norm_topk_prob: Literal[True] = True
    scoring_func: Literal["sqrtsoftplus"] = "sqrtsoftplus"
    topk_method: Literal["noaux_tc"] = "noaux_tc"
    hidden_act: Literal["silu"] = "silu"
    mlp_bias: Literal[False] = False
    tie_word_embeddings: Literal[False] = False
    dspark_target_layer_ids: tuple[Count, ...] | None = None
    dspark_block_size: Count = 0
    dspark_noise_token_id: Count = 0
    dspark_markov_rank: Count = 0
    # Our own key, set by a draft head. The carry takes the mean of each one's streams to the end.
    averaged_layers: tuple[Count, ...] = ()

    @classmethod
    def respell_config(cls, keys: dict[str, Any]) -> None:
        """The publisher's keys, as transformers rewrites them."""
        if (ratios := keys.pop("compress_ratios", None)) is not None:
            try:
                keys["layer_types"] = [_KIND_OF_RATIO[ratio] for ratio in ratios]
            except (KeyError, TypeError):
                raise config.unsupported("compress_ratios", ratios) from None
        keys["compress_rates"] = config.section(keys, "compress_rates")
        if "compress_rate_hca" in keys:
            keys["compress_rates"]["heavily_compressed_attention"] = keys.pop("compress_rate_hca")

        ropes = config.section(keys, "rope_parameters")
        main, far = config.section(ropes, "main"), config.section(ropes, "compress")
        far = ropes | config.section(keys, "rope_scaling") | far
        config.rename(far, "type", "rope_type")
        theta = keys.pop("compress_rope_theta", None) or far.get("rope_theta")
        keys["compress_rope"] = {"attention_factor": 1} | far | {"rope_theta": theta}
        keys["rope_parameters"] = main
        super().respell_config(keys)

    def __post_init__(self) -> None:
        super().__post_init__()
        for rope in (self.rope_parameters, self.compress_rope):
            if rope.partial_rotary_factor not in (1, self.qk_rope_head_dim / self.head_dim):
                raise config.inconsistent("partial_rotary_factor and qk_rope_head_dim must agree")

    def is_hashed(self, layer: int) -> bool:
        kinds = self.mlp_layer_types
        return kinds[layer] == "hash_moe" if kinds else layer < self.num_hash_layers

    def carry(self, layer: int) -> CarryShapes:
        needed = any(map(self.is_hashed, range(layer, self.num_hidden_layers)))
        shapes = super().carry(layer) | ({"ids": (np.int32, (1,))} if needed else {})
        means = sum(n < layer for n in set(self.averaged_layers))
        return shapes | ({"means": (np.float32, (means, self.hidden_size))} if means else {})

    def mixture(self) -> Mixture:
        clamped = Activation(gate_limit=self.swiglu_limit, up_limit=self.swiglu_limit)
        shape = ExpertShape(self.hidden_size, self.moe_intermediate_size, clamped)
        layers = range(self.num_hidden_layers)
        return Mixture(layers, self.n_routed_experts, self.num_experts_per_tok, shape)

    def expert(self, layer: int, number: int, names: Container[str]) -> Expert:
        prefix = f"layers.{layer}.ffn.experts.{number}"
        return separate_expert(prefix, self.mixture().shape, W_NAMES)

    def ends(self, w: Weights) -> Ends:
        shape, eps = (self.vocab_size, self.hidden_size), self.rms_norm_eps
        norm = RMSNorm(w / "norm", self.hidden_size, eps)
        plain = DecoderEnds(w.embedding("embed", *shape), norm, w.linear("head", *shape))
        read = StreamReader(w, "hc_head", self, [self.hc_mult])
        kind = _EndsWithIds if "ids" in self.carry(0) else HyperEnds
        return kind(plain, self.hc_mult, lambda streams: read(streams)[0])

    def layer(self, w: Weights, index: int) -> Layer:
        w, kind = w / "layers" / index, self.layer_types[index]
        pool, indexed = getattr(self.compress_rates, kind, 0), kind == "compressed_sparse_attention"
        rope = self.compress_rope if pool else self.rope_parameters
        return self.around(CompressedAttention(w / "attn", self, rope, pool, indexed), w, index)

    def around(self, attention: Branch, w: Weights, index: int) -> Layer:
        """The rest of a layer. `w` is the layer's."""
        moe, passed_on = _MoE(w / "ffn", self, index), self.carry(index + 1)
        attention_norm, moe_norm = layer_norms(w, self, ("attn_norm", "ffn_norm"))
        around_attention = HyperConnection(w, "hc_attn", self, attention_norm)
        around_moe = HyperConnection(w, "hc_ffn", self, moe_norm)

        def run(carry: Carry, batch: Batch) -> Carry:
            x = around_attention(carry["hidden"], attention, batch)
            out = carry | {"hidden": around_moe(x, moe, batch, carry.get("ids"))}
            if index in self.averaged_layers:
                earlier = [carry["means"]] if "means" in carry else []
                out["means"] = np.hstack([*earlier, mean_of_streams(out["hidden"])[:, None]])
            return {name: out[name] for name in passed_on}

        return run


class _EndsWithIds(HyperEnds):
    def embed(self, ids: NDArray[np.int32]) -> Carry:
        return super().embed(ids) | {"ids": ids.astype(np.int32)[:, None]}


class _MoE(MoE):
    def __init__(self, w: Weights, c: Model, layer: int) -> None:
        _, count, top_k, shape = c.mixture()
        hashed, self.scale = c.is_hashed(layer), c.routed_scaling_factor
        self.table = w.integers("gate.tid2eid", c.vocab_size, top_k) if hashed else None
        bias = None if hashed else w.array("gate.bias", count)
        routing = Routing(count, top_k, Scoring.SQRT_SOFTPLUS, scale=self.scale, choice_bias=bias)
        self.mlp = usual_mlp(
            w / "shared_experts", shape.width, shape.inner, shape.activation, W_NAMES
        )
        super().__init__(w / "gate", c, layer, routing, self.mlp)

    def __call__(self, x: Floats, batch: Batch, ids: NDArray[np.int32] | None = None) -> Floats:
        if self.table is None or ids is None:
            return super().__call__(x, batch)
        logits = self.router(x)
        experts = self.table[_below(len(self.table), ids[:, 0], "a token id")]
        chosen = np.take_along_axis(logits, _below(logits.shape[1], experts, "tid2eid"), axis=1)
        scores = np.sqrt(kernels.softplus(chosen))
        gates = scores / (kernels.row_sum(scores)[:, None] + 1e-20) * np.float32(self.scale)
        finish = self.start(x, experts, gates, batch)
        return self.mlp(x, batch) + kernels.from_fixed(finish())


def _below(limit: int, numbers: NDArray[np.int32], what: str) -> NDArray[np.int32]:
    if not 0 <= numbers.min() <= numbers.max() < limit:
        raise BadInput(f"{what} is out of range; use numbers from 0 to {limit - 1}")
    return numbers
