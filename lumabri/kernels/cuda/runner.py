"""One call on the GPU: a copy in, two launches, and a copy out."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lumabri.errors import BadInput
from lumabri.kernels.cuda.card import Card
from lumabri.kernels.cuda.program import BATCH, OUTPUTS
from lumabri.kernels.experts import ExpertShape
from lumabri.kernels.library import Floats, check, native
from lumabri.kernels.tiles import BLOCK, Bytes, Format, blocks_of

_GROUP = np.dtype(
    [("weights", "<u8"), ("count", "<i8"), ("rows", "<i4", BATCH), ("gates", "<f4", BATCH)]
)
_ALIGNMENT = 256
_STEP_BYTES = 1 << 20  # in which the workspace grows


class StagedCall(NamedTuple):
    """A call in the workspace. Its groups are at 0, and the rest at these offsets."""

    rows: int
    groups: int
    inputs: int
    sums: int
    words: int  # the sums, and then the count of overflows
    hidden: int


def group_routes(weights: NDArray[np.uint64], gates: Floats) -> NDArray[np.void]:
    """The routes of [rows, slots] that have weights, by expert, and at most BATCH to a group."""
    rows, slots = np.nonzero(weights)
    addresses = weights[rows, slots]
    order = addresses.argsort(kind="stable")
    rows, slots, addresses = rows[order], slots[order], addresses[order]
    places = (np.arange(len(rows)) - addresses.searchsorted(addresses)) % BATCH
    numbers = np.cumsum(places == 0) - 1
    counts = np.bincount(numbers)
    groups = np.zeros(len(counts), _GROUP)
    groups["count"] = counts
    groups["weights"][numbers] = addresses
    groups["rows"][numbers, places] = rows
    groups["gates"][numbers, places] = gates[rows, slots]
    return groups


def check_format(format: Format) -> None:
    if format == Format.F32:
        raise BadInput("a GPU runs no f32 experts; use --quant q8 or q4, or --device cpu")


class Runner:
    """The kernels for one shape, and their workspace. It holds one call at a time.

    The workspace is on the card, and all but its hidden rows has a twin in pinned RAM.
    """

    def __init__(self, card: Card, shape: ExpertShape) -> None:
        check_format(shape.format)
        self.card, self.shape = card, shape
        self._expand, self._contract = card.kernels(shape, "expand", "contract")
        self._address, self._size_bytes = 0, 0
        self._pinned: Bytes = np.empty(0, np.uint8)

    def start(self, rows: Bytes, weights: NDArray[np.uint64], gates: Floats) -> StagedCall:
        """Set a checked call going. `weights` has each route's expert's address, or 0 to skip it.

        At least one route must have weights.
        """
        staged = self.stage(rows, weights, gates)
        self.launch(staged)
        self.card.download(self._address + staged.sums, self._pinned_sums(staged))
        return staged

    def stage(self, rows: Bytes, weights: NDArray[np.uint64], gates: Floats) -> StagedCall:
        groups = group_routes(weights, gates).view(np.uint8)
        count, words = len(groups) // _GROUP.itemsize, len(rows) * self.shape.width + 1
        inputs = _round_up(groups.nbytes, _ALIGNMENT)
        sums = _round_up(inputs + rows.nbytes, _ALIGNMENT)
        staged = StagedCall(
            len(rows), count, inputs, sums, words, _round_up(sums + 8 * words, _ALIGNMENT)
        )
        hidden_bytes = count * BATCH * blocks_of(self.shape.inner) * (4 + BLOCK)

        self.card.wait()  # an abandoned call may still be using the workspace
        self._reserve(staged.hidden, staged.hidden + hidden_bytes)
        self._pinned[: groups.nbytes] = groups
        self._pinned[inputs : inputs + rows.nbytes] = rows.reshape(-1)
        self.card.upload(self._pinned[:sums], self._address)
        return staged

    def launch(self, staged: StagedCall) -> None:
        groups, shape = self._address, self.shape
        inputs, sums, hidden = groups + staged.inputs, groups + staged.sums, groups + staged.hidden
        grid = staged.groups, blocks_of(shape.inner)
        self.card.launch(self._expand, grid, groups, inputs, hidden, sums, staged.words)
        grid = staged.groups, -(-shape.width // OUTPUTS)
        self.card.launch(self._contract, grid, groups, hidden, sums, staged.words)

    def finish(self, staged: StagedCall) -> NDArray[np.int64]:
        self.card.wait()
        words = self._pinned_sums(staged).view(np.int64)
        if words[-1]:
            check(native.lib.LK_OVERFLOW)
        return words[:-1].reshape(staged.rows, -1).copy()

    def close(self) -> None:
        self.card.wait()
        self._free()
        self._unpin()

    def _pinned_sums(self, staged: StagedCall) -> Bytes:
        return self._pinned[staged.sums : staged.sums + 8 * staged.words]

    def _reserve(self, pinned_bytes: int, size_bytes: int) -> None:
        if pinned_bytes > self._pinned.nbytes:
            self._unpin()
            self._pinned = self.card.pin(_round_up(pinned_bytes, _STEP_BYTES))
        if size_bytes > self._size_bytes:
            self._free()
            size_bytes = _round_up(size_bytes, _STEP_BYTES)
            self._address, self._size_bytes = self.card.allocate(size_bytes), size_bytes

    def _free(self) -> None:
        address, self._address, self._size_bytes = self._address, 0, 0
        if address:
            self.card.free(address)

    def _unpin(self) -> None:
        pinned, self._pinned = self._pinned, np.empty(0, np.uint8)
        if pinned.nbytes:
            self.card.unpin(pinned)


def _round_up(size_bytes: int, multiple: int) -> int:
    return -(-size_bytes // multiple) * multiple
