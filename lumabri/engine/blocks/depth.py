"""Attention over depth: a branch reads a softmax's average of earlier stretches of layers.

The residual stream starts afresh every few layers. The carry has the stretch under way as
"hidden", and the finished ones as "stretches", of which the embedding is the first.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lumabri.engine.blocks.decoder import Branch, DecoderEnds, layer_norms
from lumabri.engine.family import Family
from lumabri.engine.run.batch import Batch
from lumabri.engine.seams import Carry
from lumabri.engine.weights import Weights
from lumabri.kernels import Floats, blend, rms_norm, row_sum, softmax


class DepthAttention:
    """The query is learned, and the keys are the normalised stretches."""

    def __init__(self, w: Weights, name: str, c: Family) -> None:
        norm = w.array(f"{name}_norm.weight", c.hidden_size)
        self.query = norm * w.array(f"{name}_proj.weight", 1, c.hidden_size)[0]
        self.eps = c.rms_norm_eps

    def __call__(self, stretches: Floats) -> Floats:
        scores = row_sum(rms_norm(stretches, self.query, self.eps))
        return blend(softmax(scores[:, None]), stretches)[:, 0]


class DepthLayer:
    def __init__(self, w: Weights, c: Family, mixer: Branch, mlp: Branch, afresh: bool) -> None:
        self.mixer_norm, self.mlp_norm = layer_norms(w, c)
        self.mixer_input = DepthAttention(w, "self_attention_res", c)
        self.mlp_input = DepthAttention(w, "mlp_res", c)
        self.mixer, self.mlp, self.afresh = mixer, mlp, afresh

    def __call__(self, carry: Carry, batch: Batch) -> Carry:
        before = _all_stretches(carry)
        x = self.mixer(self.mixer_norm(self.mixer_input(before)), batch)
        if self.afresh:
            carry = {"stretches": before, "hidden": x}
        else:
            carry = carry | {"hidden": carry["hidden"] + x}
        x = self.mlp(self.mlp_norm(self.mlp_input(_all_stretches(carry))), batch)
        return carry | {"hidden": carry["hidden"] + x}


@dataclass(frozen=True)
class DepthEnds:
    plain: DecoderEnds
    merge: DepthAttention

    def embed(self, ids: NDArray[np.int32]) -> Carry:
        return self.plain.embed(ids)

    def logits(self, carry: Carry) -> Floats:
        return self.plain.logits({"hidden": self.merge(_all_stretches(carry))})


def _all_stretches(carry: Carry) -> Floats:
    last: Floats = carry["hidden"][:, None]
    return np.concatenate([carry["stretches"], last], axis=1) if "stretches" in carry else last
