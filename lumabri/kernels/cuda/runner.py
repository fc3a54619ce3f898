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


class Job(NamedTuple):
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
    """The kernels for one shape, and their workspace. It holds one job at a time.

    The workspace is on the card, and all but its hidden rows has a twin in pinned RAM.
    """

    def __init__(self, card: Card, shape: ExpertShape) -> None:
        check_format(shape.format)
        self.card, self.shape = card, shape
        self._expand, self._contract = card.kernels(shape, "expand", "contract")
        self._address, self._size_bytes = 0, 0
        self._pinned: Bytes = np.empty(0, np.uint8)

    def start(self, rows: Bytes, weights: NDArray[np.uint64], gates: Floats) -> Job:
        """Set a checked call going. `weights` has each route's expert's address, or 0 to skip it.

        At least one route must have weights.
        """
        job = self.stage(rows, weights, gates)
        self.launch(job)
        self.card.download(self._address + job.sums, self._pinned_sums(job))
        return job

    def stage(self, rows: Bytes, weights: NDArray[np.uint64], gates: Floats) -> Job:
        groups = group_routes(weights, gates).view(np.uint8)
        count, words = len(groups) // _GROUP.itemsize, len(rows) * self.shape.width + 1
        inputs = _round_up(groups.nbytes, _ALIGNMENT)
        sums = _round_up(inputs + rows.nbytes, _ALIGNMENT)
        job = Job(len(rows), count, inputs, sums, words, _round_up(sums + 8 * words, _ALIGNMENT))
        hidden_bytes = count * BATCH * blocks_of(self.shape.inner) * (4 + BLOCK)

        self.card.wait()  # an abandoned job may still be using the workspace
        self._reserve(job.hidden, job.hidden + hidden_bytes)
        self._pinned[: groups.nbytes] = groups
        self._pinned[inputs : inputs + rows.nbytes] = rows.reshape(-1)
        self.card.upload(self._pinned[:sums], self._address)
        return job

    def launch(self, job: Job) -> None:
        groups, shape = self._address, self.shape
        inputs, sums, hidden = groups + job.inputs, groups + job.sums, groups + job.hidden
        grid = job.groups, blocks_of(shape.inner)
        self.card.launch(self._expand, grid, groups, inputs, hidden, sums, job.words)
        grid = job.groups, -(-shape.width // OUTPUTS)
        self.card.launch(self._contract, grid, groups, hidden, sums, job.words)

    def finish(self, job: Job) -> NDArray[np.int64]:
        self.card.wait()
        words = self._pinned_sums(job).view(np.int64)
        if words[-1]:
            check(native.lib.LK_OVERFLOW)
        return words[:-1].reshape(job.rows, -1).copy()

    def close(self) -> None:
        self.card.wait()
        self._free()
        self._unpin()

    def _pinned_sums(self, job: Job) -> Bytes:
        return self._pinned[job.sums : job.sums + 8 * job.words]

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
