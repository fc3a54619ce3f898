"""Qwen3 without experts: each head's queries and keys are normalised."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from lumabri.engine.blocks.attention import Attention, AttentionConfig, head_norms
from lumabri.engine.blocks.decoder import DecoderLayer, layer_norms, usual_ends
from lumabri.engine.blocks.dense import DenseConfig
from lumabri.engine.config import HeadSize
from lumabri.engine.family import Ends, Layer
from lumabri.engine.weights import Weights


@dataclass(frozen=True, kw_only=True)
class Model(DenseConfig, AttentionConfig):
    HARMLESS: ClassVar = {"sliding_window", "max_window_layers"}  # without use_sliding_window

    head_dim: HeadSize = 128
    layer_types: tuple[Literal["full_attention"], ...] | None = None
    use_sliding_window: Literal[False] = False

    def ends(self, w: Weights) -> Ends:
        return usual_ends(w, self)

    def layer(self, w: Weights, index: int) -> Layer:
        w = w / "model.layers" / index
        attention = Attention(w / "self_attn", self, adjust=head_norms(w / "self_attn", self))
        return DecoderLayer(layer_norms(w, self), attention, self.feed_forward(w, index))
