"""Sets of experts or layers, each an `int` whose bit `i` says whether `i` is a member."""

import bisect
from collections.abc import Iterable
from functools import reduce
from operator import or_

import numpy as np
from numpy.typing import NDArray

Grid = NDArray[np.bool_]
"""A set of experts, as [layer, expert]."""


def members(bits: int) -> list[int]:
    return [member for member in range(bits.bit_length()) if bits >> member & 1]


def set_of(numbers: Iterable[int]) -> int:
    return sum(1 << number for number in set(numbers))


def lowest(bits: int, count: int) -> int:
    """The first `count` members, or all if there are no more."""
    if bits.bit_count() <= count:
        return bits

    def below(end: int) -> int:
        return bits & (1 << end) - 1

    ends = range(bits.bit_length())
    return below(bisect.bisect_left(ends, count, key=lambda end: below(end).bit_count()))


def to_grid(experts: int, shape: tuple[int, int]) -> Grid:
    size = shape[0] * shape[1]
    packed = np.frombuffer(experts.to_bytes(-(-size // 8), "little"), np.uint8)
    return np.unpackbits(packed, count=size, bitorder="little").view(np.bool_).reshape(shape)


def to_set(grid: Grid) -> int:
    return int.from_bytes(np.packbits(grid, bitorder="little").tobytes(), "little")


class Counts:
    """How many of a collection of sets have each member.

    Digit `d` is the set of members whose count has bit `d`. So a whole set is counted by one
    binary addition, which takes a few operations on sets and none on single members.
    """

    def __init__(self) -> None:
        self._digits: list[int] = []

    def add(self, bits: int) -> None:
        for place, digit in enumerate(self._digits):
            self._digits[place], bits = digit ^ bits, digit & bits
        if bits:
            self._digits.append(bits)

    def remove(self, bits: int) -> None:
        """Each of its members must have been counted."""
        for place in range(len(self._digits)):
            self._digits[place] ^= bits
            bits &= self._digits[place]

    def present(self) -> int:
        return reduce(or_, self._digits, 0)

    def repeated(self) -> int:
        return reduce(or_, self._digits[1:], 0)

    def rarest(self, among: int, count: int) -> tuple[int, int]:
        """The members that are surely among the `count` rarest, and those that tie for the rest."""
        sure = 0
        for digit in reversed(self._digits):
            rarer = among ^ (commoner := among & digit)
            if (size := rarer.bit_count()) >= count:
                among = rarer
            else:
                sure, among, count = sure | rarer, commoner, count - size
        return sure, among
