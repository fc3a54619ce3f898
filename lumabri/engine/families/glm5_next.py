"""GLM-5.3-Flash: the delta rule in most layers, and indexed latent attention in the rest.

Nothing encodes positions. Hyper-connections take the place of the residual stream.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Literal

import numpy as np

from lumabri.engine.blocks.balanced import BalancedConfig
from lumabri.engine.blocks.decoder import Branch, layer_norms, usual_ends
from lumabri.engine.blocks.delta import KimiDeltaAttention, KimiDeltaConfig
from lumabri.engine.blocks.entries import Caches, PooledEntries
from lumabri.engine.blocks.hyper import HyperConfig, HyperConnection, HyperEnds, mean_of_streams
from lumabri.engine.blocks.indexer import Indexer, IndexerConfig
from lumabri.engine.blocks.latent import LatentAttention, LatentConfig
from lumabri.engine.blocks.norm import LayerNorm
from lumabri.engine.config import Count, Few, inconsistent
from lumabri.engine.family import Ends, Layer
from lumabri.engine.run.batch import Batch
from lumabri.engine.seams import Carry
from lumabri.engine.weights import Weights
from lumabri.kernels import Activation, ExpertShape, Floats

# All but the first are names for the same thing.
_Kind = Literal[
    "linear_attention", "deepseek_sparse_attention", "indexed_attention", "full_attention"
]


@dataclass(frozen=True, kw_only=True)
class Model(BalancedConfig, IndexerConfig, LatentConfig, KimiDeltaConfig, HyperConfig):
    ROOT = "model.language_model"
    SKIPPED = r"model\.visual\..*"
    HARMLESS: ClassVar = {"indexer_rope_interleave"}

    layer_types: tuple[_Kind, ...]
    first_k_dense_replace: Count = 3
    swiglu_limit: float
    index_kpool: Few
    index_kpool_always_select_tail: Literal[True] = True
    index_kpool_compress: Literal[True] = True
    indexer_types: tuple[Literal["full"], ...] | None = None
    qk_rope_head_dim: Literal[0] = 0
    mla_use_nope: Literal[True] = True
    mhc: Literal[True] = True
    hidden_act: Literal["silu"] = "silu"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.index_topk % self.index_kpool:
            raise inconsistent("index_kpool must divide index_topk")
        if self.linear_attn_config.gate_lower_bound is None:
            raise inconsistent("linear_attn_config needs a gate_lower_bound")

    @cached_property
    def expert_shape(self) -> ExpertShape:
        clamped = Activation(gate_limit=self.swiglu_limit, up_limit=self.swiglu_limit)
        return ExpertShape(self.hidden_size, self.moe_intermediate_size, clamped)

    def ends(self, w: Weights) -> Ends:
        return HyperEnds(usual_ends(w, self), self.hc_mult, mean_of_streams)

    def layer(self, w: Weights, index: int) -> Layer:
        w = w / self.ROOT / "layers" / index
        mixer, mlp = self.mixer(w / "self_attn", index), self.feed_forward(w, index)
        mixer_norm, mlp_norm = layer_norms(w, self)
        around_mixer = HyperConnection(w, "hc_attn", self, mixer_norm)
        around_mlp = HyperConnection(w, "hc_ffn", self, mlp_norm)

        def run(carry: Carry, batch: Batch) -> Carry:
            return {"hidden": around_mlp(around_mixer(carry["hidden"], mixer, batch), mlp, batch)}

        return run

    def mixer(self, w: Weights, index: int) -> Branch:
        if self.layer_types[index] == "linear_attention":
            return KimiDeltaAttention(w, self, (self.linear_attn_config.num_heads,))
        attention = LatentAttention(w, self, eps=self.rms_norm_eps)
        indexer, pool = self._indexer(w / "indexer"), self.index_kpool

        def attend(x: Floats, batch: Batch) -> Floats:
            """To every position in the chosen pools, and in the unfinished one."""
            latent, entries = attention.compress(x)
            pools = np.column_stack([indexer(x, latent, batch), (batch.positions + 1) // pool])
            chosen = (pools[:, :, None] * pool + np.arange(pool)).reshape(len(x), -1)
            return attention.attend(x, latent, entries, batch, chosen.astype(np.int32))

        return attend

    def _indexer(self, w: Weights) -> Indexer:
        dim, pool = self.index_head_dim, self.index_kpool
        names = "wk.weight", "index_kpool_compress_gate"
        project = w.matrix("keys", *(w.tensor(name, dim, self.hidden_size) for name in names))
        norm = LayerNorm(w / "k_norm", dim, 1e-6)
        entries = PooledEntries(w, w.array("index_kpool_compress_ape", pool, dim))

        def remember_keys(x: Floats, batch: Batch) -> Caches:
            keys_and_logits = project(x)
            norm.in_place(keys_and_logits[:, :dim])
            return entries.remember(keys_and_logits, batch)

        return Indexer(w, self, remember_keys, self.index_topk // pool)
