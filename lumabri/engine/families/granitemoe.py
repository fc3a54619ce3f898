"""Granite MoE: a plain decoder, with constants on the embedding, branches, scores and logits."""

from collections.abc import Container
from dataclasses import dataclass, replace
from typing import ClassVar, Literal

from lumabri.engine.blocks.attention import Attention, AttentionConfig
from lumabri.engine.blocks.decoder import DecoderLayer, layer_norms, usual_ends
from lumabri.engine.blocks.moe import MoE, fused_expert
from lumabri.engine.family import Ends, Expert, Layer, Mixture
from lumabri.engine.weights import Weights
from lumabri.kernels import ExpertShape, Routing


@dataclass(frozen=True, kw_only=True)
class Model(AttentionConfig):
    RESPELLINGS: ClassVar = {
        r"\.experts\.gate_up_proj$": ".input_linear.weight",
        r"\.experts\.down_proj$": ".output_linear.weight",
        r"\.router\.weight$": ".router.layer.weight",
    }

    intermediate_size: int
    num_local_experts: int
    num_experts_per_tok: int
    embedding_multiplier: float = 1
    attention_multiplier: float = 1
    residual_multiplier: float = 1
    logits_scaling: float = 1
    hidden_act: Literal["silu"] = "silu"

    def mixture(self) -> Mixture:
        shape = ExpertShape(self.hidden_size, self.intermediate_size)
        layers = range(self.num_hidden_layers)
        return Mixture(layers, self.num_local_experts, self.num_experts_per_tok, shape)

    def expert(self, layer: int, number: int, names: Container[str]) -> Expert:
        moe = f"model.layers.{layer}.block_sparse_moe"
        gate_up, down = f"{moe}.input_linear.weight", f"{moe}.output_linear.weight"
        return fused_expert(gate_up, down, self.num_local_experts, self.mixture().shape, number)

    def ends(self, w: Weights) -> Ends:
        gain, divisor = self.embedding_multiplier, self.logits_scaling
        return replace(usual_ends(w, self), embedding_gain=gain, logit_divisor=divisor)

    def layer(self, w: Weights, index: int) -> Layer:
        w = w / "model.layers" / index
        attention = Attention(w / "self_attn", self, scale=self.attention_multiplier)
        routing = Routing(self.num_local_experts, self.num_experts_per_tok)
        moe = MoE(w / "block_sparse_moe.router.layer", self, index, routing)
        return DecoderLayer(layer_norms(w, self), attention, moe, self.residual_multiplier)
