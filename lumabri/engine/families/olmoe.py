"""OLMoE: queries and keys are normalised across all their heads at once."""

from collections.abc import Container
from dataclasses import dataclass
from typing import Literal

import numpy as np

from lumabri.engine.blocks.attention import Attention, AttentionConfig, projection_norms
from lumabri.engine.blocks.decoder import DecoderLayer, layer_norms, usual_ends
from lumabri.engine.blocks.moe import MoE, separate_expert
from lumabri.engine.family import Ends, Expert, Layer, Mixture
from lumabri.engine.weights import Weights
from lumabri.kernels import ExpertShape, Floats, Routing


@dataclass(frozen=True, kw_only=True)
class Model(AttentionConfig):
    intermediate_size: int
    num_experts: int
    num_experts_per_tok: int
    norm_topk_prob: bool = False
    clip_qkv: float | None = None
    rms_norm_eps: float = 1e-5
    hidden_act: Literal["silu"] = "silu"

    def mixture(self) -> Mixture:
        shape = ExpertShape(self.hidden_size, self.intermediate_size)
        layers = range(self.num_hidden_layers)
        return Mixture(layers, self.num_experts, self.num_experts_per_tok, shape)

    def expert(self, layer: int, number: int, names: Container[str]) -> Expert:
        return separate_expert(f"model.layers.{layer}.mlp.experts.{number}", self.mixture().shape)

    def ends(self, w: Weights) -> Ends:
        return usual_ends(w, self)

    def layer(self, w: Weights, index: int) -> Layer:
        w, top_k = w / "model.layers" / index, self.num_experts_per_tok
        routing = Routing(self.num_experts, top_k, renormalize=self.norm_topk_prob)
        moe = MoE(w / "mlp.gate", self, index, routing)
        return DecoderLayer(layer_norms(w, self), self._attention(w / "self_attn"), moe)

    def _attention(self, w: Weights) -> Attention:
        normalise, limit = projection_norms(w, self), self.clip_qkv
        if limit is None:
            return Attention(w, self, adjust=normalise)

        def normalise_and_clip(qkv: Floats) -> None:
            normalise(qkv)
            np.clip(qkv, -limit, limit, out=qkv)

        return Attention(w, self, adjust=normalise_and_clip)
