"""A dense product on the GPU: a copy in, and a launch for each format, which writes to the host."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lumabri.kernels.cuda.card import DeviceError
from lumabri.kernels.cuda.program import BATCH, dense_program
from lumabri.kernels.cuda.workspace import Workspace, aligned
from lumabri.kernels.library import Floats
from lumabri.kernels.products import MatrixShape
from lumabri.kernels.tiles import BLOCK, Bytes, Format, blocks_of, matrix_bytes

_PIECE = np.dtype([("weights", "<u8"), ("group", "<i8"), ("column", "<i8"), ("rows", "<i8")])
_TURN_BYTES = 64 << 20  # of inputs and outputs; a larger call takes several turns


class VramPiece(NamedTuple):
    """Whole strips of one group, in one format, and the outputs of the matrix that they make."""

    address: int
    format: Format
    outputs: range


class Launch(NamedTuple):
    format: Format
    table_offset: int
    strips: int  # of its largest piece
    pieces: int


class DensePlan:
    """What the kernels must be told, to make those outputs of some slices that `pieces` have."""

    def __init__(self, shape: MatrixShape, slices: range, pieces: Iterable[VramPiece]) -> None:
        wanted, first_group = shape.outputs(slices), shape.inputs(slices).start
        self.width, self.blocks = len(wanted), blocks_of(shape.cols)
        by_format: dict[Format, list[tuple[int, int, int, int]]] = {}
        for address, format, outputs in pieces:
            start, stop = max(outputs.start, wanted.start), min(outputs.stop, wanted.stop)
            if start < stop:
                start -= (start - outputs.start) % BLOCK
                weights = address + matrix_bytes(format, start - outputs.start, shape.cols)
                group = start // shape.rows - first_group
                entry = weights, group, start - wanted.start, stop - start
                by_format.setdefault(format, []).append(entry)

        self.launches: list[Launch] = []
        table: list[tuple[int, int, int, int]] = []
        for format, entries in by_format.items():
            strips = blocks_of(max(rows for *_, rows in entries))
            self.launches.append(Launch(format, len(table) * _PIECE.itemsize, strips, len(entries)))
            table += entries
        self.table: Bytes = np.array(table, _PIECE).view(np.uint8)


@dataclass
class PendingProduct:
    out: Floats
    rows_done: int = 0


class DenseRunner:
    """The kernels for some formats. Calls must not overlap, but any number may be pending.

    The workspace holds one of them, whose outputs are collected before the next one starts.
    """

    def __init__(self, workspace: Workspace, formats: Iterable[Format]) -> None:
        self.card, self._workspace = workspace.card, workspace
        self._kernels = {f: self.card.kernels(dense_program(f), "multiply")[0] for f in formats}
        self._running: tuple[PendingProduct, Floats] | None = None

    def start(self, plan: DensePlan, rows: Bytes) -> PendingProduct:
        """`rows` is [groups, any, row_bytes]. Outputs that no piece has may be anything."""
        count = rows.shape[1]
        pending = PendingProduct(np.empty((count, plan.width), np.float32))
        most_rows = max(count * _TURN_BYTES // (rows.nbytes + pending.out.nbytes), 1)
        for first in range(0, count, most_rows):
            self._collect()
            turn = rows[:, first : first + most_rows]
            outputs = self.stage(plan, turn)
            self._running = pending, outputs
            self.launch(plan, outputs)
        return pending

    def stage(self, plan: DensePlan, rows: Bytes) -> Floats:
        """Send a turn's rows, and return the pinned RAM for its outputs."""
        start = aligned(aligned(plan.table.nbytes) + rows.nbytes)
        stop = start + 4 * rows.shape[1] * plan.width
        self._workspace.reserve(stop, start)
        self._workspace.upload(plan.table, rows)
        return self._workspace.pinned[start:stop].view(np.float32).reshape(-1, plan.width)

    def launch(self, plan: DensePlan, outputs: Floats) -> None:
        table, count = self._workspace.address, len(outputs)
        inputs, out = table + aligned(plan.table.nbytes), outputs.ctypes.data
        for format, offset, strips, pieces in plan.launches:
            grid = -(-count // BATCH), strips, pieces
            arguments = table + offset, inputs, out, count, plan.blocks, plan.width
            self.card.launch(self._kernels[format], grid, *arguments)

    def finish(self, pending: PendingProduct) -> Floats:
        if self._running and self._running[0] is pending:
            self._collect()
        if pending.rows_done < len(pending.out):
            raise DeviceError(f"the {self.card.name} failed during a product; check nvidia-smi")
        return pending.out

    def close(self) -> None:
        """A product that is pending can still be finished."""
        self._collect()
        self._workspace.close()

    def _collect(self) -> None:
        running, self._running = self._running, None
        if running:
            self.card.wait()
            pending, outputs = running
            pending.out[pending.rows_done :][: len(outputs)] = outputs
            pending.rows_done += len(outputs)
