"""The panel layout that c/formats.h describes."""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lumabri.kernels.formats import BLOCK, LANES, Format
from lumabri.kernels.library import Floats
from lumabri.kernels.quantized import Quantized, quantize

__all__ = [
    "BLOCK", "LANES", "Bytes", "Format", "blocks_of", "head_bytes", "lay_out", "matrix_bytes",
    "pad", "panel_bytes", "tile", "tile_codes", "untile",
]  # fmt: skip

Bytes = NDArray[np.uint8]

_STEPS = BLOCK // 4  # a lane takes four columns at a time
_EACH_BYTE = 0x01010101


def blocks_of(count: int) -> int:
    return -(-count // BLOCK)


@cache
def head_bytes(format: Format, cols: int) -> int:
    """Of a panel: all that comes before its tiles."""
    scale_bytes, block_bytes, _ = _lane_bytes(format)
    superblocks = -(-blocks_of(cols) // format.blocks_per_scale)
    return -(-LANES * (superblocks * scale_bytes + blocks_of(cols) * block_bytes) // 64) * 64


def panel_bytes(format: Format, cols: int) -> int:
    return head_bytes(format, cols) + blocks_of(cols) * LANES * _lane_bytes(format)[2]


def matrix_bytes(format: Format, rows: int, cols: int) -> int:
    return 2 * blocks_of(rows) * panel_bytes(format, cols)


def _lane_bytes(format: Format) -> tuple[int, int, int]:
    """What one row has in the head for each superblock and for each block, and in each tile."""
    sets = 1 + format.has_mins
    scale_bytes = sets * {Format.F32: 0, Format.MXFP4: 1}.get(format, 2)
    block_bytes = sets * format.factors.size_bytes
    if format.is_grid:
        return scale_bytes, block_bytes + (format.bits > 8), BLOCK // format.entry_cols + BLOCK // 8
    return scale_bytes, block_bytes, BLOCK * format.bits // 8


def pad(array: NDArray[Any], *multiples: int) -> NDArray[Any]:
    """Extend each axis with zeros, to a multiple of its number."""
    extra = [(0, -size % multiple) for size, multiple in zip(array.shape, multiples, strict=True)]
    return np.pad(array, extra) if any(after for _, after in extra) else array


def tile(format: Format, values: Floats) -> Bytes:
    """Quantise a matrix, or for F32 only lay it out, as [panels, panel_bytes]."""
    if format != Format.F32:
        return lay_out(quantize(format, values))
    panels = _by_lane(pad(values, BLOCK, BLOCK).astype(np.float32, copy=False))
    return panels.reshape(len(panels), -1)


def tile_codes(format: Format, codes: Bytes, scales: NDArray[Any]) -> Bytes:
    """Lay out [rows, cols] codes, one to a byte, and their [rows, blocks] scales."""
    return lay_out(Quantized(format, codes, scales))


def lay_out(rows: Quantized) -> Bytes:
    """As [panels, panel_bytes]."""
    format = rows.format
    by_superblock, by_block = [rows.scales, rows.mins], [rows.factors, rows.min_factors]
    if rows.signs is None:
        codes = pad(rows.codes, 1, BLOCK)
        if format == Format.Q4 and (missing := -len(codes) % BLOCK):  # its code for zero is not 0
            zeros = quantize(format, np.zeros((missing, codes.shape[1]), np.float32))
            codes = np.vstack([codes, zeros.codes])
        blocks = codes.shape[1] // BLOCK
        in_tiles = [_to_plane(codes >> shift, bits) for shift, bits in _planes(format.bits)]
    else:
        entries = BLOCK // format.entry_cols
        indices = rows.codes
        blocks = indices.shape[1] // entries
        in_tiles = [indices.astype(np.uint8), _to_plane(rows.signs, 1)]
        if format.bits > 8:
            tops = indices.reshape(len(indices), blocks, entries) >> 8 << _top_shifts(format)
            by_block.append(np.bitwise_or.reduce(tops, axis=2).astype(np.uint8))

    def section(fields: list[Any], records: int) -> Bytes:
        """Each record has its share of each field in turn."""
        turned = [_by_lane(pad(field, BLOCK, 1)) for field in fields if field is not None]
        count = 2 * blocks_of(len(rows.codes))
        parts = [np.empty((count, records, 0), np.uint8)]
        parts += [field.reshape(count, records, -1) for field in turned]
        return np.concatenate(parts, axis=2).reshape(count, -1)

    head = np.hstack([section(by_superblock, rows.scales.shape[1]), section(by_block, blocks)])
    return np.hstack([pad(head, 1, 64), section(in_tiles, blocks)])


def untile(format: Format, panels: Bytes, cols: int, rows: NDArray[np.integer]) -> Floats:
    """The values that the chosen rows of [panels, panel_bytes] stand for."""
    panel, lane = np.divmod(rows, LANES)
    blocks, count = blocks_of(cols), len(rows)
    superblocks = -(-blocks // format.blocks_per_scale)
    scale_bytes, block_bytes, _ = _lane_bytes(format)

    def section(start: int, end: int | None, records: int, *fields: tuple[Any, int]) -> list[Any]:
        """The fields of the chosen rows, given each one's type and its items in a record."""
        stored, found = panels[:, start:end].reshape(len(panels), records, -1), []
        for dtype, items in fields:
            size = items * LANES * np.dtype(dtype).itemsize
            field = stored[:, :, :size].view(dtype).reshape(len(panels), records, items, LANES)
            found.append(field[panel, :, :, lane].reshape(count, -1) if items else None)
            stored = stored[:, :, size:]
        return found

    tiles_at = head_bytes(format, cols)
    if format == Format.F32:
        values: Floats = section(tiles_at, None, blocks, (np.float32, BLOCK))[0]
        return values[:, :cols]

    blocks_at = superblocks * LANES * scale_bytes
    scale = np.uint8 if format == Format.MXFP4 else np.float16
    scales, mins = section(0, blocks_at, superblocks, (scale, 1), (scale, int(format.has_mins)))
    factors = min_factors = tops = signs = None
    if size := format.factors.size_bytes:
        sizes = size, size * format.has_mins, int(format.bits > 8)
        end = blocks_at + blocks * LANES * block_bytes
        factors, min_factors, tops = section(
            blocks_at, end, blocks, *((np.uint8, n) for n in sizes)
        )

    if format.is_grid:
        entries = BLOCK // format.entry_cols
        codes, plane = section(tiles_at, None, blocks, (np.uint8, entries), (np.uint32, 1))
        signs = _from_plane(plane, 1)
        if tops is not None:
            tops = tops[:, :, None] >> _top_shifts(format) & (1 << format.bits - 8) - 1
            codes = codes | tops.reshape(count, -1) << 8
    else:
        planes = _planes(format.bits)
        words = section(tiles_at, None, blocks, *((np.uint32, bits) for _, bits in planes))
        codes = sum(_from_plane(w, bits) << at for w, (at, bits) in zip(words, planes, strict=True))
    return Quantized(format, codes, scales, mins, factors, min_factors, signs).values()[:, :cols]


def _by_lane(array: NDArray[Any]) -> Bytes:
    """[rows, items] as [panels, items, the bytes of 16 lanes]."""
    turned = array.reshape(len(array) // LANES, LANES, -1).transpose(0, 2, 1)
    return np.ascontiguousarray(turned).view(np.uint8)


def _planes(bits: int) -> list[tuple[int, int]]:
    """The lowest bit and the width of each part into which a code is cut."""
    low = 1 << bits.bit_length() - 1
    return [(0, low)] if low == bits else [(0, low), (low, bits - low)]


def _to_plane(codes: Bytes, bits: int) -> NDArray[np.uint32]:
    """The lowest `bits` of each code. A word has four columns from each of `8 / bits` steps."""
    quads = np.ascontiguousarray(codes).view(np.uint32) & ((1 << bits) - 1) * _EACH_BYTE
    words: NDArray[Any] = quads[:, :: _STEPS // bits].copy()
    for step in range(1, _STEPS // bits):
        words |= quads[:, step :: _STEPS // bits] << step * bits
    return words


def _from_plane(words: NDArray[np.uint32], bits: int) -> Bytes:
    shifts = np.arange(0, 8, bits, dtype=np.uint32)
    quads = words[:, :, None] >> shifts & ((1 << bits) - 1) * _EACH_BYTE
    return quads.reshape(len(words), -1).view(np.uint8)


def _top_shifts(format: Format) -> NDArray[np.uint16]:
    """Where the bits above the eighth of each of a block's indices are in their byte."""
    return np.arange(0, 8, format.bits - 8, dtype=np.uint16)
