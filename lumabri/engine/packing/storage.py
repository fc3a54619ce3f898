"""The number formats that checkpoints come in. Decoding is exact, or one rounded multiply."""

from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from lumabri.kernels import Floats
from lumabri.kernels.tiles import BLOCK, Bytes

_BITS_OF = {
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
}
_E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)


class StoredTensor(NamedTuple):
    """A tensor as its file has it."""

    dtype: str
    data: NDArray[Any]


class Mxfp4(NamedTuple):
    codes: Bytes  # [rows, cols], one to a byte
    exponents: Bytes  # [rows, cols / 32]

    def values(self) -> Floats:
        scales = widen("F8_E8M0", self.exponents)
        return _E2M1[self.codes] * np.repeat(scales, BLOCK, axis=1)


def spellings(name: str) -> list[tuple[str, ...]]:
    """The ways to store the tensor `name`: as codes and scales, or else plainly."""
    return [
        (name, f"{name}_scale_inv"),  # FP8
        (name, f"{name}_scale"),  # FP8, as compressed-tensors and FBGEMM write it
        (name, f"{name.removesuffix('weight')}scale"),  # DeepSeek V4: FP8 or MXFP4
        (f"{name}_packed", f"{name}_scale", f"{name}_shape"),  # Kimi K2.5: 4-bit integers
        (f"{name}_packed", f"{name}_scale"),  # Kimi K3: MXFP4
        (f"{name}_blocks", f"{name}_scales"),  # gpt-oss: MXFP4, and transposed
        (name,),
    ]


def widen(dtype: str, data: NDArray[Any]) -> Floats:
    return (data.view(_BITS_OF[dtype]) if dtype in _BITS_OF else data).astype(np.float32)


def scale_fp8(
    codes: Floats, scales: Floats, block: tuple[int, ...], rows: range, cols: range
) -> Floats:
    """Part of a matrix with one scale for each block. The last blocks may be partial."""
    by_row: Floats = np.repeat(scales[np.array(rows) // block[0]], block[1], axis=1)
    return codes * by_row[:, cols.start : cols.stop : cols.step]


def unpack_mxfp4(pairs: NDArray[Any], exponents: Bytes) -> Mxfp4:
    return Mxfp4(_nibbles(pairs), exponents)


def unpack_int4(words: NDArray[Any]) -> NDArray[np.int8]:
    """Each is stored as 8 more than it is."""
    return _nibbles(words).view(np.int8) - np.int8(8)


def _nibbles(packed: NDArray[Any]) -> Bytes:
    """The even column is in the low nibble."""
    pairs = packed.view(np.uint8)
    return np.stack([pairs & 15, pairs >> 4], axis=-1).reshape(len(pairs), -1)
