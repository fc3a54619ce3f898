"""A dense matrix as a pack stores it: in bands of rows, each with one format."""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from lumabri.engine.weights import Tensor, stacked_shape
from lumabri.kernels import Format, Matrix
from lumabri.kernels.tiles import Bytes, matrix_bytes


class Band(NamedTuple):
    format: Format
    parts: tuple[Tensor, ...]

    @property
    def size_bytes(self) -> int:
        return matrix_bytes(self.format, *stacked_shape(self.parts))


def bands_of(formats: Sequence[Format], parts: Sequence[Tensor]) -> list[Band]:
    """Consecutive parts with one format make a band."""
    runs = groupby(zip(formats, parts, strict=True), key=lambda pair: pair[0])
    return [Band(format, tuple(part for _, part in run)) for format, run in runs]


def matrix_of(bands: Sequence[Band], data: Bytes) -> Matrix:
    """`data` has the panels of each band in turn."""
    first, *rest = bands
    below = matrix_of(rest, data[first.size_bytes :]) if rest else None
    return Matrix(first.format, *stacked_shape(first.parts), data[: first.size_bytes], below)
