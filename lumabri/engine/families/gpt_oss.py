"""gpt-oss: biases everywhere, a sink for each head, and a window on every other layer."""

from collections.abc import Container
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

from lumabri.engine.blocks.attention import Attention, AttentionConfig
from lumabri.engine.blocks.decoder import DecoderLayer, layer_norms, usual_ends
from lumabri.engine.blocks.mlp import with_bias
from lumabri.engine.blocks.moe import MoE
from lumabri.engine.config import HeadSize
from lumabri.engine.family import Ends, Expert, Layer, Mixture
from lumabri.engine.weights import Tensor, Weights
from lumabri.kernels import Activation, ActivationKind, ExpertShape, Routing

_YARN = {"type": "yarn", "factor": 32, "truncate": False, "original_max_position_embeddings": 4096}


@dataclass(frozen=True, kw_only=True)
class Model(AttentionConfig):
    HARMLESS: ClassVar = {"initial_context_length"}  # repeats what YaRN's parameters say
    ALIASES: ClassVar = {"experts_per_token": "num_experts_per_tok"}

    intermediate_size: int
    num_local_experts: int
    num_experts_per_tok: int
    sliding_window: int
    layer_types: tuple[Literal["sliding_attention", "full_attention"], ...]
    swiglu_limit: float = 7
    swiglu_alpha: Annotated[float, 1.702, 1.702] = 1.702
    hidden_act: Literal["silu"] = "silu"
    attention_bias: bool = True
    head_dim: HeadSize | None = 64

    @classmethod
    def respell_config(cls, keys: dict[str, Any]) -> None:
        if not keys.get("rope_parameters") and not keys.get("rope_scaling"):
            keys["rope_scaling"] = _YARN
        super().respell_config(keys)

    def mixture(self) -> Mixture:
        activation = Activation(ActivationKind.GPT_OSS, self.swiglu_limit, self.swiglu_limit)
        shape = ExpertShape(self.hidden_size, self.intermediate_size, activation, biased=True)
        layers = range(self.num_hidden_layers)
        return Mixture(layers, self.num_local_experts, self.num_experts_per_tok, shape)

    def expert(self, layer: int, number: int, names: Container[str]) -> Expert:
        """Stored transposed, with gates and ups in alternate columns."""

        def part(name: str, *shape: int) -> Tensor:
            name = f"model.layers.{layer}.mlp.experts.{name}"
            return Tensor(name, (self.num_local_experts, *shape))[number]

        width, inner = self.hidden_size, self.intermediate_size
        both, bias = part("gate_up_proj", width, 2 * inner).T, part("gate_up_proj_bias", 2 * inner)
        biases = bias[0::2], bias[1::2], part("down_proj_bias", width)
        return Expert(both[0::2], both[1::2], part("down_proj", inner, width).T, biases)

    def ends(self, w: Weights) -> Ends:
        return usual_ends(w, self)

    def layer(self, w: Weights, index: int) -> Layer:
        w, count = w / "model.layers" / index, self.num_local_experts
        window = self.sliding_window if self.layer_types[index] == "sliding_attention" else None
        sinks = w.array("self_attn.sinks", self.num_attention_heads)
        attention = Attention(w / "self_attn", self, window=window, sinks=sinks)
        moe = MoE(w / "mlp.router", self, index, Routing(count, self.num_experts_per_tok))
        moe.router = with_bias(moe.router, w / "mlp", router=count)
        return DecoderLayer(layer_norms(w, self), attention, moe)
