"""Colibri's integer matrices. No tag names a format: it follows from the bytes that one takes."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lumabri.kernels import Floats
from lumabri.kernels.quantized import Quantized, from_integers

_GROUP_SIZES = (64, 128, 32, 256, 96, 192)  # the commonest first
_INT3_GROUP, _INT3_BYTES = 64, 24


class CodedMatrix(NamedTuple):
    """Where a matrix is within a tensor of codes and one of scales, both taken as flat."""

    rows: int
    cols: int
    bits: int
    group_cols: int  # that share a scale
    twos_complement: bool = False  # Otherwise a code under 8 bits has half its range added.
    first_byte: int = 0
    first_scale: int = 0

    @property
    def row_bytes(self) -> int:
        if self.bits == 3:
            return -(-self.cols // _INT3_GROUP) * _INT3_BYTES
        return -(-self.cols * self.bits // 8)

    @property
    def end(self) -> tuple[int, int]:
        """Of its bytes, and of its scales."""
        scales = self.rows * -(-self.cols // self.group_cols)
        return self.first_byte + self.rows * self.row_bytes, self.first_scale + scales

    def read(self, codes: NDArray[Any], scales: Floats, rows: slice) -> Quantized:
        last_byte, last_scale = self.end
        codes = codes.reshape(-1).view(np.uint8)[self.first_byte : last_byte]
        scales = scales.reshape(-1)[self.first_scale : last_scale].reshape(self.rows, -1)
        integers = self._integers(codes.reshape(self.rows, -1)[rows])
        return from_integers(self.bits, integers[:, : self.cols], scales[rows], self.group_cols)

    def _integers(self, rows: NDArray[np.uint8]) -> NDArray[np.int8]:
        if self.bits == 8:
            return rows.view(np.int8)
        fields: NDArray[Any]
        if self.bits == 3:  # A group has its codes' low two bits, and then their top bits.
            groups = rows.reshape(-1, _INT3_BYTES)
            fields = _fields(groups[:, :16], 2) | _fields(groups[:, 16:], 1) << 2
        else:
            fields = _fields(rows, self.bits)
        half = 1 << self.bits - 1
        fields = fields ^ half if self.twos_complement else fields
        return fields.reshape(len(rows), -1).view(np.int8) - np.int8(half)


def find_matrix(rows: int, cols: int, size_bytes: int, scales: int) -> CodedMatrix | None:
    """The one that fills two tensors of these sizes."""
    formats = [(8, cols), (4, cols), *((4, size) for size in _GROUP_SIZES), (2, cols), (3, 64)]
    matrices = (CodedMatrix(rows, cols, *format) for format in formats)
    return next((matrix for matrix in matrices if matrix.end == (size_bytes, scales)), None)


def find_merged(width: int, inner: int, size_bytes: int, scales: int) -> Sequence[CodedMatrix]:
    """An expert's gate, up and down, which fill two tensors one after another; or else none."""
    experts = _merged_layouts(width, inner)
    return next((expert for expert in experts if expert[-1].end == (size_bytes, scales)), ())


def _merged_layouts(width: int, inner: int) -> Iterator[Sequence[CodedMatrix]]:
    """A down that has more bits than the other two may have groups of its own."""
    sizes = (None, *_GROUP_SIZES)
    alike = (((bits, size), (bits, size)) for bits, size in product((8, 4), sizes))
    mixed = (((4, size), (8, down_size)) for size in sizes for down_size in (size, None))
    for (bits, size), (down_bits, down_size) in (*alike, *mixed):
        gate = CodedMatrix(inner, width, bits, size or width, True)
        up = CodedMatrix(inner, width, bits, size or width, True, *gate.end)
        yield gate, up, CodedMatrix(width, inner, down_bits, down_size or inner, True, *up.end)


def _fields(rows: NDArray[np.uint8], bits: int) -> NDArray[np.uint8]:
    """The lowest bits of a byte come first."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    fields: NDArray[Any] = (rows[..., None] >> shifts) & ((1 << bits) - 1)
    return fields.reshape(len(rows), -1)
