"""Kimi K3: Kimi-Linear with attention over depth, and experts that work in a narrower space."""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Literal

import numpy as np

from lumabri.engine.blocks.decoder import Branch, usual_ends
from lumabri.engine.blocks.depth import DepthAttention, DepthEnds, DepthLayer
from lumabri.engine.blocks.moe import MoE
from lumabri.engine.blocks.norm import RMSNorm
from lumabri.engine.families.kimi_linear import KimiConfig
from lumabri.engine.family import CarryShapes, Ends, Layer
from lumabri.engine.run.batch import Batch
from lumabri.engine.weights import Weights
from lumabri.kernels import Activation, ActivationKind, ExpertShape, Floats, Routing, from_fixed


@dataclass(frozen=True, kw_only=True)
class Model(KimiConfig):
    KERNELS: ClassVar = {"streams"}
    ROOT = "language_model.model"
    HEAD = "language_model.lm_head"
    SKIPPED = r"(vision_tower|mm_projector|language_model\.(model\.)?mtp)\..*"
    HARMLESS: ClassVar = {"ignore_index", "image_placeholder"}

    attn_res_block_size: int
    routed_expert_hidden_size: int
    activation_situ_beta: float
    activation_situ_linear_beta: float
    latent_moe_use_norm: Literal[True]
    hidden_act: Literal["situ"] = "situ"

    @cached_property
    def expert_shape(self) -> ExpertShape:
        limits = self.activation_situ_beta, self.activation_situ_linear_beta
        situ = Activation(ActivationKind.SITU, *limits)
        return ExpertShape(self.routed_expert_hidden_size, self.moe_intermediate_size, situ)

    def carry(self, layer: int) -> CarryShapes:
        count = -(-layer // self.attn_res_block_size)
        stretches: CarryShapes = {"stretches": (np.float32, (count, self.hidden_size))}
        return super().carry(layer) | (stretches if count else {})

    def ends(self, w: Weights) -> Ends:
        merge = DepthAttention(w / self.ROOT, "output_attn_res", self)
        return DepthEnds(usual_ends(w, self), merge)

    def layer(self, w: Weights, index: int) -> Layer:
        w, options = w / self.ROOT / "layers" / index, self.linear_attn_config
        mixer = self.mixer(w, index, (max(options.num_heads, options.head_dim),))
        afresh = index % self.attn_res_block_size == 0
        return DepthLayer(w, self, mixer, self.feed_forward(w, index), afresh)

    def moe(self, w: Weights, layer: int, routing: Routing, shared: Branch | None) -> Branch:
        width, narrow = self.hidden_size, self.routed_expert_hidden_size
        moe = MoE(w / "gate", self, layer, routing)
        down = w.linear("routed_expert_down_proj", narrow, width)
        norm = RMSNorm(w / "routed_expert_norm", narrow, self.rms_norm_eps)
        up = w.linear("routed_expert_up_proj", width, narrow)

        def run(x: Floats, batch: Batch) -> Floats:
            finish = moe.start(down(x), *routing(moe.router(x)), batch)
            here = shared(x, batch) if shared else np.float32(0)
            return here + up(norm(from_fixed(finish())))

        return run
