"""One call to experts on the GPU: a copy in, two launches, and a copy out."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lumabri.kernels.cuda.program import BATCH, experts_program
from lumabri.kernels.cuda.workspace import Workspace, aligned
from lumabri.kernels.experts import ExpertShape
from lumabri.kernels.library import Floats, check, native
from lumabri.kernels.tiles import BLOCK, Bytes, blocks_of

_GROUP = np.dtype(
    [("weights", "<u8"), ("count", "<i8"), ("rows", "<i4", BATCH), ("gates", "<f4", BATCH)]
)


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


class ExpertRunner:
    """The kernels for one shape. Runners may share a workspace, which holds one call at a time."""

    def __init__(self, workspace: Workspace, shape: ExpertShape) -> None:
        self.card, self.shape, self._workspace = workspace.card, shape, workspace
        self._expand, self._contract = self.card.kernels(
            experts_program(shape), "expand", "contract"
        )

    def start(self, rows: Bytes, weights: NDArray[np.uint64], gates: Floats) -> StagedCall:
        """Set a checked call going. `weights` has each route's expert's address, or 0 to skip it.

        At least one route must have weights.
        """
        staged = self.stage(rows, weights, gates)
        self.launch(staged)
        self.card.download(self._workspace.address + staged.sums, self._pinned_sums(staged))
        return staged

    def stage(self, rows: Bytes, weights: NDArray[np.uint64], gates: Floats) -> StagedCall:
        groups = group_routes(weights, gates).view(np.uint8)
        count, words = len(groups) // _GROUP.itemsize, len(rows) * self.shape.width + 1
        inputs = aligned(groups.nbytes)
        sums = aligned(inputs + rows.nbytes)
        staged = StagedCall(len(rows), count, inputs, sums, words, aligned(sums + 8 * words))
        hidden_bytes = count * BATCH * blocks_of(self.shape.inner) * (4 + BLOCK)

        self.card.wait()  # an abandoned call may still be using the workspace
        self._workspace.reserve(staged.hidden, staged.hidden + hidden_bytes)
        self._workspace.upload(groups, rows)
        return staged

    def launch(self, staged: StagedCall) -> None:
        groups, shape = self._workspace.address, self.shape
        inputs, sums, hidden = groups + staged.inputs, groups + staged.sums, groups + staged.hidden
        grid = staged.groups, blocks_of(shape.inner)
        self.card.launch(self._expand, grid, groups, inputs, hidden, sums, staged.words)
        grid = staged.groups, blocks_of(shape.width)
        self.card.launch(self._contract, grid, groups, hidden, sums, staged.words)

    def finish(self, staged: StagedCall) -> NDArray[np.int64]:
        self.card.wait()
        words = self._pinned_sums(staged).view(np.int64)
        if words[-1]:
            check(native.lib.LK_OVERFLOW)
        return words[:-1].reshape(staged.rows, -1).copy()

    def _pinned_sums(self, staged: StagedCall) -> Bytes:
        return self._workspace.pinned[staged.sums : staged.sums + 8 * staged.words]
