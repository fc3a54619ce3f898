"""The head of DeepSeek V4's first release: one more layer, which goes on from all the streams."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from lumabri.engine.blocks.decoder import layer_norms
from lumabri.engine.blocks.hyper import HyperEnds, StreamReader
from lumabri.engine.blocks.norm import RMSNorm
from lumabri.engine.families import deepseek_v4
from lumabri.engine.family import Ends, Family, Layer
from lumabri.engine.heads.chain import Chain
from lumabri.engine.heads.head import Head, HeadState
from lumabri.engine.run.batch import Batch
from lumabri.engine.seams import Carry, Experts
from lumabri.engine.weights import Weights
from lumabri.kernels import Floats


class V4Head(Head):
    """The layers of either of V4's heads attend to a window alone, and are routed by score."""

    body: deepseek_v4.Model

    def __init__(self, trunk: Family, layers: int) -> None:
        super().__init__(trunk, layers)
        assert isinstance(trunk, deepseek_v4.Model)
        self.body = replace(
            trunk,
            num_hidden_layers=layers,
            layer_types=tuple("sliding_attention" for _ in range(layers)),
            mlp_layer_types=None,
            num_hash_layers=0,
        )

    def published(self, name: str) -> str:
        return re.sub(r"^layers\.", "mtp.", name)

    def own_ends(self, w: Weights, ends: Ends) -> HyperEnds:
        """The trunk's two matrices, with the merge and the norm that are in `w`."""
        assert isinstance(ends, HyperEnds)
        c = self.body
        read = StreamReader(w, "hc_head", c, [c.hc_mult])
        plain = replace(ends.plain, norm=RMSNorm(w / "norm", c.hidden_size, c.rms_norm_eps))
        return HyperEnds(plain, c.hc_mult, lambda streams: read(streams)[0])


class StreamsHead(V4Head):
    KIND = "deepseek_v4"

    @classmethod
    def landmarks(cls, trunk: Family) -> Sequence[str]:
        return ["mtp.0.h_proj.weight"] if isinstance(trunk, deepseek_v4.Model) else []

    def build(
        self, weights: Sequence[Weights], ends: Ends, experts: Experts | None
    ) -> Callable[[], HeadState]:
        w, layer = weights[0] / "mtp.0", self.body.layer(self.for_body(weights[0]), 0)
        depth = _Depth(w, self.body, layer, self.own_ends(w, ends))
        return lambda: Chain([depth], experts, recycles=True)


class _Depth:
    def __init__(self, w: Weights, c: Family, layer: Layer, ends: HyperEnds) -> None:
        self.layer, self.ends, width = layer, ends, c.hidden_size
        self.embedding_norm, self.hidden_norm = layer_norms(w, c, ("enorm", "hnorm"))
        self.from_embedding = w.linear("e_proj", width, width)
        self.from_hidden = w.linear("h_proj", width, width)

    def take(self, carry: Carry) -> Floats:
        return carry["hidden"]

    def advance(self, rows: Floats, ids: NDArray[np.int32], batch: Batch) -> Floats:
        embedded = self.from_embedding(self.embedding_norm(self.ends.plain.embedding.take(ids)))
        streams = self.from_hidden(self.hidden_norm(rows.reshape(-1, rows.shape[-1])))
        joined = streams.reshape(rows.shape) + embedded[:, None]
        return self.layer({"hidden": joined}, batch)["hidden"]

    def logits(self, rows: Floats) -> Floats:
        return self.ends.logits({"hidden": rows})
