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


def end_to_end(carries: Sequence[Carry]) -> Carry:
    return {name: join([carry[name] for carry in carries]) for name in carries[0]}


class Tape(NamedTuple):
    """Positions `first` to `end` of a conversation.

    It never changes, so forks and audits share its rows. Every block but the last is full.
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
