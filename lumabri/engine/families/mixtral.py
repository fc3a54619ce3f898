"""Mixtral: the plain decoder, with a window if its config sets one."""

from collections.abc import Container
from dataclasses import dataclass
from typing import ClassVar, Literal

from lumabri.engine.blocks.attention import Attention, AttentionConfig
from lumabri.engine.blocks.decoder import DecoderLayer, layer_norms, usual_ends
from lumabri.engine.blocks.mlp import W_NAMES
from lumabri.engine.blocks.moe import MoE, separate_expert
from lumabri.engine.family import Ends, Expert, Layer, Mixture
from lumabri.engine.weights import Weights
from lumabri.kernels import ExpertShape, Routing


@dataclass(frozen=True, kw_only=True)
class Model(AttentionConfig):
    RESPELLINGS: ClassVar = {r"\.mlp\.": ".block_sparse_moe."}

    intermediate_size: int
    num_local_experts: int
    num_experts_per_tok: int
    sliding_window: int | None = None
    hidden_act: Literal["silu"] = "silu"
    attention_bias: Literal[False] = False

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
        w = w / "model.layers" / index
        attention = Attention(w / "self_attn", self, window=self.sliding_window)
        routing = Routing(self.num_local_experts, self.num_experts_per_tok)
        moe = MoE(w / "block_sparse_moe.gate", self, index, routing)
        return DecoderLayer(layer_norms(w, self), attention, moe)
