"""The feed-forward half of DeepSeek V3, which GLM and Kimi took over.

A few dense layers come first. After them, a bias on the router's choice balances the load, and
shared experts see every row.
"""

from collections.abc import Container
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Literal

from lumabri.engine.blocks.decoder import Branch
from lumabri.engine.blocks.mlp import PROJ_NAMES, usual_mlp
from lumabri.engine.blocks.moe import MoE, separate_expert
from lumabri.engine.config import Count, Few, inconsistent
from lumabri.engine.family import Expert, Family, Mixture
from lumabri.engine.weights import Weights
from lumabri.kernels import ExpertShape, Routing, Scoring


@dataclass(frozen=True, kw_only=True)
class BalancedConfig(Family):
    MOE: ClassVar[str] = "mlp"
    EXPERT_NAMES: ClassVar[tuple[str, ...]] = PROJ_NAMES
    HARMLESS: ClassVar = {"aux_loss_alpha", "seq_aux"}
    ALIASES: ClassVar = {"num_experts": "n_routed_experts", "num_local_experts": "n_routed_experts"}

    intermediate_size: int
    moe_intermediate_size: int
    n_routed_experts: int
    num_experts_per_tok: int
    n_shared_experts: Count
    routed_scaling_factor: float
    norm_topk_prob: bool = True
    n_group: Few = 1
    topk_group: Few = 1
    first_k_dense_replace: Count = 1
    mlp_layer_types: tuple[Literal["dense", "sparse"], ...] | None = None
    num_nextn_predict_layers: Count = 1
    moe_layer_freq: Literal[1] = 1
    scoring_func: Literal["sigmoid"] = "sigmoid"
    topk_method: Literal["noaux_tc"] = "noaux_tc"
    mlp_bias: Literal[False] = False

    @cached_property
    def expert_shape(self) -> ExpertShape:
        return ExpertShape(self.hidden_size, self.moe_intermediate_size)

    def is_sparse(self, layer: int) -> bool:
        kinds = self.mlp_layer_types
        return kinds[layer] == "sparse" if kinds else layer >= self.first_k_dense_replace

    def mixture(self) -> Mixture:
        layers = list(filter(self.is_sparse, range(self.num_hidden_layers)))
        return Mixture(layers, self.n_routed_experts, self.num_experts_per_tok, self.expert_shape)

    def expert(self, layer: int, number: int, names: Container[str]) -> Expert:
        prefix = f"{self.ROOT}.layers.{layer}.{self.MOE}.experts.{number}"
        return separate_expert(prefix, self.expert_shape, self.EXPERT_NAMES)

    def feed_forward(self, w: Weights, layer: int) -> Branch:
        """`w` is the layer's."""
        width, activation = self.hidden_size, self.expert_shape.activation
        if not self.is_sparse(layer):
            return usual_mlp(w / "mlp", width, self.intermediate_size, activation)
        w, inner = w / self.MOE, self.n_shared_experts * self.moe_intermediate_size
        shared = usual_mlp(w / "shared_experts", width, inner, activation) if inner else None
        return self.moe(w, layer, self._routing(w / "gate"), shared)

    def moe(self, w: Weights, layer: int, routing: Routing, shared: Branch | None) -> Branch:
        return MoE(w / "gate", self, layer, routing, shared)

    def _routing(self, w: Weights) -> Routing:
        size, rest = divmod(self.n_routed_experts, self.n_group)
        if rest or size < 2 or self.topk_group > self.n_group:
            raise inconsistent("n_group must divide the experts, and be at least topk_group")
        return Routing(
            self.n_routed_experts,
            self.num_experts_per_tok,
            Scoring.SIGMOID,
            renormalize=self.norm_topk_prob,
            scale=self.routed_scaling_factor,
            choice_bias=w.array("e_score_correction_bias", self.n_routed_experts),
            groups=self.n_group,
            top_groups=self.topk_group,
        )
