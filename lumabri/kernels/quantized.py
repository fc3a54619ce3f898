"""Rows of weights as codes and scales, before they are laid out for the kernels."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lumabri.errors import BadInput
from lumabri.kernels.formats import BLOCK, FORMATS, SUPERBLOCK, Factors, Format
from lumabri.kernels.library import Floats, check, ffi, floats, native, pointer, require

ROUNDED_FORMATS = Format.Q8, Format.Q4, Format.K4, Format.K5
"""Those that can be made from floats. The others only hold codes that were published."""


class Quantized(NamedTuple):
    """`Format` says what the arrays mean. Each has a row for each row of weights.

    The columns are padded to whole blocks.
    """

    format: Format
    codes: NDArray[Any]  # unsigned: one for each column, or for each entry of a grid
    scales: NDArray[Any]  # for each superblock: f16, or in MXFP4 an exponent's byte
    mins: NDArray[np.float16] | None = None
    factors: NDArray[np.uint8] | None = None  # `Factors.size_bytes` for each block
    min_factors: NDArray[np.uint8] | None = None
    signs: NDArray[np.uint8] | None = None  # in a grid: 1 for each negative column, and else 0

    def values(self) -> Floats:
        format, rows = self.format, len(self.codes)
        values: Floats = format.levels[self.codes].reshape(rows, -1).astype(np.float32)
        cols = values.shape[1]
        if self.signs is not None:
            values = np.where(self.signs, -values, values)
        if format == Format.MXFP4:  # whose levels are doubled
            scales = (self.scales.astype(np.uint32) << 23).view(np.float32) * np.float32(0.5)
        else:
            scales = self.scales.astype(np.float32) / np.float32(format.divisor)
        values *= self._by_column(scales, self.factors)[:, :cols]
        if self.mins is not None:
            values += self._by_column(self.mins.astype(np.float32), self.min_factors)[:, :cols]
        return values

    def _by_column(self, scales: Floats, stored: NDArray[np.uint8] | None) -> Floats:
        if stored is None:
            return np.repeat(scales, BLOCK, axis=1)
        kind = self.format.factors
        if kind in (Factors.BYTE, Factors.TWO_BYTES):
            factors: NDArray[Any] = stored.view(np.int8)
        else:
            factors = np.stack([stored & 15, stored >> 4], axis=-1).reshape(len(stored), -1)
            factors = 2 * factors + 1 if kind == Factors.TWO_ODD_NIBBLES else factors
        parts = 1 if kind == Factors.BYTE else 2
        scales = np.repeat(scales, self.format.blocks_per_scale * parts, axis=1)[
            :, : factors.shape[1]
        ]
        return np.repeat(scales * factors, BLOCK // parts, axis=1)


def quantize(format: Format, values: Floats) -> Quantized:
    """Round a matrix to one of `ROUNDED_FORMATS`."""
    require(format in ROUNDED_FORMATS)
    rows, cols = values.shape
    if cols % BLOCK:
        values = np.pad(values, [(0, 0), (0, -cols % BLOCK)])
    if format.has_mins:
        return _to_superblocks(format, values)
    codes = np.empty(values.shape, np.uint8)
    scales = np.empty((rows, values.shape[1] // BLOCK), np.float16)
    out = pointer(codes, "int8_t[]"), pointer(scales, "uint16_t[]")
    check(native.lib.lk_quantize_weights(format.number, floats(values), scales.size, *out))
    return Quantized(format, codes, scales)


def _to_superblocks(format: Format, values: Floats) -> Quantized:
    rows, blocks = len(values), values.shape[1] // BLOCK
    codes = np.empty(values.shape, np.uint8)
    scales = np.empty((2, rows, -(-blocks // SUPERBLOCK)), np.float16)  # and the mins
    factors = np.empty((2, rows, blocks), np.uint8)  # and the mins' factors
    fields = [pointer(codes), *(pointer(each, "uint16_t[]") for each in scales)]
    fields += [pointer(each, "int8_t[]") for each in factors]
    out = ffi.new("lk_superblocks *", fields)
    check(native.lib.lk_quantize_superblocks(format.number, floats(values), rows, blocks, out))
    return Quantized(format, codes, *scales, *factors)


def stack(parts: Sequence[Quantized]) -> Quantized:
    """All the rows of parts that have one format."""
    (format,) = {part.format for part in parts}
    fields = zip(*(part[1:] for part in parts), strict=True)
    arrays: list[Any] = [None if each[0] is None else np.vstack(each) for each in fields]
    return Quantized(format, *arrays)


def integer_format(bits: int) -> Format:
    """The format for signed integers of 2, 3, 4, 5 or 8 bits."""
    return Format.Q8 if bits == 8 else FORMATS[f"INT{bits}"]


def from_integers(bits: int, codes: NDArray[np.int8], scales: Floats, group_cols: int) -> Quantized:
    """Signed codes, each times the scale of its group of columns, which is rounded to f16."""
    cols = codes.shape[1]
    require(group_cols >= cols or group_cols % BLOCK == 0)
    require(-(1 << bits - 1) <= codes.min() and codes.max() < 1 << bits - 1)
    if not (np.abs(scales) <= np.finfo(np.float16).max).all():
        raise BadInput("a scale is infinite, not a number, or too large; check the checkpoint")
    by_block = scales[:, np.arange(0, cols, BLOCK) // group_cols].astype(np.float16)
    unsigned = codes if bits == 8 else codes + np.int8(1 << bits - 1)
    padded = np.pad(unsigned.view(np.uint8), [(0, 0), (0, -cols % BLOCK)])
    return Quantized(integer_format(bits), padded, by_block)
