"""Qwen3-MoE: each head's queries and keys are normalised, and some layers may be dense."""

from collections.abc import Container
from dataclasses import dataclass
from typing import ClassVar, Literal

from lumabri.engine.blocks.attention import Attention, AttentionConfig, head_norms
from lumabri.engine.blocks.decoder import Branch, DecoderLayer, layer_norms, usual_ends
from lumabri.engine.blocks.mlp import usual_mlp
from lumabri.engine.blocks.moe import MoE, separate_expert
from lumabri.engine.config import Count
from lumabri.engine.family import Ends, Expert, Layer, Mixture
from lumabri.engine.weights import Weights
from lumabri.kernels import Activation, ExpertShape, Routing


@dataclass(frozen=True, kw_only=True)
class Model(AttentionConfig):
    HARMLESS: ClassVar = {"sliding_window", "max_window_layers"}  # without use_sliding_window
    ALIASES: ClassVar = {"num_local_experts": "num_experts"}

    intermediate_size: int
    moe_intermediate_size: int
    num_experts: int
    num_experts_per_tok: int
    norm_topk_prob: bool = False
    decoder_sparse_step: int = 1
    mlp_only_layers: tuple[Count, ...] = ()
    hidden_act: Literal["silu"] = "silu"
    use_sliding_window: Literal[False] = False
    use_qk_norm: Literal[True] = True
    qkv_bias: Literal[False] = False
    shared_expert_intermediate_size: Literal[0] = 0

    def mixture(self) -> Mixture:
        step, dense = self.decoder_sparse_step, set(self.mlp_only_layers)
        layers = [i for i in range(step - 1, self.num_hidden_layers, step) if i not in dense]
        shape = ExpertShape(self.hidden_size, self.moe_intermediate_size)
        return Mixture(layers, self.num_experts, self.num_experts_per_tok, shape)

    def expert(self, layer: int, number: int, names: Container[str]) -> Expert:
        prefix = f"{self.ROOT}.layers.{layer}.mlp.experts.{number}"
        return separate_expert(prefix, self.mixture().shape)

    def ends(self, w: Weights) -> Ends:
        return usual_ends(w, self)

    def layer(self, w: Weights, index: int) -> Layer:
        w = w / self.ROOT / "layers" / index
        attention = Attention(w / "self_attn", self, adjust=head_norms(w / "self_attn", self))
        return DecoderLayer(layer_norms(w, self), attention, self._feed_forward(w / "mlp", index))

    def _feed_forward(self, w: Weights, index: int) -> Branch:
        if index not in self.mixture().layers:
            return usual_mlp(w, self.hidden_size, self.intermediate_size, Activation())
        count, top_k = self.num_experts, self.num_experts_per_tok
        return MoE(w / "gate", self, index, Routing(count, top_k, renormalize=self.norm_topk_prob))
