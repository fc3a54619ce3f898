"""The feed-forward half of a model that has no experts.

Each layer's one MLP is packed and run as a mixture of one expert, which every row chooses with a
gate of exactly 1. So nothing outside this file needs a second case for dense models: they are
quantised, placed, checked and run on spans like any other.
"""

from collections.abc import Container
from dataclasses import dataclass
from typing import Literal

import numpy as np

from lumabri.engine.blocks.moe import MoE, separate_expert
from lumabri.engine.family import Expert, Family, Mixture
from lumabri.engine.weights import Weights
from lumabri.kernels import ExpertShape, Format, Matrix, Routing
from lumabri.kernels.tiles import matrix_bytes


@dataclass(frozen=True, kw_only=True)
class DenseConfig(Family):
    intermediate_size: int
    hidden_act: Literal["silu"] = "silu"
    mlp_bias: Literal[False] = False

    def mixture(self) -> Mixture:
        shape = ExpertShape(self.hidden_size, self.intermediate_size)
        return Mixture(range(self.num_hidden_layers), 1, 1, shape)

    def expert(self, layer: int, number: int, names: Container[str]) -> Expert:
        return separate_expert(f"{self.ROOT}.layers.{layer}.mlp", self.mixture().shape)

    def feed_forward(self, w: Weights, layer: int) -> MoE:
        """The router is a matrix of zeros, since only a layer with a matrix there can be fused."""
        zeros = np.zeros(matrix_bytes(Format.F32, 1, self.hidden_size), np.uint8)
        router = Matrix(Format.F32, 1, self.hidden_size, zeros)
        return MoE(w, self, layer, Routing(1, 1), router=router)
