"""MiniMax-M2: Mixtral with OLMoE's attention, a partial rope and a bias on the router's choice."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from lumabri.engine.blocks.attention import Attention, projection_norms
from lumabri.engine.blocks.decoder import DecoderLayer, layer_norms
from lumabri.engine.blocks.moe import MoE
from lumabri.engine.config import HeadSize, inconsistent
from lumabri.engine.families import mixtral
from lumabri.engine.family import Layer
from lumabri.engine.weights import Weights
from lumabri.kernels import Routing, Scoring


@dataclass(frozen=True, kw_only=True)
class Model(mixtral.Model):
    HARMLESS: ClassVar = {"mtp_transformer_layers", "use_mtp"}
    ALIASES: ClassVar = {"num_mtp_modules": "num_nextn_predict_layers"}

    head_dim: HeadSize | None = 128
    rotary_dim: HeadSize | None = None
    attn_type_list: tuple[Literal[1], ...] = ()  # 0 would be the lightning attention of M1
    use_qk_norm: Literal[True] = True
    qk_norm_type: Literal["per_layer"] = "per_layer"
    use_routing_bias: Literal[True] = True
    scoring_func: Literal["sigmoid"] = "sigmoid"
    shared_intermediate_size: Literal[0] = 0
    sliding_window: None = None

    @property
    def turning_size(self) -> int:
        if self.rotary_dim and self.rotary_dim > self.head_size:
            raise inconsistent("rotary_dim must be at most head_dim")
        return self.rotary_dim or super().turning_size

    def layer(self, w: Weights, index: int) -> Layer:
        w, count = w / "model.layers" / index, self.num_local_experts
        attention = Attention(w / "self_attn", self, adjust=projection_norms(w / "self_attn", self))
        bias = w.array("block_sparse_moe.e_score_correction_bias", count)
        routing = Routing(count, self.num_experts_per_tok, Scoring.SIGMOID, choice_bias=bias)
        moe = MoE(w / "block_sparse_moe.gate", self, index, routing)
        return DecoderLayer(layer_norms(w, self), attention, moe)
