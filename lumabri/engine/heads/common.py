"""The head of DeepSeek V3, which GLM and Qwen took over: one more layer of the trunk's design."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lumabri.engine.blocks.decoder import DecoderEnds, DecoderLayer, layer_norms
from lumabri.engine.blocks.hyper import HyperEnds
from lumabri.engine.blocks.norm import OffsetRMSNorm, RMSNorm
from lumabri.engine.families import deepseek_v3, glm4_moe, glm5_next, qwen3_5_moe
from lumabri.engine.family import Ends, Family, Layer
from lumabri.engine.heads.chain import Chain
from lumabri.engine.heads.head import Head, HeadState
from lumabri.engine.run.batch import Batch
from lumabri.engine.seams import Carry, Experts
from lumabri.engine.weights import Weights
from lumabri.kernels import Floats

# The head's layer has experts, full attention, and an indexer of its own if the trunk has any.
_BODY: dict[str, Any] = {
    "num_hidden_layers": 1,
    "first_k_dense_replace": 0,
    "mlp_layer_types": None,
    "layer_types": ("full_attention",),
    "indexer_types": ("full",),
}


class _Names(NamedTuple):
    layer: str
    embedding_norm: str
    hidden_norm: str
    join: str
    last_norm: str


def _names(trunk: Family) -> _Names | None:
    if isinstance(trunk, qwen3_5_moe.Model):
        norms = "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden"
        return _Names("mtp.layers.0", *norms, "mtp.fc", "mtp.norm")
    if isinstance(trunk, deepseek_v3.Model | glm4_moe.Model | glm5_next.Model):
        layer = f"{trunk.ROOT}.layers.{trunk.num_hidden_layers}"
        own = ("enorm", "hnorm", "eh_proj", "shared_head.norm")
        return _Names(layer, *(f"{layer}.{name}" for name in own))
    return None


class CommonHead(Head):
    KIND = "common"

    def __init__(self, trunk: Family, layers: int) -> None:
        super().__init__(trunk, layers)
        self.body = replace(trunk, **{k: v for k, v in _BODY.items() if hasattr(trunk, k)})
        names = _names(trunk)
        assert names
        self._names = names

    @classmethod
    def landmarks(cls, trunk: Family) -> Sequence[str]:
        return [f"{names.join}.weight"] if (names := _names(trunk)) else []

    def published(self, name: str) -> str:
        return name.replace(f"{self.body.ROOT}.layers.0", self._names.layer, 1)

    def build(
        self, weights: Sequence[Weights], ends: Ends, experts: Experts | None
    ) -> Callable[[], HeadState]:
        depth = _Depth(weights[0], self.body, self._names, self._layer(weights[0]), ends)
        return lambda: Chain([depth], experts, recycles=True)

    def _layer(self, w: Weights) -> Layer:
        c, w = self.body, self.for_body(w)
        if not isinstance(c, glm5_next.Model):
            return c.layer(w, 0)
        w = w / c.ROOT / "layers" / 0  # Its head has a plain residual stream, unlike its trunk.
        return DecoderLayer(layer_norms(w, c), c.mixer(w / "self_attn", 0), c.feed_forward(w, 0))


class _Depth:
    """It takes rows from after the trunk's last norm, and recycles those from after its own."""

    def __init__(self, w: Weights, c: Family, names: _Names, layer: Layer, ends: Ends) -> None:
        self.merge = ends.merge if isinstance(ends, HyperEnds) else None
        plain = ends.plain if isinstance(ends, HyperEnds) else ends
        assert isinstance(plain, DecoderEnds)
        self.ends, self.layer = plain, layer
        norm = OffsetRMSNorm if isinstance(c, qwen3_5_moe.Model) else RMSNorm
        self.embedding_norm, self.hidden_norm, self.last_norm = (
            norm(w / name, c.hidden_size, c.rms_norm_eps)
            for name in (names.embedding_norm, names.hidden_norm, names.last_norm)
        )
        self.join = w.linear(names.join, c.hidden_size, 2 * c.hidden_size)
        self.hides_first_token = isinstance(c, glm5_next.Model)

    def take(self, carry: Carry) -> Floats:
        return self.ends.norm(self.merge(carry["hidden"]) if self.merge else carry["hidden"])

    def advance(self, rows: Floats, ids: NDArray[np.int32], batch: Batch) -> Floats:
        embedded = self.embedding_norm(self.ends.embedding.take(ids))
        if self.hides_first_token:
            embedded[batch.positions == 0] = 0
        joined = self.join(np.hstack([embedded, self.hidden_norm(rows)]))
        return self.last_norm(self.layer({"hidden": joined}, batch)["hidden"])

    def logits(self, rows: Floats) -> Floats:
        return self.ends.head(rows)
