"""DeepSeek V4's attention: a short window, and behind it the past in pooled entries.

All heads read one vector per entry, as key and as value. Since the value's last dimensions are
turned by its position, the output is turned back by the query's.
"""

import math
from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np
from numpy.typing import NDArray

from lumabri.engine.blocks.entries import Caches, PooledEntries
from lumabri.engine.blocks.history import trails
from lumabri.engine.blocks.indexer import Indexer, IndexerConfig
from lumabri.engine.blocks.norm import RMSNorm
from lumabri.engine.blocks.rope import Rope, RopeParameters
from lumabri.engine.config import Few, HeadSize, Positions, inconsistent
from lumabri.engine.run.batch import Batch, join
from lumabri.engine.weights import Weights
from lumabri.kernels import Floats, Latents, as_entries, rms_norm, rotate

_NEVER = 1 << 30  # a pool that no conversation fills


@dataclass(frozen=True, kw_only=True)
class CompressedConfig(IndexerConfig):
    KERNELS: ClassVar = {"groups", "latents"}

    num_attention_heads: Few
    head_dim: HeadSize
    qk_rope_head_dim: HeadSize
    sliding_window: Positions
    o_groups: Few
    o_lora_rank: int
    num_key_value_heads: Literal[1] = 1
    attention_bias: Literal[False] = False


class CompressedAttention:
    """A `pool` of 0 leaves the window alone. If `indexed`, pools overlap, and few are read."""

    def __init__(
        self, w: Weights, c: CompressedConfig, rope: RopeParameters, pool: int, indexed: bool
    ) -> None:
        width, heads, dim, rank = c.hidden_size, c.num_attention_heads, c.head_dim, c.q_lora_rank
        if c.qk_rope_head_dim > dim or heads * dim % c.o_groups:
            raise inconsistent("head_dim must hold qk_rope_head_dim, and o_groups divide the heads")
        self.c, self.half = c, w.half_cache
        self.turn = Rope(c.qk_rope_head_dim, rope, adjacent=True)
        self.turn_back = Rope(c.qk_rope_head_dim, rope, adjacent=True, backwards=True)

        self.down = w.stacked("down", width, wq_a=rank, wkv=dim)
        self.q_norm = RMSNorm(w / "q_norm", rank, c.rms_norm_eps)
        self.kv_norm = RMSNorm(w / "kv_norm", dim, c.rms_norm_eps)
        self.q_up, self.sinks = w.linear("wq_b", heads * dim, rank), w.array("attn_sink", heads)
        size = c.o_lora_rank
        by_group = w.tensor("wo_a.weight", c.o_groups * size, heads * dim // c.o_groups)
        self.narrow = w.groups("wo_a", (by_group[g * size :][:size] for g in range(c.o_groups)))
        self.output = w.linear("wo_b", width, c.o_groups * size)

        entry = as_entries(np.zeros((1, dim), np.float32), self.half)
        self.windows = trails(w, c.sliding_window - 1, entry.nbytes)
        self.past = _Compressor(w, c, dim, self.turn, pool, indexed) if pool else None
        self.indexer = None
        if indexed:
            w, dim = w / "indexer", c.index_head_dim
            keys = _Compressor(w, c, dim, self.turn, pool, overlap=True)
            self.indexer = Indexer(w, c, keys, c.index_topk, self.turn, dim - self.turn.dim)

    def __call__(self, x: Floats, batch: Batch) -> Floats:
        c, down = self.c, self.down(x)
        heads, dim, start = c.num_attention_heads, c.head_dim, c.head_dim - c.qk_rope_head_dim
        latent, own = self.q_norm(down[:, :-dim]), self.kv_norm(down[:, -dim:])
        queries = rms_norm(self.q_up(latent).reshape(len(x), heads, dim), None, c.rms_norm_eps)
        self.turn(queries.reshape(len(x), -1), batch, heads, dim, start)
        self.turn(own, batch, 1, dim, start)

        chosen = self.indexer(x, latent, batch) if self.indexer else None
        pasts = self.past(x, batch) if self.past else batch.conversations(self._no_past)
        parts = [
            past.attend(
                queries[rows],
                first,
                dim,
                1 / math.sqrt(dim),
                sinks=self.sinks,
                chosen=None if chosen is None else chosen[rows],
                recent=window.extend(as_entries(own[rows], self.half), first),
            )
            for (past, first, rows), (window, *_) in zip(pasts, self.windows(batch), strict=True)
        ]
        mixed = join(parts).reshape(len(x), -1)
        self.turn_back(mixed, batch, heads, dim, start)
        return self.output(self.narrow(mixed.reshape(len(x), c.o_groups, -1)).reshape(len(x), -1))

    def _no_past(self) -> Latents:
        return Latents(self.c.head_dim, self.half, _NEVER)


class _Compressor:
    def __init__(
        self, w: Weights, c: CompressedConfig, dim: int, rope: Rope, pool: int, overlap: bool
    ) -> None:
        w, channels = w / "compressor", (1 + overlap) * dim
        self.project = w.stacked("in", c.hidden_size, wkv=channels, wgate=channels)
        self.norm, self.rope = RMSNorm(w / "norm", dim, c.rms_norm_eps), rope
        bias = w.array("ape", pool, channels)
        self.entries = PooledEntries(w, bias, overlap, self._finish)

    def __call__(self, x: Floats, batch: Batch) -> Caches:
        return self.entries.remember(self.project(x), batch)

    def _finish(self, entries: Floats, positions: NDArray[np.int64]) -> Floats:
        entries, dim = self.norm(entries), entries.shape[1]
        rotate(entries, self.rope.table(positions), 1, dim, dim - self.rope.dim, adjacent=True)
        return entries
