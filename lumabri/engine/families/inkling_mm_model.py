"""Inkling: short convolutions, and a learned bias by distance in place of rope.

Its shared experts have gates too, which are normalised together with the routed ones'.
"""

from collections.abc import Container
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray

from lumabri import kernels
from lumabri.engine import config
from lumabri.engine.blocks.convolution import ResidualConvolution, filters
from lumabri.engine.blocks.decoder import Branch, DecoderEnds, DecoderLayer, layer_norms
from lumabri.engine.blocks.mlp import MLP
from lumabri.engine.blocks.moe import MoE
from lumabri.engine.blocks.norm import RMSNorm
from lumabri.engine.blocks.relative import RelativeAttention, RelativeConfig
from lumabri.engine.config import Count, Few
from lumabri.engine.family import Ends, Expert, Layer, Mixture
from lumabri.engine.run.batch import Batch
from lumabri.engine.seams import Carry
from lumabri.engine.weights import Tensor, Weights
from lumabri.kernels import Activation, ExpertShape, Floats, Routing, Scoring


@dataclass(frozen=True, kw_only=True)
class Model(RelativeConfig):
    KERNELS: ClassVar = {"streams"}
    SKIPPED = r"model\.(audio|visual|mtp)\..*"
    HARMLESS: ClassVar = {"number_of_conv_states", "rms_norm_eps_moe_gate"}
    ALIASES: ClassVar = {"conv_kernel_size": "sconv_kernel_size"}

    unpadded_vocab_size: int | None = None
    logits_mup_width_multiplier: float
    local_layer_ids: tuple[Count, ...] | None = None
    layer_types: tuple[Literal["hybrid", "hybrid_sliding"], ...] | None = None
    dense_mlp_idx: Count = 0
    mlp_layer_types: tuple[Literal["dense", "sparse"], ...] | None = None
    dense_intermediate_size: int
    intermediate_size: int
    n_routed_experts: int
    num_experts_per_tok: int
    n_shared_experts: Few
    route_scale: float
    hidden_act: Literal["silu"] = "silu"
    gate_activation: Literal["sigmoid"] = "sigmoid"
    norm_after_topk: Literal[True] = True
    shared_expert_sink: Literal[True] = True
    use_embed_norm: Literal[True] = True
    use_gate_bias: Literal[True] = True
    use_global_scale: Literal[True] = True
    use_sconv: Literal[True] = True
    q_bias: Literal[False] = False
    o_bias: Literal[False] = False
    tie_word_embeddings: Literal[False] = False
    mtp_local_layer_ids: tuple[Count, ...] | None = None  # These two are for its draft head.
    chain_hidden_post_norm: bool | None = None

    @classmethod
    def respell_config(cls, keys: dict[str, Any]) -> None:
        """As published, `intermediate_size` is an expert's. transformers makes it the dense one."""
        if "dense_intermediate_size" not in keys:
            config.rename(keys, "intermediate_size", "dense_intermediate_size")
        config.rename(keys, "moe_intermediate_size", "intermediate_size")
        head = config.section(keys, "mtp_config")
        keys.setdefault("mtp_local_layer_ids", head.get("local_layer_ids"))
        keys.setdefault("chain_hidden_post_norm", head.get("chain_hidden_post_norm"))

    @property
    def logit_count(self) -> int:
        return min(self.vocab_size, self.unpadded_vocab_size or self.vocab_size)

    def is_local(self, layer: int) -> bool:
        if self.layer_types:
            return self.layer_types[layer] == "hybrid_sliding"
        return layer % 6 != 5 if self.local_layer_ids is None else layer in self.local_layer_ids

    def is_sparse(self, layer: int) -> bool:
        kinds = self.mlp_layer_types
        return kinds[layer] == "sparse" if kinds else layer >= self.dense_mlp_idx

    def mixture(self) -> Mixture:
        layers = list(filter(self.is_sparse, range(self.num_hidden_layers)))
        shape = ExpertShape(self.hidden_size, self.intermediate_size)
        return Mixture(layers, self.n_routed_experts, self.num_experts_per_tok, shape)

    def expert(self, layer: int, number: int, names: Container[str]) -> Expert:
        return self.stacked(f"model.llm.layers.{layer}.mlp.experts.", self.n_routed_experts, number)

    def stacked(self, prefix: str, count: int, number: int) -> Expert:
        """One of a stack of experts. Gates and ups are in alternate rows."""
        width, inner = self.hidden_size, self.intermediate_size
        both = Tensor(f"{prefix}w13_weight", (count, 2 * inner, width))[number]
        down = Tensor(f"{prefix}w2_weight", (count, width, inner))[number]
        return Expert(both[0::2], both[1::2], down)

    def ends(self, w: Weights) -> Ends:
        w, shape = w / "model.llm", (self.vocab_size, self.hidden_size)
        head = w.matrix("unembed", w.tensor("unembed.weight", *shape)[: self.logit_count])
        first, last = layer_norms(w, self, ("embed_norm", "norm"))
        divisor = self.logits_mup_width_multiplier
        return NormedEnds(DecoderEnds(w.embedding("embed", *shape), last, head, 1, divisor), first)

    def layer(self, w: Weights, index: int) -> Layer:
        w, width, taps = w / "model.llm.layers" / index, self.hidden_size, self.sconv_kernel_size
        attention = RelativeAttention(w / "attn", self, self.is_local(index))
        mlp = _MoE(w / "mlp", self, index) if self.is_sparse(index) else self._dense(w / "mlp")
        after_attention = ResidualConvolution(w, filters(w, taps, attn_sconv=width))
        after_mlp = ResidualConvolution(w, filters(w, taps, mlp_sconv=width))
        return DecoderLayer(
            layer_norms(w, self, ("attn_norm", "mlp_norm")),
            lambda x, batch: after_attention(attention(x, batch), batch),
            lambda x, batch: after_mlp(mlp(x, batch), batch),
        )

    def _dense(self, w: Weights) -> Branch:
        width, inner = self.hidden_size, self.dense_intermediate_size
        both, gain = w.tensor("w13_dn.weight", 2 * inner, width), w.array("global_scale", 1)
        gate_up = w.matrix("gate_up", both[0::2], both[1::2])
        mlp = MLP(gate_up, w.linear("w2_md", width, inner), Activation())
        return lambda x, batch: mlp(x, batch) * gain


@dataclass(frozen=True)
class NormedEnds:
    plain: DecoderEnds
    embedding_norm: RMSNorm

    def embed(self, ids: NDArray[np.int32]) -> Carry:
        return {"hidden": self.embedding_norm(self.plain.embed(ids)["hidden"])}

    def logits(self, carry: Carry) -> Floats:
        return self.plain.logits(carry)


class _MoE(MoE):
    def __init__(self, w: Weights, c: Model, layer: int) -> None:
        self.count, top_k = c.n_routed_experts, c.num_experts_per_tok
        bias = w.array("gate.bias", self.count)
        routing = Routing(self.count, top_k, Scoring.SIGMOID, renormalize=False, choice_bias=bias)
        super().__init__(w / "gate", c, layer, routing, extra_logits=c.n_shared_experts)
        self.gain = w.array("gate.global_scale", 1) * np.float32(c.route_scale)
        self.mlps = []
        for i in range(c.n_shared_experts):
            gate, up, down, _ = c.stacked(
                f"{w.prefix}shared_experts.shared_", c.n_shared_experts, i
            )
            matrices = w.matrix(f"shared.{i}.gate_up", gate, up), w.matrix(f"shared.{i}.down", down)
            self.mlps.append(MLP(*matrices, Activation()))

    def __call__(self, x: Floats, batch: Batch) -> Floats:
        logits = self.router(x)
        experts, scores = self.routing(logits[:, : self.count])
        scores = np.hstack([kernels.sigmoid(logits[:, self.count :]), scores])
        gates = scores / kernels.row_sum(scores)[:, None] * self.gain
        finish = self.start(x, experts, gates[:, len(self.mlps) :].copy(), batch)
        shared = np.stack([mlp(x, batch) for mlp in self.mlps], axis=1)
        here = kernels.blend(gates[:, None, : len(self.mlps)], shared)[:, 0]
        return here + kernels.from_fixed(finish())
