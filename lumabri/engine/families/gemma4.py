"""Gemma 4's mixture: a norm after each branch too, and a dense MLP beside the experts."""

import math
from collections.abc import Container
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal

import numpy as np

from lumabri.engine import config
from lumabri.engine.blocks.alternating import AlternatingConfig
from lumabri.engine.blocks.attention import Attention, head_norms
from lumabri.engine.blocks.decoder import NORM_NAMES, usual_ends
from lumabri.engine.blocks.mlp import usual_mlp
from lumabri.engine.blocks.moe import MoE, fused_expert
from lumabri.engine.blocks.norm import PlainRMSNorm, RMSNorm
from lumabri.engine.config import Few, HeadSize
from lumabri.engine.family import Ends, Expert, Layer, Mixture
from lumabri.engine.run.batch import Batch
from lumabri.engine.seams import Carry
from lumabri.engine.weights import Weights
from lumabri.kernels import Activation, ActivationKind, ExpertShape, Floats, Routing, from_fixed

_GELU = Activation(ActivationKind.GELU)
_PRE, _POST = "pre_feedforward_layernorm", "post_feedforward_layernorm"


@dataclass(frozen=True, kw_only=True)
class Model(AlternatingConfig):
    KERNELS: ClassVar = {"gelu"}
    ROOT = "model.language_model"
    SKIPPED = r"model\.(vision_tower|embed_vision|audio_tower|embed_audio)\..*"
    HARMLESS: ClassVar = {
        "eoa_token_index", "vision_soft_tokens_per_image", "vocab_size_per_layer_input",
    }  # fmt: skip

    enable_moe_block: Literal[True]
    hidden_size_per_layer_input: Literal[0]
    intermediate_size: int
    moe_intermediate_size: int
    num_experts: int
    top_k_experts: int
    head_dim: HeadSize | None = 256
    global_head_dim: HeadSize = 512
    num_global_key_value_heads: Few | None = None
    attention_k_eq_v: bool = False
    final_logit_softcapping: float | None = None
    tie_word_embeddings: bool = True
    num_kv_shared_layers: Literal[0] = 0
    use_double_wide_mlp: Literal[False] = False
    use_bidirectional_attention: Literal["vision"] | None = None
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    attention_bias: Literal[False] = False

    @classmethod
    def respell_config(cls, keys: dict[str, Any]) -> None:
        """transformers saves the heads of the full layers once for each of them."""
        by_layer = config.section(keys, "per_layer_config")
        for layer in list(by_layer):
            own = config.section(by_layer, layer)
            config.rename(own, "head_dim", "global_head_dim")
            config.rename(own, "num_key_value_heads", "num_global_key_value_heads")
            for key, value in own.items():
                if "global" not in key or keys.setdefault(key, value) != value:
                    raise config.unsupported(f"per_layer_config.{layer}.{key}", value)
        super().respell_config(keys)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.slides(self.num_hidden_layers - 1):
            raise config.inconsistent("the last of layer_types must be full_attention")

    def mixture(self) -> Mixture:
        shape = ExpertShape(self.hidden_size, self.moe_intermediate_size, _GELU)
        return Mixture(range(self.num_hidden_layers), self.num_experts, self.top_k_experts, shape)

    def expert(self, layer: int, number: int, names: Container[str]) -> Expert:
        moe, shape = f"{self.ROOT}.layers.{layer}.experts", self.mixture().shape
        gate_up, down = f"{moe}.gate_up_proj", f"{moe}.down_proj"
        return fused_expert(gate_up, down, self.num_experts, shape, number)

    def ends(self, w: Weights) -> Ends:
        gain, cap = math.sqrt(self.hidden_size), self.final_logit_softcapping
        return replace(usual_ends(w, self), embedding_gain=gain, logit_cap=cap)

    def layer(self, w: Weights, index: int) -> Layer:
        return _Layer(w / self.ROOT / "layers" / index, self, index)

    def attention(self, w: Weights, index: int) -> Attention:
        """Full layers have larger heads, and may take their values from the keys' matrix."""
        c, window, tied = self.sliding(), self.sliding_window, False
        if not self.slides(index):
            window, tied = 0, self.attention_k_eq_v
            key_heads = (tied and self.num_global_key_value_heads) or self.num_key_value_heads
            c = replace(self, head_dim=self.global_head_dim, num_key_value_heads=key_heads)
        norms, value_norm = head_norms(w, c), PlainRMSNorm(w, c.head_size, c.rms_norm_eps)

        def normalise(qkv: Floats) -> None:
            norms(qkv)
            value_norm.in_place(qkv[:, c.query_width + c.key_width :])

        values = "k_proj" if tied else "v_proj"
        return Attention(w, c, scale=1, window=window, adjust=normalise, values=values)


class _Layer:
    def __init__(self, w: Weights, c: Model, index: int) -> None:
        width, eps = c.hidden_size, c.rms_norm_eps

        def norms(*names: str) -> list[RMSNorm]:
            return [RMSNorm(w / name, width, eps) for name in names]

        self.before_attention, self.after_attention = norms(*NORM_NAMES)
        self.before_mlp, self.before_experts = norms(_PRE, f"{_PRE}_2")
        self.after_mlp, self.after_experts, self.after_both = norms(
            f"{_POST}_1", f"{_POST}_2", _POST
        )
        self.attention = c.attention(w / "self_attn", index)
        self.mlp = usual_mlp(w / "mlp", width, c.intermediate_size, _GELU)
        self.moe = MoE(w / "router.proj", c, index, Routing(c.num_experts, c.top_k_experts))
        self.router_norm = PlainRMSNorm(w, width, eps)
        self.router_gains = w.array("router.scale", width) / np.float32(math.sqrt(width))
        self.expert_gains = w.array("router.per_expert_scale", c.num_experts)
        self.gain = w.array("layer_scalar", 1)

    def __call__(self, carry: Carry, batch: Batch) -> Carry:
        x, moe = carry["hidden"], self.moe
        x = x + self.after_attention(self.attention(self.before_attention(x), batch))
        experts, gates = moe.routing(moe.router(self.router_norm(x) * self.router_gains))
        gates *= self.expert_gains[experts]
        finish = moe.start(self.before_experts(x), experts, gates, batch)
        dense = self.after_mlp(self.mlp(self.before_mlp(x), batch))
        x += self.after_both(dense + self.after_experts(from_fixed(finish())))
        return {"hidden": x * self.gain}
