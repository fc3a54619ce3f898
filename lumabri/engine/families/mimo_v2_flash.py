"""MiMo-V2-Flash: a short window and sinks in most layers, and values narrower than keys."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import numpy as np

from lumabri.engine import config
from lumabri.engine.blocks.alternating import AlternatingConfig
from lumabri.engine.blocks.attention import Attention
from lumabri.engine.blocks.balanced import BalancedConfig
from lumabri.engine.blocks.decoder import DecoderLayer, layer_norms, usual_ends
from lumabri.engine.config import Count, Few, HeadSize
from lumabri.engine.family import Ends, Layer
from lumabri.engine.weights import Weights
from lumabri.kernels import Floats


@dataclass(frozen=True, kw_only=True)
class Model(BalancedConfig, AlternatingConfig):
    SKIPPED = r"model\.mtp\..*"
    HARMLESS: ClassVar = {"attention_chunk_size"}
    ALIASES: ClassVar = {
        "layernorm_epsilon": "rms_norm_eps",
        "swa_num_attention_heads": "num_attention_heads",
        "swa_head_dim": "head_dim",
        "swa_v_head_dim": "v_head_dim",
    }

    head_dim: HeadSize | None = 192
    v_head_dim: HeadSize
    swa_num_key_value_heads: Few | None = None
    sliding_window_size: Count | None = None  # the window, less the position itself
    attention_value_scale: float | None = 0.707
    add_swa_attention_sink_bias: Literal[True] = True
    add_full_attention_sink_bias: Literal[False] = False
    attention_bias: Literal[False] = False
    hidden_act: Literal["silu"] = "silu"

    @classmethod
    def respell_config(cls, keys: dict[str, Any]) -> None:
        """Xiaomi's own keys become those that transformers saves."""
        _name_layers(
            keys, "hybrid_layer_pattern", "layer_types", "full_attention", "sliding_attention"
        )
        _name_layers(keys, "moe_layer_freq", "mlp_layer_types", "dense", "sparse")
        keys["n_shared_experts"] = keys.get("n_shared_experts") or 0
        keys["routed_scaling_factor"] = keys.get("routed_scaling_factor") or 1
        part = {"partial_rotary_factor": keys.pop("partial_rotary_factor", 0.334)}
        thetas = keys.pop("rope_theta", None), keys.pop("swa_rope_theta", None)
        full, sliding = (part | {"rope_theta": theta} for theta in thetas)
        keys.setdefault("rope_parameters", {"full_attention": full, "sliding_attention": sliding})
        super().respell_config(keys)

    @property
    def value_size(self) -> int:
        return self.v_head_dim

    def ends(self, w: Weights) -> Ends:
        return usual_ends(w, self)

    def layer(self, w: Weights, index: int) -> Layer:
        w = w / "model.layers" / index
        attention = self._attention(w / "self_attn", index)
        return DecoderLayer(layer_norms(w, self), attention, self.feed_forward(w, index))

    def _attention(self, w: Weights, index: int) -> Attention:
        c, window, sinks = self, None, None
        if self.slides(index):
            key_heads = self.swa_num_key_value_heads or 2 * self.num_key_value_heads
            c = self.sliding(num_key_value_heads=key_heads)
            window = self.sliding_window_size + 1 if self.sliding_window_size else c.sliding_window
            sinks = w.array("attention_sink_bias", self.num_attention_heads)

        def scale_values(qkv: Floats) -> None:
            qkv[:, c.query_width + c.key_width :] *= np.float32(c.attention_value_scale or 1)

        return Attention(w, c, window=window, sinks=sinks, adjust=scale_values)


def _name_layers(keys: dict[str, Any], old: str, new: str, *names: str) -> None:
    """Turn a list of zeros and ones into one of names."""
    if (flags := keys.get(old)) is not None:
        if not isinstance(flags, list) or any(flag not in (0, 1) for flag in flags):
            raise config.unsupported(old, flags)
        keys[old] = [names[bool(flag)] for flag in flags]
        config.rename(keys, old, new)
