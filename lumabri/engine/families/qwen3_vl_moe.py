"""The text of Qwen3-VL: Qwen3-MoE, with each layer's experts fused and transposed."""

from collections.abc import Container
from dataclasses import dataclass
from typing import Literal

from lumabri.engine.families import qwen3_moe
from lumabri.engine.family import Expert
from lumabri.engine.weights import Tensor


@dataclass(frozen=True, kw_only=True)
class Model(qwen3_moe.Model):
    ROOT = "model.language_model"
    SKIPPED = r"model\.visual\..*"

    norm_topk_prob: Literal[True] = True

    def expert(self, layer: int, number: int, names: Container[str]) -> Expert:
        moe = f"{self.ROOT}.layers.{layer}.mlp.experts"
        if f"{moe}.gate_up_proj" not in names and f"{moe}.0.gate_proj.weight" in names:
            return super().expert(layer, number, names)
        count, width, inner = self.num_experts, self.hidden_size, self.moe_intermediate_size
        both = Tensor(f"{moe}.gate_up_proj", (count, width, 2 * inner))[number].T
        down = Tensor(f"{moe}.down_proj", (count, inner, width))[number].T
        return Expert(both[:inner], both[inner:], down)
