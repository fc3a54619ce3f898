"""Qwen3.8, and the text of Qwen3.5 saved alone: the same decoder, with no wrapper round it."""

from dataclasses import dataclass
from typing import ClassVar

from lumabri.engine.families import qwen3_5_moe


@dataclass(frozen=True, kw_only=True)
class Model(qwen3_5_moe.Model):
    ROOT = "model"
    RESPELLINGS: ClassVar = {r"^model\.language_model\.": "model."}
