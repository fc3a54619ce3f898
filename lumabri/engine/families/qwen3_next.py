"""Qwen3-Next: Qwen3.5's forerunner, which stores the delta rule's inputs in another order."""

from collections.abc import Container
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import ClassVar, Literal

from lumabri.engine.blocks.moe import separate_expert
from lumabri.engine.families import qwen3_5_moe
from lumabri.engine.family import Expert
from lumabri.engine.weights import Tensor, Weights


@dataclass(frozen=True, kw_only=True)
class Model(qwen3_5_moe.Model):
    ROOT = "model"
    HARMLESS: ClassVar = {"intermediate_size"}  # of dense layers, and there are none

    decoder_sparse_step: Literal[1] = 1
    use_sliding_window: Literal[False] = False

    def expert(self, layer: int, number: int, names: Container[str]) -> Expert:
        return separate_expert(f"model.layers.{layer}.mlp.experts.{number}", self.mixture().shape)

    def delta_inputs(self, w: Weights) -> list[Tensor]:
        """Here each head of keys has its q, k, v and z together, and likewise its b and a."""
        key_heads, key_dim = self.linear_num_key_heads, self.linear_key_head_dim
        heads_each = self.linear_num_value_heads // key_heads
        values = heads_each * self.linear_value_head_dim

        def split(name: str, *sizes: int) -> list[list[Tensor]]:
            whole = w.tensor(f"{name}.weight", key_heads * sum(sizes), self.hidden_size)
            heads = [whole[head * sum(sizes) :] for head in range(key_heads)]
            return [[h[a:b] for h in heads] for a, b in pairwise(accumulate(sizes, initial=0))]

        q, k, v, z = split("in_proj_qkvz", key_dim, key_dim, values, values)
        b, a = split("in_proj_ba", heads_each, heads_each)
        return [*z, *q, *k, *v, *b, *a]
