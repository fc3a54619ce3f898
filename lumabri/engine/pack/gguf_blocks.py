"""The blocks of GGUF's quantised types, read into our formats with every value kept."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, quants
from numpy.typing import NDArray

from lumabri.errors import BadInput
from lumabri.kernels.formats import FORMATS, Format
from lumabri.kernels.quantized import Quantized
from lumabri.kernels.tiles import Bytes

Fields = dict[str, NDArray[Any]]
"""The arrays of a `Quantized`, but with a row for each of GGUF's blocks."""


@cache
def format_of(kind: GGMLQuantizationType) -> Format | None:
    """None for floats, and for a type that no format holds."""
    if kind.name not in _TYPES:
        return None
    format = FORMATS[_TYPES[kind.name][0]]
    if not format.entry_cols:
        return format
    if not format.is_grid:
        return format.with_codebook(np.array(quants.IQ4_NL.kvalues, np.int8).tobytes())
    grid_type = getattr(quants, kind.name)
    grid_type.init_grid()
    grid = grid_type.grid.astype(np.int8).tobytes()
    return format.with_codebook(grid.ljust(format.entry_cols << format.bits, b"\0"))


def from_blocks(kind: GGMLQuantizationType, raw: Bytes) -> Quantized:
    """`raw` is [rows, bytes], of a type that has a format."""
    format, (_, read) = format_of(kind), _TYPES[kind.name]
    assert format
    blocks = np.ascontiguousarray(raw).reshape(-1, GGML_QUANT_SIZES[kind][1])
    fields = {name: array.reshape(len(raw), -1) for name, array in read(blocks).items()}
    if format == Format.MXFP4:
        is_finite = fields["scales"].max() < 255
    else:
        is_finite = all(np.isfinite(fields.get(name, 0)).all() for name in ("scales", "mins"))
    if not is_finite:
        raise BadInput("a scale is infinite or not a number; download the file again")
    return Quantized(format, **fields)


def _cut(blocks: Bytes, *sizes: int) -> list[Bytes]:
    """Fields of these sizes, and then the rest."""
    return [np.ascontiguousarray(part) for part in np.hsplit(blocks, np.cumsum(sizes))]


def _unpack(packed: Bytes, bits: int, run: int = 1) -> Bytes:
    """Each `run` of bytes gives the lowest `bits` of all its bytes, then the next, and so on."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    fields: NDArray[Any] = packed.reshape(len(packed), -1, 1, run) >> shifts & (1 << bits) - 1
    return fields.reshape(len(packed), -1)


def _half(pair: Bytes) -> NDArray[np.float16]:
    return pair.view(np.float16)


def _q8_0(blocks: Bytes) -> Fields:
    scale, codes = _cut(blocks, 2)
    return {"scales": _half(scale), "codes": codes}


def _q4_0(blocks: Bytes) -> Fields:
    scale, codes = _cut(blocks, 2)
    return {"scales": _half(scale), "codes": _unpack(codes, 4, 16)}


def _q4_1(blocks: Bytes) -> Fields:
    scale, least, codes = _cut(blocks, 2, 2)
    return {"scales": _half(scale), "mins": _half(least), "codes": _unpack(codes, 4, 16)}


def _q5_0(blocks: Bytes) -> Fields:
    scale, high, low = _cut(blocks, 2, 4)
    return {"scales": _half(scale), "codes": _unpack(low, 4, 16) | _unpack(high, 1) << 4}


def _q5_1(blocks: Bytes) -> Fields:
    scale, least, high, low = _cut(blocks, 2, 2, 4)
    codes = _unpack(low, 4, 16) | _unpack(high, 1) << 4
    return {"scales": _half(scale), "mins": _half(least), "codes": codes}


def _mxfp4(blocks: Bytes) -> Fields:
    exponent, codes = _cut(blocks, 1)
    return {"scales": exponent, "codes": _unpack(codes, 4, 16)}


def _q2_k(blocks: Bytes) -> Fields:
    both, codes, scale, least = _cut(blocks, 16, 64, 2)
    first, second = both[:, 0::2], both[:, 1::2]  # the halves of each block of 32
    return {
        "codes": _unpack(codes, 2, 32),
        "scales": _half(scale),
        "mins": -_half(least),
        "factors": first & 15 | second << 4,
        "min_factors": first >> 4 | second & 0xF0,
    }


def _q3_k(blocks: Bytes) -> Fields:
    high, low, low_factors, high_factors, scale = _cut(blocks, 32, 64, 8, 4)
    return {
        "codes": _unpack(low, 2, 32) | _unpack(high, 1, 32) << 2,
        "scales": _half(scale),
        "factors": (_unpack(low_factors, 4, 8) | _unpack(high_factors, 2, 4) << 4) - 32,
    }


def _q4_k(blocks: Bytes) -> Fields:
    head, codes = _cut(blocks, 16)
    return _six_bit_factors(head) | {"codes": _unpack(codes, 4, 32)}


def _q5_k(blocks: Bytes) -> Fields:
    head, high, low = _cut(blocks, 16, 32)
    return _six_bit_factors(head) | {"codes": _unpack(low, 4, 32) | _unpack(high, 1, 32) << 4}


def _six_bit_factors(head: Bytes) -> Fields:
    """The last four blocks have a nibble each, and the two spare bits of the first four's bytes."""
    scale, least, factors, min_factors, nibbles = _cut(head, 2, 2, 4, 4)
    return {
        "scales": _half(scale),
        "mins": -_half(least),
        "factors": np.hstack([factors & 63, nibbles & 15 | factors >> 6 << 4]),
        "min_factors": np.hstack([min_factors & 63, nibbles >> 4 | min_factors >> 6 << 4]),
    }


def _q6_k(blocks: Bytes) -> Fields:
    low, high, factors, scale = _cut(blocks, 128, 64, 16)
    codes = _unpack(low, 4, 64) | _unpack(high, 2, 32) << 4
    return {"codes": codes, "scales": _half(scale), "factors": factors}


def _iq4_xs(blocks: Bytes) -> Fields:
    scale, high, low, codes = _cut(blocks, 2, 2, 4)
    factors = (_unpack(low, 4) | _unpack(high, 2) << 4) - 32
    return {"codes": _unpack(codes, 4, 16), "scales": _half(scale), "factors": factors}


def _iq2_xxs(blocks: Bytes) -> Fields:
    scale, rest = _cut(blocks, 2)
    indices, words = _cut(rest.reshape(-1, 8), 4)
    return _signs_and_factor(words) | {"codes": indices, "scales": _half(scale)}


def _iq2_xs(blocks: Bytes) -> Fields:
    scale, entries, factors = _cut(blocks, 2, 64)
    words = entries.view(np.uint16)
    signs = _even_signs(words >> 9)
    return {"codes": words & 511, "signs": signs, "scales": _half(scale), "factors": factors}


def _iq2_s(blocks: Bytes) -> Fields:
    scale, low, signs, high, factors = _cut(blocks, 2, 32, 32, 8)
    codes = low | _unpack(high, 2).astype(np.uint16) << 8
    return {"codes": codes, "signs": _unpack(signs, 1), "scales": _half(scale), "factors": factors}


def _iq3_xxs(blocks: Bytes) -> Fields:
    scale, indices, words = _cut(blocks, 2, 64)
    return _signs_and_factor(words) | {"codes": indices, "scales": _half(scale)}


def _iq3_s(blocks: Bytes) -> Fields:
    scale, low, high, signs, factors = _cut(blocks, 2, 64, 8, 32)
    return {
        "codes": low | _unpack(high, 1).astype(np.uint16) << 8,
        "signs": _unpack(signs, 1),
        "scales": _half(scale),
        "factors": 2 * _unpack(factors, 4) + 1,
    }


def _signs_and_factor(packed: Bytes) -> Fields:
    """A word for each block of 32: four times seven signs, and then a nibble."""
    words = packed.view(np.uint32).reshape(-1, 1)
    signs = _even_signs(words >> np.arange(0, 28, 7, dtype=np.uint32) & 127)
    return {"signs": signs, "factors": (2 * (words >> 28) + 1).astype(np.uint8)}


def _even_signs(sevens: NDArray[Any]) -> Bytes:
    """The eighth sign makes the number of minuses even."""
    return _unpack(sevens.astype(np.uint8) | np.bitwise_count(sevens) << 7, 1)


_TYPES: dict[str, tuple[str, Callable[[Bytes], Fields]]] = {
    "Q8_0": ("Q8", _q8_0),
    "Q4_0": ("INT4", _q4_0),
    "Q4_1": ("MIN4", _q4_1),
    "Q5_0": ("INT5", _q5_0),
    "Q5_1": ("MIN5", _q5_1),
    "MXFP4": ("MXFP4", _mxfp4),
    "Q2_K": ("K2", _q2_k),
    "Q3_K": ("K3", _q3_k),
    "Q4_K": ("K4", _q4_k),
    "Q5_K": ("K5", _q5_k),
    "Q6_K": ("K6", _q6_k),
    "IQ4_NL": ("TABLE4", _q4_0),
    "IQ4_XS": ("TABLE4K", _iq4_xs),
    "IQ2_XXS": ("GRID8X256", _iq2_xxs),
    "IQ2_XS": ("GRID8X1024", _iq2_xs),
    "IQ2_S": ("GRID8X1024", _iq2_s),
    "IQ3_XXS": ("GRID4X256", _iq3_xxs),
    "IQ3_S": ("GRID4X512", _iq3_s),
}
