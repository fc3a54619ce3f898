"""A matrix of weights, and its product with rows of activations."""

from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lumabri.kernels.formats import Format
from lumabri.kernels.library import Floats, check, ffi, floats, native, pointer, require
from lumabri.kernels.tiles import Bytes, matrix_bytes, panel_bytes, untile


class Matrix:
    """[rows, cols] weights in the kernels' layout, usually mapped straight from a pack.

    The rows of `below`, which has a format of its own, follow those given and count in `rows`.
    """

    def __init__(
        self, format: Format, rows: int, cols: int, panels: Bytes, below: "Matrix | None" = None
    ) -> None:
        require(panels.nbytes == matrix_bytes(format, rows, cols))
        require(below is None or below.cols == cols)
        self.format = format
        self.rows: int = rows + (below.rows if below else 0)
        self.cols: int = cols
        self._panels, self._below = panels, below

    @property
    def formats(self) -> list[Format]:
        return [self.format, *(self._below.formats if self._below else ())]

    def __call__(self, x: Floats) -> Floats:
        """`x @ weights.T`, for `x` of [any, cols]."""
        count, cols = x.shape
        require(cols == self.cols)
        out = np.empty((count, self.rows), np.float32)
        check(native.lib.lk_matmul(self.struct, floats(x), count, floats(out)))
        return out

    def take(self, rows: NDArray[np.integer]) -> Floats:
        """The values of some rows, as an embedding needs them."""
        require(self._below is None)
        panels = self._panels.reshape(-1, panel_bytes(self.format, self.cols))
        return untile(self.format, panels, self.cols, rows)

    @cached_property
    def struct(self) -> Any:
        """The `lk_matrix`, valid while this object lives."""
        below = self._below.struct if self._below else ffi.NULL
        fields = pointer(self._panels), self.rows, self.cols, self.format.struct, below
        return ffi.new("lk_matrix *", fields)
