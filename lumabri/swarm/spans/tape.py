"""The rows that crossed one boundary between layers, kept so that they can be fed again."""

from collections.abc import Sequence
from typing import NamedTuple

from lumabri.engine.run.batch import join
from lumabri.engine.seams import Carry

_BLOCK_ROWS = 16


def row_count(carry: Carry) -> int:
    return len(next(iter(carry.values())))


def part(carry: Carry, start: int, stop: int | None = None) -> Carry:
    return {name: array[start:stop] for name, array in carry.items()}


def same_bits(one: Carry, other: Carry) -> bool:
    return all(one[name].tobytes() == other[name].tobytes() for name in one)


def end_to_end(carries: Sequence[Carry]) -> Carry:
    return {name: join([carry[name] for carry in carries]) for name in carries[0]}


class Tape(NamedTuple):
    """Positions `first` to `end` of a conversation.

    It never changes, so forks and claims share its rows. Every block but the last is full.
    """

    first: int = 0
    end: int = 0
    blocks: tuple[Carry, ...] = ()

    def read(self, start: int, stop: int) -> Carry:
        """At least one row. The arrays may be the tape's own."""
        low, skipped = divmod(start - self.first, _BLOCK_ROWS)
        blocks = self.blocks[low : (stop - self.first - 1) // _BLOCK_ROWS + 1]
        return part(end_to_end(blocks), skipped, skipped + stop - start)

    def extended(self, carry: Carry) -> "Tape":
        full = (self.end - self.first) // _BLOCK_ROWS
        tail = self.blocks[full:]
        rest = end_to_end([*tail, carry]) if tail else {k: v.copy() for k, v in carry.items()}
        new = (part(rest, at, at + _BLOCK_ROWS) for at in range(0, row_count(rest), _BLOCK_ROWS))
        return Tape(self.first, self.end + row_count(carry), (*self.blocks[:full], *new))

    def cut(self, end: int) -> "Tape":
        """Without the positions from `end` on."""
        if end >= self.end:
            return self
        if end <= self.first:
            return Tape(end, end)
        full, rest = divmod(end - self.first, _BLOCK_ROWS)
        tail = (part(self.blocks[full], 0, rest),) if rest else ()
        return Tape(self.first, end, self.blocks[:full] + tail)

    def since(self, first: int) -> "Tape":
        """Without the blocks that lie wholly before `first`."""
        if first >= self.end:
            return Tape(self.end, self.end)
        dropped = (first - self.first) // _BLOCK_ROWS
        return Tape(self.first + dropped * _BLOCK_ROWS, self.end, self.blocks[dropped:])

    def agrees_until(self, other: "Tape") -> int:
        """The first position that differs, or that one lacks. Both must have the same `first`."""
        end = min(self.end, other.end)
        starts = range(self.first, end, _BLOCK_ROWS)
        for start, mine, theirs in zip(starts, self.blocks, other.blocks, strict=False):
            rows = min(_BLOCK_ROWS, end - start)
            if mine is not theirs and not same_bits(part(mine, 0, rows), part(theirs, 0, rows)):
                pairs = ((part(mine, n, n + 1), part(theirs, n, n + 1)) for n in range(rows))
                return start + next(n for n, pair in enumerate(pairs) if not same_bits(*pair))
        return end
