"""GLM-5.2: GLM-4.7-Flash with an indexer, whose choice the next few layers may share."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from lumabri.engine.blocks.decoder import layer_norms
from lumabri.engine.blocks.indexer import IndexerConfig, position_indexer
from lumabri.engine.blocks.rope import Rope
from lumabri.engine.config import Count, inconsistent
from lumabri.engine.families import glm4_moe_lite
from lumabri.engine.family import CarryShapes, Layer
from lumabri.engine.run.batch import Batch
from lumabri.engine.seams import Carry
from lumabri.engine.weights import Weights
from lumabri.errors import BadInput


@dataclass(frozen=True, kw_only=True)
class Model(IndexerConfig, glm4_moe_lite.Model):
    REVISION = 1

    first_k_dense_replace: Count = 3
    indexer_types: tuple[Literal["full", "shared"], ...] | None = None
    index_topk_freq: int = 1
    index_skip_topk_offset: Count = 2
    layer_types: tuple[Literal["indexed_attention", "deepseek_sparse_attention"], ...] | None = None
    indexer_rope_interleave: Literal[True] = True
    use_indexer: bool = True  # Our own key, for weights that lack it. Attention is then dense.

    def shares_choice(self, layer: int) -> bool:
        if layer >= self.num_hidden_layers or not self.use_indexer:
            return False
        if self.indexer_types:
            return self.indexer_types[layer] == "shared"
        return max(0, layer + 1 - self.index_skip_topk_offset) % self.index_topk_freq != 0

    def carry(self, layer: int) -> CarryShapes:
        chosen: CarryShapes = {"chosen": (np.int32, (self.index_topk,))}
        return super().carry(layer) | (chosen if self.shares_choice(layer) else {})

    def layer(self, w: Weights, index: int) -> Layer:
        if not self.use_indexer:
            return super().layer(w, index)
        if self.shares_choice(0):
            raise inconsistent("the first layer needs an indexer of its own")
        return _Layer(w / "model.layers" / index, self, index)


class _Layer:
    def __init__(self, w: Weights, c: Model, index: int) -> None:
        self.attention_norm, self.mlp_norm = layer_norms(w, c)
        self.attention, self.mlp = c.attention(w / "self_attn"), c.feed_forward(w, index)
        self.indexer = None
        if not c.shares_choice(index):
            rope = Rope(c.qk_rope_head_dim, c.rope_parameters, adjacent=True)
            self.indexer = position_indexer(w / "self_attn.indexer", c, rope)
        self.passes_choice = c.shares_choice(index + 1)

    def __call__(self, carry: Carry, batch: Batch) -> Carry:
        x = self.attention_norm(carry["hidden"])
        latent, entries = self.attention.compress(x)
        chosen = self.indexer(x, latent, batch) if self.indexer else carry["chosen"]
        if (chosen[:, 0] < 0).any() or (chosen.max(axis=1) > batch.positions).any():
            raise BadInput(
                "a row attends to no position, or a later one; send the indexer's choice"
            )
        x = carry["hidden"] + self.attention.attend(x, latent, entries, batch, chosen)
        x += self.mlp(self.mlp_norm(x), batch)
        return {"hidden": x, "chosen": chosen} if self.passes_choice else {"hidden": x}
