"""The indexer: a cheap attention that picks the entries for the real one to read."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from lumabri.engine.blocks.entries import Caches, Entries
from lumabri.engine.blocks.norm import LayerNorm
from lumabri.engine.blocks.rope import Rope
from lumabri.engine.config import Few, HeadSize, Positions, inconsistent
from lumabri.engine.family import Family
from lumabri.engine.run.batch import Batch, join
from lumabri.engine.weights import Weights
from lumabri.kernels import Chosen, Floats


@dataclass(frozen=True, kw_only=True)
class IndexerConfig(Family):
    HARMLESS: ClassVar = {"index_share_for_mtp_iteration"}

    q_lora_rank: int
    index_n_heads: Few
    index_head_dim: HeadSize
    index_topk: Positions


class Indexer:
    """`keys` remembers the keys of a layer's input. `rope` turns each query from `start` on.

    The constants by which other engines scale the scores are left out: they change no ranking.
    """

    def __init__(
        self,
        w: Weights,
        c: IndexerConfig,
        keys: Callable[[Floats, Batch], Caches],
        budget: int,
        rope: Rope | None = None,
        start: int = 0,
    ) -> None:
        self.heads, self.dim = c.index_n_heads, c.index_head_dim
        if rope and rope.dim > self.dim:
            raise inconsistent("index_head_dim must be at least qk_rope_head_dim")
        self.queries = w.linear("wq_b", self.heads * self.dim, c.q_lora_rank)
        self.weights = w.linear("weights_proj", self.heads, c.hidden_size, exact=True)
        self.keys, self.budget, self.rope, self.start = keys, budget, rope, start

    def __call__(self, x: Floats, latent: Floats, batch: Batch) -> Chosen:
        queries, weights = self.queries(latent), self.weights(x)
        if self.rope:
            self.rope(queries, batch, self.heads, self.dim, self.start)
        queries = queries.reshape(len(x), self.heads, self.dim)
        return join(
            [
                cache.choose(queries[rows], weights[rows], first, self.budget)
                for cache, first, rows in self.keys(x, batch)
            ]
        )


def position_indexer(w: Weights, c: IndexerConfig, rope: Rope) -> Indexer:
    """DeepSeek V3.2's, which keeps a key for every position."""
    dim = c.index_head_dim
    project, norm = w.linear("wk", dim, c.hidden_size), LayerNorm(w / "k_norm", dim, 1e-6)
    entries = Entries(w, dim)

    def remember_keys(x: Floats, batch: Batch) -> Caches:
        keys = norm(project(x))
        rope(keys, batch, 1, dim)
        return entries.remember(keys, batch)

    return Indexer(w, c, remember_keys, c.index_topk, rope)
