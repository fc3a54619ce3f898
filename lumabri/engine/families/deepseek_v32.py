"""DeepSeek V3.2: DeepSeek V3, whose attention reads only what each layer's indexer chooses."""

from dataclasses import dataclass
from typing import Literal

from lumabri.engine.blocks.decoder import DecoderLayer, layer_norms
from lumabri.engine.blocks.indexer import IndexerConfig, position_indexer
from lumabri.engine.blocks.rope import Rope
from lumabri.engine.families import deepseek_v3
from lumabri.engine.family import Layer
from lumabri.engine.run.batch import Batch
from lumabri.engine.weights import Weights
from lumabri.kernels import Floats


@dataclass(frozen=True, kw_only=True)
class Model(IndexerConfig, deepseek_v3.Model):
    layer_types: tuple[Literal["indexed_attention", "deepseek_sparse_attention"], ...] | None = None

    def layer(self, w: Weights, index: int) -> Layer:
        w = w / "model.layers" / index
        attention = self.attention(w / "self_attn")
        # The indexer pairs the two halves, although the attention pairs adjacent values.
        rope = Rope(self.qk_rope_head_dim, self.rope_parameters)
        indexer = position_indexer(w / "self_attn.indexer", self, rope)

        def attend(x: Floats, batch: Batch) -> Floats:
            latent, entries = attention.compress(x)
            return attention.attend(x, latent, entries, batch, indexer(x, latent, batch))

        return DecoderLayer(layer_norms(w, self), attend, self.feed_forward(w, index))
