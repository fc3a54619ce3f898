"""Sets of experts or layers, each an `int` whose bit `i` says whether `i` is a member."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

Grid = NDArray[np.bool_]
"""A set of experts, as [layer, expert]."""


def members(bits: int) -> list[int]:
    return [member for member in range(bits.bit_length()) if bits >> member & 1]


def set_of(numbers: Iterable[int]) -> int:
    return sum(1 << number for number in set(numbers))


def to_grid(experts: int, shape: tuple[int, int]) -> Grid:
    size = shape[0] * shape[1]
    packed = np.frombuffer(experts.to_bytes(-(-size // 8), "little"), np.uint8)
    return np.unpackbits(packed, count=size, bitorder="little").view(np.bool_).reshape(shape)


def to_set(grid: Grid) -> int:
    return int.from_bytes(np.packbits(grid, bitorder="little").tobytes(), "little")
