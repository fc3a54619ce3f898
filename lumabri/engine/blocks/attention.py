"""Grouped-query attention."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

from lumabri.engine.blocks.history import Bounded
from lumabri.engine.blocks.mlp import Projection, with_bias
from lumabri.engine.blocks.norm import RMSNorm
from lumabri.engine.blocks.rope import Rope, RopeConfig
from lumabri.engine.config import Few, HeadSize, inconsistent
from lumabri.engine.run.batch import Batch, join
from lumabri.engine.weights import Weights
from lumabri.kernels import Floats, KVCache, sigmoid

Adjustment = Callable[[Floats], None]
"""Changes each row of queries, keys and values in place, before they turn."""


@dataclass(frozen=True, kw_only=True)
class AttentionConfig(RopeConfig):
    KERNELS: ClassVar = {"attention"}

    num_attention_heads: Few
    num_key_value_heads: Few
    head_dim: HeadSize | None = None
    attention_bias: bool = False

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def value_size(self) -> int:
        return self.head_size

    @property
    def turning_size(self) -> int:
        """How many of a head's values the rope is given."""
        return self.rope_parameters.turning_size(self.head_size)

    @property
    def query_width(self) -> int:
        return self.num_attention_heads * self.head_size

    @property
    def key_width(self) -> int:
        return self.num_key_value_heads * self.head_size


class Attention:
    """If `gated`, each head's rows of `q_proj` are followed by those of a gate on its output.

    `values` names the matrix that makes the values.
    """

    def __init__(
        self,
        w: Weights,
        c: AttentionConfig,
        *,
        scale: float | None = None,
        window: int | None = None,
        sinks: Floats | None = None,
        adjust: Adjustment | None = None,
        gated: bool = False,
        output_bias: bool = True,
        values: str = "v_proj",
    ) -> None:
        width, dim, queries, keys = c.hidden_size, c.head_size, c.query_width, c.key_width
        self.heads, self.kv_heads, self.head_dim = c.num_attention_heads, c.num_key_value_heads, dim
        check_groups(self.heads, self.kv_heads)
        self.rope = Rope(c.turning_size, c.rope_parameters)
        self.scale, self.window = scale or 1 / math.sqrt(dim), window or 0
        self.sinks, self.adjust, self.half = sinks, adjust, w.half_cache
        # A method would make a cycle, which would keep the weights mapped after a close.
        self.new_cache = partial(KVCache, self.kv_heads, dim, c.value_size, self.half, self.window)
        self.caches = key_value_caches(w, self.new_cache)

        q = w.tensor("q_proj.weight", (1 + gated) * queries, width)
        heads = [q[start : start + 2 * dim] for start in range(0, 2 * queries, 2 * dim)]
        k = w.tensor("k_proj.weight", keys, width)
        v = w.tensor(f"{values}.weight", self.kv_heads * c.value_size, width)
        q_parts = [head[:dim] for head in heads] if gated else [q]
        self.qkv: Projection = w.matrix("qkv", *q_parts, k, v)
        self.gate = w.matrix("gate", *(h[dim:] for h in heads)) if gated else None
        self.output: Projection = w.linear("o_proj", width, self.heads * c.value_size)
        if c.attention_bias:
            self.qkv = with_bias(self.qkv, w, q_proj=queries, k_proj=keys, v_proj=keys)
        if c.attention_bias and output_bias:
            self.output = with_bias(self.output, w, o_proj=width)

    def __call__(self, x: Floats, batch: Batch) -> Floats:
        qkv = self.qkv(x)
        if self.adjust:
            self.adjust(qkv)
        self.rope(qkv, batch, self.heads + self.kv_heads, self.head_dim)
        mixed = [
            cache.attend(qkv[rows], first, self.heads, self.scale, self.sinks)
            for cache, first, rows in self.caches(batch)
        ]
        return self.output(join(mixed) * sigmoid(self.gate(x)) if self.gate else join(mixed))


def key_value_caches(
    w: Weights, new_cache: Callable[[], KVCache]
) -> Callable[[Batch], Iterator[tuple[KVCache, int, slice]]]:
    """As `Batch.conversations`, with bookmarks if the caches have a window."""
    size = new_cache().size
    if size.most_steps:
        return Bounded(w, new_cache, size)
    w.caches.append(size)
    return lambda batch: batch.conversations(new_cache)


@dataclass(frozen=True)
class QueryKeyNorms:
    """The commonest `Adjustment`, and the one that a fused layer can make."""

    config: AttentionConfig
    of_queries: RMSNorm
    of_keys: RMSNorm

    def __call__(self, qkv: Floats) -> None:
        queries, keys = self.config.query_width, self.config.key_width
        self.of_queries.in_place(qkv[:, :queries])
        self.of_keys.in_place(qkv[:, queries : queries + keys])


def head_norms(w: Weights, c: AttentionConfig, norm: type[RMSNorm] = RMSNorm) -> QueryKeyNorms:
    """Normalise each head of the queries and keys."""
    q_norm, k_norm = (norm(w / name, c.head_size, c.rms_norm_eps) for name in ("q_norm", "k_norm"))
    return QueryKeyNorms(c, q_norm, k_norm)


def projection_norms(w: Weights, c: AttentionConfig) -> QueryKeyNorms:
    """Normalise the queries across all their heads at once, and likewise the keys."""
    q_norm = RMSNorm(w / "q_norm", c.query_width, c.rms_norm_eps)
    return QueryKeyNorms(c, q_norm, RMSNorm(w / "k_norm", c.key_width, c.rms_norm_eps))


def check_groups(heads: int, key_heads: int) -> None:
    if heads % key_heads:
        raise inconsistent(f"{heads} heads cannot share {key_heads} heads of keys evenly")
