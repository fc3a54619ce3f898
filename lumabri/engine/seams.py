"""The three seams where arithmetic can move to another machine without changing a bit."""

from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from lumabri.errors import LumabriError
from lumabri.kernels import EVERY_SLICE, Floats, MatrixShape

Sums = NDArray[np.int64]
"""[rows, width], in multiples of 2^-24. Sums over parts of a call add up to the whole call's."""

NO_EXPERT = -1


@dataclass(slots=True)
class ExpertCall:
    """The work of one layer's routed experts, or a share of it.

    Nobody changes a call or its arrays once it is started, since a check may repeat it later.
    """

    layer: int
    rows: NDArray[np.uint8]  # [rows, ExpertShape.row_bytes], from `ExpertShape.encode`
    experts: NDArray[np.int32]  # [rows, slots]; NO_EXPERT where a slot is somebody else's
    gates: NDArray[np.float32]  # [rows, slots]

    @property
    def row_count(self) -> int:
        return len(self.rows)

    def cut(self, rows: int) -> Iterator["ExpertCall"]:
        """The call in pieces of at most so many rows. Their sums, end to end, are the call's."""
        for first in range(0, self.row_count, rows):
            piece = slice(first, first + rows)
            yield ExpertCall(self.layer, self.rows[piece], self.experts[piece], self.gates[piece])

    def share(self, slots: NDArray[np.bool_]) -> tuple[NDArray[np.intp], "ExpertCall"]:
        """The call for the chosen [rows, slots] alone, and the rows that its sums belong to."""
        rows = np.flatnonzero(slots.any(axis=1))
        experts = np.where(slots, self.experts, np.int32(NO_EXPERT))
        gates = np.where(slots, self.gates, np.float32(0))
        return rows, ExpertCall(self.layer, self.rows[rows], experts[rows], gates[rows])


class Experts(Protocol):
    """Runs routed experts. Any thread may call it.

    A row's sums depend on that row and its routes alone. A malformed call, an overflow and a
    non-finite result raise `BadInput`.
    """

    def start(self, call: ExpertCall) -> Callable[[], Sums]:
        """Set the call going, and return the function that waits for it. Call that once."""

    def close(self) -> None: ...


@dataclass(slots=True)
class ProductCall:
    """Rows times a dense matrix, or times some of its slices. It too is never changed."""

    matrix: str  # a key of `Pack.matrices`
    rows: NDArray[np.uint8]  # from `MatrixShape.encode`, for the groups that the slices read
    slices: range = EVERY_SLICE

    @property
    def row_count(self) -> int:
        return int(self.rows.shape[1])

    def cut(self, rows: int) -> Iterator["ProductCall"]:
        """The call in pieces of at most so many rows."""
        for first in range(0, self.row_count, rows):
            yield ProductCall(self.matrix, self.rows[:, first : first + rows], self.slices)

    def share(self, shape: MatrixShape, slices: range) -> "ProductCall":
        """The call for some of its slices alone."""
        if shape.groups == 1:
            return ProductCall(self.matrix, self.rows, slices)
        first, wanted = shape.inputs(self.slices).start, shape.inputs(slices)
        return ProductCall(
            self.matrix, self.rows[wanted.start - first : wanted.stop - first], slices
        )


class Products(Protocol):
    """Multiplies by dense matrices. Any thread may call it.

    A result is a new array of [rows, outputs of the slices], and those of a call's shares, side by
    side, are the call's. A row's result depends on that row alone. A malformed call and a
    non-finite result raise `BadInput`.
    """

    def start(self, call: ProductCall) -> Callable[[], Floats]:
        """Set the call going, and return the function that waits for it. Call that once."""

    def close(self) -> None: ...


Carry = dict[str, NDArray[Any]]
"""What passes between layers: float32 or int32 arrays with one entry per row along axis 0.

`Family.carry` gives the names, types and shapes that enter each layer.
"""

EXACT_REWIND = 16
"""A `State` can go back by this many positions from the longest that it has been."""


class State(Protocol):
    """What a range of layers remembers of one conversation."""

    @property
    def length(self) -> int:
        """How many positions it has seen."""

    def rewind(self, length: int) -> None:
        """Forget every position from `length` on.

        Beyond `EXACT_REWIND`, windows and recurrences may have to forget more, even everything.
        Read `length` afterwards, and feed the difference again.
        """

    def fork(self, length: int) -> "State":
        """An independent copy of the first `length` positions, or of fewer, as with `rewind`."""

    def close(self) -> None: ...


class Feed(NamedTuple):
    """The next `rows` rows of a carry continue the conversation in `state`."""

    state: State
    rows: int


between_layers: ContextVar[Callable[[], None]] = ContextVar("between_layers", default=lambda: None)
"""Called before each layer that runs on the caller's thread. It may raise, to abandon the call."""


class Abandoned(Exception):
    """Nobody wants the pass in progress. Unlike other errors, it spoils nothing before it."""


PendingPass = Callable[[], Carry | None]
"""Takes a pass as far as it can go without waiting, and returns its output once there is one."""


class Review(NamedTuple):
    """How far the output for one conversation can be relied on."""

    checked: int  # The outputs before this position need no check, even if since forgotten.
    checking: bool = False  # That number will grow, if nothing is refuted.
    sampling: bool = False  # A spot check of positions that count as checked is still open.
    refuted: bool = False  # Something from `checked` on was wrong, so rewind to there.
    error: LumabriError | None = None  # A check cannot be made, or a spot check has failed.


class Layers(Protocol):
    """Runs all of a model's layers, for one thread at a time.

    A conversation's output depends neither on how its rows are cut into passes, nor on the other
    conversations in them. Several passes may be in flight, even over one state. Such a state can be
    rewound only to before all of them, which withdraws its rows: those passes still end, with any
    values in their place. After an error, a pass's states can only be reviewed and closed, or
    recovered if the error is `Abandoned`.
    """

    @property
    def peers(self) -> int:
        """How many other machines run layers. Each can work on a pass while the caller goes on."""

    def open(self) -> State:
        """Begin a conversation."""

    def prepare(self) -> bool:
        """Whether another pass can start now.

        With no pass in flight, layers may move here, and states may forget positions as they do
        in a deep rewind. So read their lengths afterwards.
        """

    def start(self, carry: Carry, feeds: Sequence[Feed], wake: Callable[[], None]) -> PendingPass:
        """Set a pass going, leaving `carry` unchanged. Its states count the new rows at once.

        Passes end in the order that they were started, so ask only the oldest. `wake` is called,
        from any thread, when a pass or a review may have news.
        """

    def run_head(
        self, head: Callable[[Carry], Floats], carry: Carry, firsts: Sequence[tuple[State, int]]
    ) -> Floats:
        """The logits of rows that passes have put out, wherever the head's product is best made.

        Each state comes with the first of its positions among them, which then await any check.
        """

    def review(self, state: State, *, hurry: bool) -> Review:
        """Never waits. Checks are made in batches, unless the caller is in a `hurry` for them."""

    def recover(self, state: State) -> None:
        """Make a state usable again, once all its passes have ended and one was abandoned.

        It keeps the positions before that pass, with their checks, or fewer as in a deep rewind.
        """

    def close(self) -> None: ...
