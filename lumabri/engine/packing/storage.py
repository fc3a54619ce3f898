"""The number formats that checkpoints come in. Decoding is exact, or one rounded multiply."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lumabri.kernels import Floats
from lumabri.kernels.tiles import BLOCK, Bytes


def _floats_of_a_byte() -> dict[str, Floats]:
    """What each of the 256 codes stands for. ml_dtypes knows, but takes a second to import."""
    codes = np.arange(256)
    exponents, mantissas = np.divmod(codes % 128, 8)
    e4m3 = np.ldexp(mantissas + 8.0 * (exponents > 0), np.maximum(exponents, 1) - 10)
    e4m3[128:] *= -1
    e8m0 = np.ldexp(1.0, codes - 127)
    e4m3[[127, 255]] = e8m0[255] = np.nan
    return {"F8_E4M3": e4m3.astype(np.float32), "F8_E8M0": e8m0.astype(np.float32)}


_BYTE_FLOATS = _floats_of_a_byte()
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
    if dtype == "BF16":  # It is the upper half of a float32.
        bits: NDArray[np.uint32] = np.left_shift(data, 16, dtype=np.uint32)
        return bits.view(np.float32)
    return _BYTE_FLOATS[dtype][data] if dtype in _BYTE_FLOATS else data.astype(np.float32)


def round_to_bf16(values: Floats) -> NDArray[np.uint16]:
    """The bits of finite values, with ties to even."""
    bits = values.view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)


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
