"""A dense matrix cut by its outputs, so that several machines can multiply by it at once.

Each output is a sum of its own, so the cut changes no bit.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lumabri.kernels.formats import BLOCK, Format
from lumabri.kernels.library import Floats, check, ffi, native, pointer, require
from lumabri.kernels.matrix import Matrix
from lumabri.kernels.rows import encode_rows, encoded_bytes
from lumabri.kernels.tiles import Bytes, blocks_of

SLICES = 32
"""Every matrix has this many slices, about equal. In a small one, some are empty."""

EVERY_SLICE = range(SLICES)


@dataclass(frozen=True)
class MatrixShape:
    """A matrix, or several `groups` of one shape, each with an input of its own.

    A slice has whole groups if there are several, and otherwise whole strips of 32 outputs.
    """

    groups: int
    rows: int  # of each group
    cols: int
    is_f32: bool

    @cached_property
    def row_bytes(self) -> int:
        """Of one group's input, as `encode` gives it."""
        return encoded_bytes(self.cols, is_f32=self.is_f32)

    @cached_property
    def edges(self) -> tuple[int, ...]:
        """The first output of each slice, and then the number of outputs."""
        if self.groups > 1:
            return tuple(self.groups * n // SLICES * self.rows for n in range(SLICES + 1))
        strips = blocks_of(self.rows)
        return tuple(min(strips * n // SLICES * BLOCK, self.rows) for n in range(SLICES + 1))

    def outputs(self, slices: range) -> range:
        return range(self.edges[slices.start], self.edges[slices.stop])

    def inputs(self, slices: range) -> range:
        """The groups whose inputs these slices read."""
        if self.groups == 1:
            return range(1)
        return range(self.edges[slices.start] // self.rows, self.edges[slices.stop] // self.rows)

    def encode(self, x: Floats) -> Bytes:
        """[any, cols] or [any, groups, cols] as it travels, which is [groups, any, row_bytes]."""
        by_group = x.reshape(len(x), self.groups, self.cols).swapaxes(0, 1)
        return encode_rows(by_group, is_f32=self.is_f32)

    def check(self, encoded: Bytes, outputs: Floats) -> None:
        """Refuse what a `Multiplier` would, for a product that was made elsewhere."""
        format, count = Format.F32 if self.is_f32 else Format.Q8, encoded.size // self.row_bytes
        rows = pointer(np.ascontiguousarray(encoded))
        check(native.lib.lk_check_rows(format.number, rows, count, self.cols))
        if not np.isfinite(outputs).all():
            check(native.lib.LK_BAD_PRODUCT)


class Multiplier:
    """Multiplies encoded rows by matrices of one shape, each of which has its own input."""

    def __init__(self, matrices: Sequence[Matrix]) -> None:
        ((rows, cols),) = {(matrix.rows, matrix.cols) for matrix in matrices}
        (is_f32,) = {format == Format.F32 for matrix in matrices for format in matrix.formats}
        self._shape = MatrixShape(len(matrices), rows, cols, is_f32)
        self._matrices = matrices  # The structs point into these.
        self._structs = ffi.new("lk_matrix[]", [matrix.struct[0] for matrix in matrices])

    def __call__(self, encoded: Bytes) -> Floats:
        """[groups, any, row_bytes] to [any, groups * rows]. Raises unless all is finite."""
        shape, (groups, count, row_bytes) = self._shape, encoded.shape
        require((groups, row_bytes) == (shape.groups, shape.row_bytes))
        out = np.empty((count, groups * shape.rows), np.float32)
        rows, into = pointer(np.ascontiguousarray(encoded)), pointer(out, "float[]")
        check(native.lib.lk_products(self._structs, groups, rows, count, into))
        if groups > 1 and count > 1:  # The kernel writes group after group.
            return out.reshape(groups, count, -1).swapaxes(0, 1).reshape(count, -1)
        return out
