"""Normalisation."""

import numpy as np

from lumabri.engine.weights import Weights
from lumabri.kernels import Floats, rms_norm, row_sum


class RMSNorm:
    def __init__(self, w: Weights, width: int, eps: float) -> None:
        self.weight, self.eps = w.array("weight", width), eps

    def __call__(self, x: Floats) -> Floats:
        return rms_norm(x, self.weight, self.eps)

    def in_place(self, x: Floats) -> None:
        """Normalise each run of `width` columns alone, such as the heads in part of a row."""
        x[:] = self(x.reshape(-1, self.weight.size)).reshape(x.shape)


class OffsetRMSNorm(RMSNorm):
    """The checkpoint holds each weight less one."""

    def __init__(self, w: Weights, width: int, eps: float) -> None:
        super().__init__(w, width, eps)
        self.weight = self.weight + np.float32(1)


class PlainRMSNorm(RMSNorm):
    """The checkpoint holds no weights for it."""

    def __init__(self, w: Weights, width: int, eps: float) -> None:
        self.weight, self.eps = np.ones(width, np.float32), eps


class LayerNorm(RMSNorm):
    def __init__(self, w: Weights, width: int, eps: float) -> None:
        super().__init__(w, width, eps)
        self.bias = w.array("bias", width)

    def __call__(self, x: Floats) -> Floats:
        mean = row_sum(x)[..., None] / np.float32(self.weight.size)
        return super().__call__(x - mean) + self.bias
