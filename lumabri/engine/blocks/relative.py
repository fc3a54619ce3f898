"""Inkling's attention: in place of rope, each query makes its own bias for each distance."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from lumabri import kernels
from lumabri.engine.blocks.attention import check_groups, key_value_caches
from lumabri.engine.blocks.convolution import ResidualConvolution, filters
from lumabri.engine.blocks.norm import RMSNorm
from lumabri.engine.config import Few, HeadSize, Signed
from lumabri.engine.family import Family
from lumabri.engine.run.batch import Batch, join
from lumabri.engine.weights import Weights
from lumabri.kernels import Floats, KVCache


@dataclass(frozen=True, kw_only=True)
class RelativeConfig(Family):
    KERNELS: ClassVar = {"attention", "recurrent"}

    num_attention_heads: Few
    num_key_value_heads: Few
    head_dim: HeadSize
    swa_num_attention_heads: Few
    swa_num_key_value_heads: Few
    swa_head_dim: HeadSize
    sliding_window_size: int
    d_rel: HeadSize
    rel_extent: int
    log_scaling_n_floor: int | None = None
    log_scaling_alpha: Signed = 0.1
    sconv_kernel_size: Few


class RelativeAttention:
    """A `local` layer has a window, and head sizes of its own."""

    def __init__(self, w: Weights, c: RelativeConfig, local: bool) -> None:
        heads = c.swa_num_attention_heads if local else c.num_attention_heads
        kv_heads = c.swa_num_key_value_heads if local else c.num_key_value_heads
        dim, window = (c.swa_head_dim, c.sliding_window_size) if local else (c.head_dim, 0)
        check_groups(heads, kv_heads)
        width, queries, keys, half = c.hidden_size, heads * dim, kv_heads * dim, w.half_cache
        self.heads, self.scale, self.queries, self.keys = heads, 1 / dim, queries, keys
        self.floor, self.alpha = None if local else c.log_scaling_n_floor, c.log_scaling_alpha

        self.qkv = w.stacked("qkv", width, wq_du=queries, wk_dv=keys, wv_dv=keys)
        self.convolution = ResidualConvolution(
            w, filters(w, c.sconv_kernel_size, k_sconv=keys, v_sconv=keys)
        )
        self.q_norm, self.k_norm = (
            RMSNorm(w / n, dim, c.rms_norm_eps) for n in ("q_norm", "k_norm")
        )
        self.relative = w.linear("wr_du", heads * c.d_rel, width)
        profiles = w.tensor("rel_logits_proj.proj", c.d_rel, window or c.rel_extent)
        self.by_distance = w.matrix("by_distance", profiles.T, exact=True)
        self.output = w.linear("wo_ud", width, queries)
        self.caches = key_value_caches(w, lambda: KVCache(kv_heads, dim, dim, half, window))

    def __call__(self, x: Floats, batch: Batch) -> Floats:
        qkv, relative = self.qkv(x), self.relative(x)
        q, kv = qkv[:, : self.queries], qkv[:, self.queries :]
        kv[:] = self.convolution(kv, batch)
        self.q_norm.in_place(q)
        self.k_norm.in_place(kv[:, : self.keys])
        if self.floor:  # scores sharpen with the logarithm of the length
            stretch = np.maximum((batch.positions[:, None] + 1) / self.floor, 1)
            sharpening = (1 + self.alpha * kernels.log(stretch)).astype(np.float32)
            q *= sharpening
            relative *= sharpening
        bias = self.by_distance(relative.reshape(len(x) * self.heads, -1))
        bias = bias.reshape(len(x), self.heads, -1)
        mixed = [
            cache.attend(qkv[rows], first, self.heads, self.scale, bias=bias[rows])
            for cache, first, rows in self.caches(batch)
        ]
        return self.output(join(mixed))
