"""Qwen3.5 and Qwen3.6: the delta rule in most layers, and gated attention in the rest."""

from collections.abc import Container
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from lumabri.engine.blocks.attention import Attention, AttentionConfig, check_groups, head_norms
from lumabri.engine.blocks.convolution import filters
from lumabri.engine.blocks.decoder import Branch, DecoderLayer, layer_norms, usual_ends
from lumabri.engine.blocks.delta import Recurrence
from lumabri.engine.blocks.mlp import usual_mlp
from lumabri.engine.blocks.moe import MoE, fused_expert, separate_expert
from lumabri.engine.blocks.norm import OffsetRMSNorm, RMSNorm
from lumabri.engine.config import Few, HeadSize
from lumabri.engine.family import Ends, Expert, Layer, Mixture
from lumabri.engine.run.batch import Batch
from lumabri.engine.weights import Tensor, Weights
from lumabri.kernels import Activation, DeltaRule, ExpertShape, Floats, Routing, exp, sigmoid


@dataclass(frozen=True, kw_only=True)
class Model(AttentionConfig):
    KERNELS: ClassVar = {"recurrent"}
    ROOT = "model.language_model"
    SKIPPED = r"(model\.visual|mtp)\..*"
    HARMLESS: ClassVar = {
        "mamba_ssm_dtype", "mtp_num_hidden_layers", "mtp_use_dedicated_embeddings",
    }  # fmt: skip

    layer_types: tuple[Literal["linear_attention", "full_attention"], ...] | None = None
    full_attention_interval: Few = 4  # without layer_types
    head_dim: HeadSize | None = 256
    linear_num_key_heads: Few
    linear_num_value_heads: Few
    linear_key_head_dim: HeadSize
    linear_value_head_dim: HeadSize
    linear_conv_kernel_dim: Few
    moe_intermediate_size: int
    shared_expert_intermediate_size: int
    num_experts: int
    num_experts_per_tok: int
    # `out_proj` takes a value head from each key head in turn, as in a GGUF file.
    linear_out_proj_tiled: bool = False
    attn_output_gate: Literal[True] = True
    output_gate_type: Literal["swish", "silu"] = "silu"  # of the delta rule; two names for one
    norm_topk_prob: Literal[True] = True
    attention_bias: Literal[False] = False
    hidden_act: Literal["silu"] = "silu"

    @classmethod
    def respell_config(cls, keys: dict[str, Any]) -> None:
        keys.setdefault("partial_rotary_factor", 0.25)
        super().respell_config(keys)

    def mixture(self) -> Mixture:
        shape = ExpertShape(self.hidden_size, self.moe_intermediate_size)
        layers = range(self.num_hidden_layers)
        return Mixture(layers, self.num_experts, self.num_experts_per_tok, shape)

    def expert(self, layer: int, number: int, names: Container[str]) -> Expert:
        """Published fused in bf16. In FP8, and as transformers saves them, they are separate."""
        moe, shape = f"{self.ROOT}.layers.{layer}.mlp.experts", self.mixture().shape
        if f"{moe}.0.gate_proj.weight" in names:
            return separate_expert(f"{moe}.{number}", shape)
        gate_up, down = f"{moe}.gate_up_proj", f"{moe}.down_proj"
        return fused_expert(gate_up, down, self.num_experts, shape, number)

    def ends(self, w: Weights) -> Ends:
        return usual_ends(w, self, OffsetRMSNorm)

    def layer(self, w: Weights, index: int) -> Layer:
        w = w / self.ROOT / "layers" / index
        routing = Routing(self.num_experts, self.num_experts_per_tok)
        moe = MoE(w / "mlp.gate", self, index, routing, self._shared_expert(w / "mlp"))
        return DecoderLayer(layer_norms(w, self, norm=OffsetRMSNorm), self._mixer(w, index), moe)

    def is_linear(self, layer: int) -> bool:
        if self.layer_types:
            return self.layer_types[layer] == "linear_attention"
        return (layer + 1) % self.full_attention_interval != 0

    def delta_inputs(self, w: Weights) -> list[Tensor]:
        """The rows that give the delta rule its z, q, k, v, b and a, in that order."""
        heads = self.linear_num_value_heads
        values = heads * self.linear_value_head_dim
        keys = self.linear_num_key_heads * self.linear_key_head_dim
        rows = dict(z=values, qkv=2 * keys + values, b=heads, a=heads)
        return [w.tensor(f"in_proj_{name}.weight", rows[name], self.hidden_size) for name in rows]

    def _mixer(self, w: Weights, index: int) -> Branch:
        if self.is_linear(index):
            return _GatedDeltaNet(w / "linear_attn", self)
        w /= "self_attn"
        return Attention(w, self, adjust=head_norms(w, self, OffsetRMSNorm), gated=True)

    def _shared_expert(self, w: Weights) -> Branch:
        width, inner = self.hidden_size, self.shared_expert_intermediate_size
        mlp = usual_mlp(w / "shared_expert", width, inner, Activation())
        gate = w.linear("shared_expert_gate", 1, width)
        return lambda x, batch: mlp(x, batch) * sigmoid(gate(x))


class _GatedDeltaNet:
    """The delta rule with one decay for each head."""

    def __init__(self, w: Weights, c: Model) -> None:
        key_heads, heads = c.linear_num_key_heads, c.linear_num_value_heads
        key_dim, value_dim = c.linear_key_head_dim, c.linear_value_head_dim
        check_groups(heads, key_heads)
        self.inner = heads * value_dim
        qkv = 2 * key_heads * key_dim + self.inner
        self.inward = w.matrix("in", *c.delta_inputs(w))
        self.norm = RMSNorm(w / "norm", value_dim, c.rms_norm_eps)
        self.output = w.linear("out_proj", c.hidden_size, self.inner)
        self.tiles = (key_heads, heads // key_heads, value_dim) if c.linear_out_proj_tiled else None

        taps = filters(w, c.linear_conv_kernel_dim, conv1d=qkv)
        bias, rates = w.array("dt_bias", heads)[:, None], exp(w.array("A_log", heads))
        rule = DeltaRule(key_heads, key_dim, value_dim, taps, bias, rates)
        self.recurrence = Recurrence(w, rule)

    def __call__(self, x: Floats, batch: Batch) -> Floats:
        both = self.inward(x)
        gate, mixed = both[:, : self.inner], self.recurrence(both[:, self.inner :], batch)
        mixed = self.norm(mixed).reshape(gate.shape) * gate * sigmoid(gate)
        if self.tiles:
            mixed = mixed.reshape(len(x), *self.tiles).swapaxes(1, 2).reshape(gate.shape)
        return self.output(mixed)
