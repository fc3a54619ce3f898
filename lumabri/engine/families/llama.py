"""Llama, and the many models of its shape, such as SmolLM2: the plain decoder with no experts."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from lumabri.engine.blocks.attention import Attention, AttentionConfig
from lumabri.engine.blocks.decoder import DecoderLayer, layer_norms, usual_ends
from lumabri.engine.blocks.dense import DenseConfig
from lumabri.engine.family import Ends, Layer
from lumabri.engine.weights import Weights


@dataclass(frozen=True, kw_only=True)
class Model(DenseConfig, AttentionConfig):
    HARMLESS: ClassVar = {"is_llama_config", "transformers.js_config"}

    rope_interleaved: Literal[False] = False

    @classmethod
    def respell_config(cls, keys: dict[str, Any]) -> None:
        """The first Llamas were published before these keys existed."""
        keys.setdefault("rope_theta", 10_000)
        keys.setdefault("num_key_value_heads", keys.get("num_attention_heads"))
        super().respell_config(keys)

    def ends(self, w: Weights) -> Ends:
        return usual_ends(w, self)

    def layer(self, w: Weights, index: int) -> Layer:
        w = w / "model.layers" / index
        attention = Attention(w / "self_attn", self)
        return DecoderLayer(layer_norms(w, self), attention, self.feed_forward(w, index))
