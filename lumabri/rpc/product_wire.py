"""Dense products and their results, to and from the messages of expert.proto."""

from collections.abc import Mapping

import numpy as np

from lumabri.engine.pack.matrices import DenseMatrix, check_slices
from lumabri.engine.seams import ProductCall
from lumabri.errors import BadInput
from lumabri.kernels import Floats, MatrixShape
from lumabri.limits import KIB, MAX_MESSAGE_BYTES, MAX_ROWS_PER_CALL
from lumabri.rpc.expert_wire import microseconds
from lumabri.v1.expert_pb2 import ExecReply, ExecRequest


def most_rows(shape: MatrixShape) -> int:
    """In one call, whichever slices it is for."""
    widest_bytes = max(shape.groups * shape.row_bytes, 4 * shape.groups * shape.rows)
    return max(min(MAX_ROWS_PER_CALL, (MAX_MESSAGE_BYTES - KIB) // widest_bytes), 1)


def encode_product(call: ProductCall) -> ExecRequest:
    return ExecRequest(
        rows=call.rows.tobytes(),
        matrix=call.matrix,
        first_slice=call.slices.start,
        slice_count=len(call.slices),
    )


def slices_of(request: ExecRequest) -> range:
    return range(request.first_slice, request.first_slice + request.slice_count)


def row_count(request: ExecRequest, matrices: Mapping[str, DenseMatrix]) -> int:
    """Also refuses a request of the wrong size. Whoever computes it checks the values."""
    slices, size_bytes = slices_of(request), len(request.rows)
    shape = check_slices(matrices, request.matrix, slices)
    groups = len(shape.inputs(slices))
    count, stray_bytes = divmod(size_bytes, groups * shape.row_bytes)
    if stray_bytes or not 0 < count <= most_rows(shape):
        raise BadInput(
            f"rows has {size_bytes} bytes; send 1 to {most_rows(shape)} rows of "
            f"{shape.row_bytes} bytes for each of {groups} groups"
        )
    return count


def output_count(request: ExecRequest, matrices: Mapping[str, DenseMatrix]) -> int:
    rows = row_count(request, matrices)
    return rows * len(matrices[request.matrix].shape.outputs(slices_of(request)))


def decode_product(request: ExecRequest, matrices: Mapping[str, DenseMatrix]) -> ProductCall:
    count, rows = row_count(request, matrices), np.frombuffer(request.rows, np.uint8)
    by_group = rows.reshape(-1, count, matrices[request.matrix].shape.row_bytes)
    return ProductCall(request.matrix, by_group, slices_of(request))


def encode_outputs(outputs: Floats, queue_s: float, compute_s: float) -> ExecReply:
    return ExecReply(
        outputs=outputs.astype("<f4", copy=False).tobytes(),
        queue_us=microseconds(queue_s),
        compute_us=microseconds(compute_s),
    )


def has_outputs(reply: ExecReply, count: int) -> bool:
    """Whether it has so many, all finite.

    A NaN would reach the rows that honest peers are sent, and its bits differ between processors.
    """
    data = reply.outputs
    return len(data) == 4 * count and bool(np.isfinite(np.frombuffer(data, "<f4")).all())


def decode_outputs(reply: ExecReply, rows: int) -> Floats:
    """`reply` must have passed `has_outputs`."""
    return np.frombuffer(reply.outputs, "<f4").reshape(rows, -1)
