"""Hyper-connections: several residual streams, which each branch reads, writes and stirs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from lumabri.engine.blocks.decoder import DecoderEnds
from lumabri.engine.blocks.norm import RMSNorm
from lumabri.engine.config import Few
from lumabri.engine.family import CarryShapes, Family
from lumabri.engine.seams import Carry
from lumabri.engine.weights import Weights
from lumabri.kernels import Floats, blend, rms_norm, sigmoid, sinkhorn, softmax


@dataclass(frozen=True, kw_only=True)
class HyperConfig(Family):
    KERNELS: ClassVar = {"streams"}

    hc_mult: Annotated[int, 1, 64]
    hc_sinkhorn_iters: Few
    hc_eps: float

    def carry(self, layer: int) -> CarryShapes:
        return {"hidden": (np.float32, (self.hc_mult, self.hidden_size))}


class StreamReader:
    """Makes logits from all the streams, in groups that have a scale each.

    The first group weighs the streams, to make one row of them.
    """

    def __init__(self, w: Weights, name: str, c: HyperConfig, groups: list[int]) -> None:
        logits = w.tensor(f"{name}_fn", sum(groups), c.hc_mult * c.hidden_size)
        self.matrix, self.bias = (
            w.matrix(name, logits, exact=True),
            w.array(f"{name}_base", sum(groups)),
        )
        self.scales = np.repeat(w.array(f"{name}_scale", len(groups)), groups)
        self.norm_eps, self.eps = c.rms_norm_eps, np.float32(c.hc_eps)

    def __call__(self, streams: Floats) -> tuple[Floats, Floats]:
        """The row, and the other groups' logits."""
        rows, count, _ = streams.shape
        flat = rms_norm(streams.reshape(rows, -1), None, self.norm_eps)
        logits = self.matrix(flat) * self.scales + self.bias
        weights = sigmoid(logits[:, None, :count]) + self.eps
        return blend(weights, streams)[:, 0], logits[:, count:]


class HyperConnection:
    def __init__(self, w: Weights, name: str, c: HyperConfig, norm: RMSNorm) -> None:
        self.read = StreamReader(w, name, c, [c.hc_mult, c.hc_mult, c.hc_mult * c.hc_mult])
        self.norm, self.steps, self.eps = norm, c.hc_sinkhorn_iters, c.hc_eps

    def __call__(self, streams: Floats, branch: Callable[..., Floats], *arguments: Any) -> Floats:
        rows, count, _ = streams.shape
        x, logits = self.read(streams)
        stirring = softmax(logits[:, count:].reshape(rows, count, count)) + np.float32(self.eps)
        out = blend(sinkhorn(stirring, self.steps, self.eps).swapaxes(1, 2), streams)
        out += 2 * sigmoid(logits[:, :count, None]) * branch(self.norm(x), *arguments)[:, None]
        return out


def mean_of_streams(streams: Floats) -> Floats:
    rows, count, _ = streams.shape
    return blend(np.full((rows, 1, count), 1 / count, np.float32), streams)[:, 0]


@dataclass(frozen=True)
class HyperEnds:
    """Every stream starts as the embedding, and `merge` makes one row of them at the end."""

    plain: DecoderEnds
    streams: int
    merge: Callable[[Floats], Floats]

    def embed(self, ids: NDArray[np.int32]) -> Carry:
        return {"hidden": np.repeat(self.plain.embed(ids)["hidden"][:, None], self.streams, axis=1)}

    def logits(self, carry: Carry) -> Floats:
        return self.plain.logits({"hidden": self.merge(carry["hidden"])})
