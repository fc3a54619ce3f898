"""Kimi K2.5: Kimi K2 inside a model that can see."""

from dataclasses import dataclass
from typing import ClassVar

from lumabri.engine.families import kimi_k2


@dataclass(frozen=True, kw_only=True)
class Model(kimi_k2.Model):
    ROOT = "language_model.model"
    HEAD = "language_model.lm_head"
    SKIPPED = r"(model\.)?(vision_tower|mm_projector)\..*|.*rotary_emb\.inv_freq"
    HARMLESS: ClassVar = {
        "ignore_index", "projection_hidden_size", "projection_layer_norm_eps",
        "use_unified_vision_chunk", "video_placeholder",
    }  # fmt: skip
