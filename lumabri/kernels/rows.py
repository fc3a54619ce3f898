"""Rows as they travel: per 32 columns an f32 scale and int8 codes, or plain floats for F32.

This is the quantisation that a local product does too, so sending it loses nothing.
"""

import numpy as np

from lumabri.kernels.formats import BLOCK, Format
from lumabri.kernels.library import Floats, floats, native, pointer
from lumabri.kernels.tiles import Bytes, blocks_of

_F32 = Format.F32.number


def encoded_bytes(cols: int, *, is_f32: bool) -> int:
    return 4 * cols if is_f32 else (4 + BLOCK) * blocks_of(cols)


def encode_rows(x: Floats, *, is_f32: bool) -> Bytes:
    """A new array, in which only the last axis differs."""
    if is_f32:
        return np.array(x, np.float32, order="C").view(np.uint8)
    *others, cols = x.shape
    encoded = np.empty((*others, encoded_bytes(cols, is_f32=False)), np.uint8)
    native.lib.lk_encode_rows(floats(x), x.size // cols, cols, pointer(encoded))
    return encoded


def are_finite(data: bytes) -> bool:
    """Of the floats that these bytes are."""
    return not native.lib.lk_check_rows(_F32, data, 1, len(data) // 4)
