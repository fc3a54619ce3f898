"""Where each slice of each dense matrix is in a pack, for a machine that holds only some."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lumabri.engine.pack.bands import Band, bands_of, matrix_of
from lumabri.engine.pack.tensor_file import DTYPES
from lumabri.engine.seams import ProductCall
from lumabri.engine.weights import Tensor, stacked_shape
from lumabri.errors import BadInput
from lumabri.kernels import SLICES, Format, Matrix, MatrixShape
from lumabri.kernels.tiles import BLOCK, matrix_bytes
from lumabri.store.source import Extent

Request = tuple[str, Format, tuple[Tensor, ...]]
"""What a family asks a `WeightSource` for one matrix."""

_KEPT_CUTS = 16_384


class DenseMatrix(NamedTuple):
    """What the config alone says of a matrix that layers multiply by."""

    layer: int  # The head's is one past the last.
    shape: MatrixShape
    requests: Sequence[Request]  # There is one for each group.
    size_bytes: int  # This is in the formats of the pack's `quant`, whatever it has kept.


class Cut(NamedTuple):
    """Some slices of a matrix, as the sizes of a call for them."""

    groups: int  # whose inputs they read
    row_bytes: int  # of each group's input
    outputs: int
    size_bytes: float


class Matrices(dict[str, DenseMatrix]):
    """A model's matrices, by name."""

    def __init__(self, matrices: Mapping[str, DenseMatrix]) -> None:
        super().__init__(matrices)
        self.cut = lru_cache(_KEPT_CUTS)(self._cut)  # Each call looks its own up several times.

    def check(self, call: ProductCall) -> None:
        """Refuse a call of the wrong shape. Whoever computes it checks the values."""
        cut, rows = self.cut(call.matrix, call.slices), call.rows
        shape = cut.groups, rows.size // (cut.groups * cut.row_bytes), cut.row_bytes
        if rows.dtype != np.uint8 or rows.shape != shape or not rows.size:
            raise BadInput(
                f"the call's shape is wrong; send rows of {cut.row_bytes} bytes, "
                f"as many for each of {cut.groups} groups"
            )

    def _cut(self, name: str, slices: range) -> Cut:
        """Refuses any but some slices of a matrix that have outputs."""
        if name not in self:
            raise BadInput(
                "this model has no such matrix; docs/splitting.md says how they are named"
            )
        if not (slices.step == 1 and 0 <= slices.start < slices.stop <= SLICES):
            raise BadInput(f"the slices are out of range; ask for some of 0 to {SLICES - 1}")
        _, shape, _, size_bytes = self[name]
        if not (outputs := len(shape.outputs(slices))):
            raise BadInput("those slices of this matrix are empty; ask for more")
        share = outputs / shape.edges[-1]
        return Cut(len(shape.inputs(slices)), shape.row_bytes, outputs, share * size_bytes)


class Piece(NamedTuple):
    """Whole strips of one group, in one format. `first` is the number of their first output."""

    first: int
    rows: int
    format: Format
    extent: Extent


@dataclass
class Blanks:
    """A `WeightSource` that reads nothing, and notes the matrices that it is asked for."""

    requests: dict[str, Request] = field(default_factory=dict)

    def matrix(self, key: str, format: Format, parts: tuple[Tensor, ...]) -> Matrix:
        self.requests[key] = key, format, parts
        (band,) = bands_of([format] * len(parts), parts)
        return matrix_of([band], np.broadcast_to(np.uint8(0), band.size_bytes))

    def describe(self, layer: int, shape: MatrixShape, keys: Sequence[str]) -> DenseMatrix:
        requests = [self.requests[key] for key in keys]
        size_bytes = sum(matrix_bytes(format, shape.rows, shape.cols) for _, format, _ in requests)
        return DenseMatrix(layer, shape, requests, size_bytes)

    def array(self, tensor: Tensor, dtype: str) -> NDArray[Any]:
        return np.broadcast_to(np.zeros((), DTYPES[dtype]), tensor.shape)


def pieces_of(bands: Sequence[Band], stored: Extent, first: int, wanted: range) -> Iterator[Piece]:
    """The strips that make the `wanted` outputs, of a matrix whose own begin at `first`."""
    offset = stored.offset
    for band in bands:
        rows, cols = stacked_shape(band.parts)
        start, stop = max(wanted.start - first, 0), min(wanted.stop - first, rows)
        if start < stop:
            start -= start % BLOCK  # Only a band after one of ragged size needs this.
            skipped, size = (matrix_bytes(band.format, n, cols) for n in (start, stop - start))
            extent = Extent(stored.file, offset + skipped, size)
            yield Piece(first + start, stop - start, band.format, extent)
        first, offset = first + rows, offset + band.size_bytes


def slice_sizes(matrices: Iterable[DenseMatrix], layer_bytes: Sequence[int]) -> NDArray[np.int64]:
    """Each layer's bytes, divided among its slices as its matrices are. No header is needed."""
    parts = np.zeros((len(layer_bytes), SLICES))
    for matrix in matrices:
        edges = matrix.shape.edges
        parts[matrix.layer] += np.diff(edges) * (matrix.size_bytes / edges[-1])
    shares = parts / np.maximum(parts.sum(axis=1, keepdims=True), 1)
    return np.array(shares * np.c_[layer_bytes], np.int64)
