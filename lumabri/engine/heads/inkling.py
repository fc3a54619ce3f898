"""Inkling's head: a dense layer for each guess."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from lumabri.engine.blocks.decoder import layer_norms
from lumabri.engine.blocks.norm import RMSNorm
from lumabri.engine.families import inkling_mm_model as inkling
from lumabri.engine.family import Ends, Family, Layer
from lumabri.engine.heads.chain import Chain
from lumabri.engine.heads.head import Head, HeadState
from lumabri.engine.run.batch import Batch
from lumabri.engine.seams import EXACT_REWIND, Carry, Experts
from lumabri.engine.weights import Weights
from lumabri.kernels import Floats


class InklingHead(Head):
    KIND = "inkling"
    HAS_EXPERTS = False

    body: inkling.Model

    def __init__(self, trunk: Family, layers: int) -> None:
        super().__init__(trunk, layers)
        assert isinstance(trunk, inkling.Model)
        self.body = replace(
            trunk,
            num_hidden_layers=layers,
            layer_types=None,
            local_layer_ids=trunk.mtp_local_layer_ids or (),
            mlp_layer_types=None,
            dense_mlp_idx=layers,
        )

    @classmethod
    def landmarks(cls, trunk: Family) -> Sequence[str]:
        most = EXACT_REWIND - 1 if isinstance(trunk, inkling.Model) else 0
        return [f"model.mtp.layers.{n}.input_proj.weight" for n in range(most)]

    def published(self, name: str) -> str:
        return re.sub(r"^model\.llm\.(layers\.[0-9]+)", r"model.mtp.\1.transformer_block", name)

    def build(
        self, weights: Sequence[Weights], ends: Ends, experts: Experts | None
    ) -> Callable[[], HeadState]:
        assert isinstance(ends, inkling.NormedEnds)
        depths = [
            _Depth(w / "model.mtp", self.body, n, self.body.layer(self.for_body(w), n), ends)
            for n, w in enumerate(weights)
        ]
        return lambda: Chain(depths, experts, recycles=False)


class _Depth:
    """An embedding passes the trunk's norm and then its own, as in vLLM and SGLang."""

    def __init__(
        self, w: Weights, c: inkling.Model, index: int, layer: Layer, ends: inkling.NormedEnds
    ) -> None:
        self.layer, self.ends, self.last_norm = layer, ends, None
        if c.chain_hidden_post_norm:
            self.last_norm = RMSNorm(w / "chain_norm", c.hidden_size, c.rms_norm_eps)
        w = w / "layers" / index
        self.hidden_norm, self.embedding_norm = layer_norms(w, c, ("hidden_norm", "embed_norm"))
        self.join = w.linear("input_proj", c.hidden_size, 2 * c.hidden_size)

    def take(self, carry: Carry) -> Floats:
        return self.ends.plain.norm(carry["hidden"])

    def advance(self, rows: Floats, ids: NDArray[np.int32], batch: Batch) -> Floats:
        embedded = self.embedding_norm(self.ends.embed(ids)["hidden"])
        joined = self.join(np.hstack([self.hidden_norm(rows), embedded]))
        rows = self.layer({"hidden": joined}, batch)["hidden"]
        return self.last_norm(rows) if self.last_norm else rows

    def logits(self, rows: Floats) -> Floats:
        return self.ends.plain.head(rows) / np.float32(self.ends.plain.logit_divisor)
