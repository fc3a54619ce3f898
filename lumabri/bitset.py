"""A compact set of small whole numbers, such as experts, layers or pieces."""

import bisect
from collections.abc import Iterable, Iterator
from typing import final

import numpy as np
from numpy.typing import NDArray

_SHORT_BITS = 1024  # up to this length, plain arithmetic lists the members faster than numpy


@final
class Bitset:
    """An immutable set, kept as one `int` whose bit `i` says whether `i` is a member."""

    __slots__ = ("_bits",)

    def __init__(self, members: Iterable[int] = ()) -> None:
        bits = 0
        for member in members:
            bits |= 1 << int(member)  # a numpy integer would overflow
        self._bits = bits

    @staticmethod
    def below(end: int) -> "Bitset":
        """The numbers from 0 to `end - 1`."""
        return _of((1 << end) - 1)

    @staticmethod
    def from_bits(bits: int) -> "Bitset":
        if bits < 0:
            raise ValueError("the bits of a set cannot be negative")
        return _of(bits)

    @staticmethod
    def from_mask(mask: NDArray[np.bool_]) -> "Bitset":
        """The places where `mask` is true, counted in row order."""
        return _of(int.from_bytes(np.packbits(mask, bitorder="little").tobytes(), "little"))

    @property
    def bits(self) -> int:
        return self._bits

    @property
    def end(self) -> int:
        """One more than the highest member, or 0 if there is none."""
        return self._bits.bit_length()

    def mask(self, size: int) -> NDArray[np.bool_]:
        """For each number below `size`, whether it is a member. Higher members are left out."""
        packed = self._bits.to_bytes(-(-max(size, self.end) // 8), "little")
        flags = np.unpackbits(np.frombuffer(packed, np.uint8), count=size, bitorder="little")
        return flags.view(np.bool_)

    def union(self, *others: "Bitset") -> "Bitset":
        bits = self._bits
        for other in others:
            bits |= other._bits
        return _of(bits)

    def window(self, start: int, size: int) -> "Bitset":
        """The members among the `size` numbers from `start`, renumbered from 0."""
        return _of((self._bits >> start) & ((1 << size) - 1))

    def shifted(self, offset: int) -> "Bitset":
        """The set with `offset` added to each member."""
        return _of(self._bits << offset)

    def runs(self) -> Iterator[range]:
        """The ranges of consecutive members, in order."""
        bits = self._bits
        while bits:
            lowest = bits & -bits
            carried = bits + lowest
            yield range(lowest.bit_length() - 1, (carried & -carried).bit_length() - 1)
            bits &= carried

    def lowest(self, count: int) -> "Bitset":
        """The first `count` members, or all if there are no more."""
        if len(self) <= count:
            return self
        end = bisect.bisect_left(range(self.end), count, key=lambda n: len(self.window(0, n)))
        return self.window(0, end)

    def __or__(self, other: "Bitset") -> "Bitset":
        return _of(self._bits | other._bits)

    def __and__(self, other: "Bitset") -> "Bitset":
        return _of(self._bits & other._bits)

    def __sub__(self, other: "Bitset") -> "Bitset":
        return _of(self._bits ^ (self._bits & other._bits))

    def __le__(self, other: "Bitset") -> bool:
        return self._bits & other._bits == self._bits

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Bitset) and self._bits == other._bits

    def __hash__(self) -> int:
        return hash(self._bits)

    def __contains__(self, number: int) -> bool:
        return number >= 0 and (self._bits >> int(number)) & 1 == 1

    def __len__(self) -> int:
        return self._bits.bit_count()

    def __bool__(self) -> bool:
        return self._bits != 0

    def __iter__(self) -> Iterator[int]:
        if self.end > _SHORT_BITS:
            yield from np.flatnonzero(self.mask(self.end)).tolist()
            return
        bits = self._bits
        while bits:
            lowest = bits & -bits
            yield lowest.bit_length() - 1
            bits ^= lowest

    def __repr__(self) -> str:
        return f"Bitset({list(self)})"


def _of(bits: int) -> Bitset:
    made = object.__new__(Bitset)
    made._bits = bits
    return made


class MemberCounts:
    """How many of a collection of sets have each member.

    Digit `d` holds the members whose count has bit `d`. So a whole set is counted by one binary
    addition, which takes a few operations on sets and none on single members.
    """

    def __init__(self) -> None:
        self._digits: list[int] = []

    def add(self, members: Bitset) -> None:
        carry = members.bits
        for place, digit in enumerate(self._digits):
            self._digits[place], carry = digit ^ carry, digit & carry
        if carry:
            self._digits.append(carry)

    def remove(self, members: Bitset) -> None:
        """Each of the members must have been counted."""
        borrow = members.bits
        for place in range(len(self._digits)):
            self._digits[place] ^= borrow
            borrow &= self._digits[place]

    def present(self) -> Bitset:
        return Bitset().union(*map(_of, self._digits))

    def repeated(self) -> Bitset:
        return Bitset().union(*map(_of, self._digits[1:]))

    def rarest(self, among: Bitset, count: int) -> tuple[Bitset, Bitset]:
        """The members that are surely among the `count` rarest, and those that tie for the rest."""
        sure, tied = 0, among.bits
        for digit in reversed(self._digits):
            commoner = tied & digit
            rarer = tied ^ commoner
            rarer_count = rarer.bit_count()
            if rarer_count >= count:
                tied = rarer
            else:
                sure, tied, count = sure | rarer, commoner, count - rarer_count
        return _of(sure), _of(tied)
