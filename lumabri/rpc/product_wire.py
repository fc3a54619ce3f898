"""Dense products and their results, to and from the messages of expert.proto."""

import numpy as np

from lumabri.engine.pack.matrices import Cut, Matrices
from lumabri.engine.seams import ProductCall
from lumabri.errors import BadInput
from lumabri.kernels import Floats, MatrixShape
from lumabri.kernels.rows import are_finite
from lumabri.limits import KIB, MAX_MESSAGE_BYTES, MAX_ROWS_PER_CALL
from lumabri.rpc.expert_wire import timed_reply
from lumabri.v1.expert_pb2 import ExecReply, ExecRequest


def most_rows(shape: MatrixShape) -> int:
    """In one call, whichever slices it is for."""
    widest_bytes = shape.groups * max(shape.row_bytes, 4 * shape.rows)
    return max(min(MAX_ROWS_PER_CALL, (MAX_MESSAGE_BYTES - KIB) // widest_bytes), 1)


def encode_product(call: ProductCall) -> ExecRequest:
    return ExecRequest(
        rows=call.rows.tobytes(),
        matrix=call.matrix,
        first_slice=call.slices.start,
        slice_count=len(call.slices),
    )


def size_of(request: ExecRequest, matrices: Matrices) -> tuple[Cut, int]:
    """Its slices' sizes, and its number of rows. Refuses a request of the wrong size."""
    cut, size_bytes = matrices.cut(request.matrix, _slices_of(request)), len(request.rows)
    rows, stray_bytes = divmod(size_bytes, cut.groups * cut.row_bytes)
    if not 0 < rows <= (most := most_rows(matrices[request.matrix].shape)) or stray_bytes:
        raise BadInput(
            f"rows has {size_bytes} bytes; send 1 to {most} rows of "
            f"{cut.row_bytes} bytes for each of {cut.groups} groups"
        )
    return cut, rows


def decode_product(request: ExecRequest, matrices: Matrices) -> ProductCall:
    """Checks the sizes. Whoever computes it checks the values."""
    cut, rows = size_of(request, matrices)
    encoded = np.ndarray((cut.groups, rows, cut.row_bytes), np.uint8, request.rows)
    return ProductCall(request.matrix, encoded, _slices_of(request))


def encode_outputs(outputs: Floats, queue_s: float, compute_s: float) -> ExecReply:
    reply = timed_reply(queue_s, compute_s)
    reply.outputs = outputs.tobytes()
    return reply


def decode_outputs(reply: ExecReply, rows: int, outputs: int) -> Floats | None:
    """Returns None unless it has so many, all finite.

    A NaN would reach the rows that honest peers are sent, and its bits differ between processors.
    """
    data = reply.outputs
    is_right = len(data) == 4 * rows * outputs and are_finite(data)
    return np.ndarray((rows, outputs), np.float32, data) if is_right else None


def _slices_of(request: ExecRequest) -> range:
    return range(request.first_slice, request.first_slice + request.slice_count)
