"""Multi-head latent attention, in its absorbed form.

The cache holds one short vector per position. No head's keys or values are ever made from it:
each query is taken into the latent space instead, and its result brought back.
"""

import math
from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np

from lumabri.engine.blocks.entries import Entries
from lumabri.engine.blocks.norm import RMSNorm
from lumabri.engine.blocks.rope import Rope
from lumabri.engine.config import Count, Few, HeadSize
from lumabri.engine.family import Family
from lumabri.engine.run.batch import Batch, join
from lumabri.engine.weights import Weights
from lumabri.kernels import Chosen, Floats, sigmoid


@dataclass(frozen=True, kw_only=True)
class LatentConfig(Family):
    KERNELS: ClassVar = {"groups", "latents"}
    HARMLESS: ClassVar = {"head_dim", "qk_head_dim", "num_key_value_heads"}

    num_attention_heads: Few
    q_lora_rank: int | None
    kv_lora_rank: HeadSize
    qk_nope_head_dim: HeadSize
    qk_rope_head_dim: Count
    v_head_dim: HeadSize
    attention_bias: Literal[False] = False


class LatentAttention:
    """`gain` multiplies the scores. If `gated`, a sigmoid of the input multiplies the output."""

    def __init__(
        self,
        w: Weights,
        c: LatentConfig,
        rope: Rope | None = None,
        *,
        gain: float = 1,
        eps: float = 1e-6,
        gated: bool = False,
    ) -> None:
        width, heads, rank = c.hidden_size, c.num_attention_heads, c.kv_lora_rank
        own, value = c.qk_nope_head_dim, c.v_head_dim
        query, entry = own + c.qk_rope_head_dim, rank + c.qk_rope_head_dim
        self.heads, self.rank, self.own, self.entry = heads, rank, own, entry
        self.rope, self.scale = rope, gain / math.sqrt(query)

        self.q_norm = self.q_up = None
        if c.q_lora_rank:
            self.down = w.stacked("down", width, kv_a_proj_with_mqa=entry, q_a_proj=c.q_lora_rank)
            self.q_norm = RMSNorm(w / "q_a_layernorm", c.q_lora_rank, eps)
            self.q_up = w.linear("q_b_proj", heads * query, c.q_lora_rank)
        else:
            self.down = w.stacked("down", width, kv_a_proj_with_mqa=entry, q_proj=heads * query)
        self.kv_norm = RMSNorm(w / "kv_a_layernorm", rank, eps)
        self.entries = Entries(w, entry)

        up = w.tensor("kv_b_proj.weight", heads * (own + value), rank)
        by_head = [up[head * (own + value) :][: own + value] for head in range(heads)]
        self.into_latent = w.groups("into_latent", (rows[:own].T for rows in by_head))
        self.out_of_latent = w.groups("out_of_latent", (rows[own:] for rows in by_head))
        self.gate = w.linear("g_proj", heads * value, width) if gated else None
        self.output = w.linear("o_proj", width, heads * value)

    def __call__(self, x: Floats, batch: Batch) -> Floats:
        return self.attend(x, *self.compress(x), batch)

    def compress(self, x: Floats) -> tuple[Floats, Floats]:
        """The queries' latents, which an indexer reads too, and the rows' entries."""
        down = self.down(x)
        entries, queries = down[:, : self.entry].copy(), down[:, self.entry :]
        self.kv_norm.in_place(entries[:, : self.rank])
        return self.q_norm(queries) if self.q_norm else queries, entries

    def attend(
        self, x: Floats, latent: Floats, entries: Floats, batch: Batch, chosen: Chosen | None = None
    ) -> Floats:
        q = (self.q_up(latent) if self.q_up else latent).reshape(len(x), self.heads, -1)
        queries = np.empty((len(x), self.heads, self.entry), np.float32)
        queries[..., : self.rank] = self.into_latent(q[..., : self.own])
        queries[..., self.rank :] = q[..., self.own :]
        if self.rope:
            self.rope(queries.reshape(len(x), -1), batch, self.heads, self.entry, self.rank)
            self.rope(entries, batch, 1, self.entry, self.rank)

        parts = []
        for cache, first, rows in self.entries.remember(entries, batch):
            seen = None if chosen is None else chosen[rows]
            parts.append(cache.attend(queries[rows], first, self.rank, self.scale, chosen=seen))
        mixed = self.out_of_latent(join(parts)).reshape(len(x), -1)
        return self.output(mixed * sigmoid(self.gate(x)) if self.gate else mixed)
