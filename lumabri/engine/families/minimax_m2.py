"""MiniMax-M2: OLMoE's attention with a partial rope, and a bias on the router's choice."""

from collections.abc import Container
from dataclasses import dataclass
from typing import ClassVar, Literal

from lumabri.engine.blocks.attention import Attention, AttentionConfig, projection_norms
from lumabri.engine.blocks.decoder import DecoderLayer, layer_norms, usual_ends
from lumabri.engine.blocks.mlp import W_NAMES
from lumabri.engine.blocks.moe import MoE, separate_expert
from lumabri.engine.config import HeadSize, inconsistent
from lumabri.engine.family import Ends, Expert, Layer, Mixture
from lumabri.engine.weights import Weights
from lumabri.kernels import ExpertShape, Routing, Scoring


@dataclass(frozen=True, kw_only=True)
class Model(AttentionConfig):
    HARMLESS: ClassVar = {"mtp_transformer_layers", "use_mtp"}
    ALIASES: ClassVar = {"num_mtp_modules": "num_nextn_predict_layers"}

    intermediate_size: int
    num_local_experts: int
    num_experts_per_tok: int
    head_dim: HeadSize | None = 128
    rotary_dim: HeadSize | None = None
    attn_type_list: tuple[Literal[1], ...] = ()  # 0 would be the lightning attention of M1
    use_qk_norm: Literal[True] = True
    qk_norm_type: Literal["per_layer"] = "per_layer"
    use_routing_bias: Literal[True] = True
    scoring_func: Literal["sigmoid"] = "sigmoid"
    shared_intermediate_size: Literal[0] = 0
    hidden_act: Literal["silu"] = "silu"
    attention_bias: Literal[False] = False

    @property
    def turning_size(self) -> int:
        if self.rotary_dim and self.rotary_dim > self.head_size:
            raise inconsistent("rotary_dim must be at most head_dim")
        return self.rotary_dim or super().turning_size

    def mixture(self) -> Mixture:
        shape = ExpertShape(self.hidden_size, self.intermediate_size)
        layers = range(self.num_hidden_layers)
        return Mixture(layers, self.num_local_experts, self.num_experts_per_tok, shape)

    def expert(self, layer: int, number: int, names: Container[str]) -> Expert:
        prefix = f"model.layers.{layer}.block_sparse_moe.experts.{number}"
        return separate_expert(prefix, self.mixture().shape, W_NAMES)

    def ends(self, w: Weights) -> Ends:
        return usual_ends(w, self)

    def layer(self, w: Weights, index: int) -> Layer:
        w, count = w / "model.layers" / index, self.num_local_experts
        attention = Attention(w / "self_attn", self, adjust=projection_norms(w / "self_attn", self))
        bias = w.array("block_sparse_moe.e_score_correction_bias", count)
        routing = Routing(count, self.num_experts_per_tok, Scoring.SIGMOID, choice_bias=bias)
        moe = MoE(w / "block_sparse_moe.gate", self, index, routing)
        return DecoderLayer(layer_norms(w, self), attention, moe)
