"""Expert calls, their sums and fingerprints, to and from the messages of expert.proto."""

from collections.abc import Iterable

import numpy as np

from lumabri.engine.fingerprint import Fingerprint
from lumabri.engine.seams import ExpertCall, Sums
from lumabri.errors import BadInput
from lumabri.kernels.packed_sums import pack_sums, unpack_sums
from lumabri.limits import KIB, MAX_EXPERTS_PER_ROW, MAX_MESSAGE_BYTES, MAX_ROWS_PER_CALL
from lumabri.v1.expert_pb2 import ExecReply, ExecRequest

Metadata = tuple[tuple[str, str], ...]

_PREFIX = "lumabri-"
_FIELDS = ("family", "numerics", "format", "root", "digest", "isa", "compiler")
_SLOT_BYTES = 7  # at most: an expert's number and its gate


def encode_fingerprint(fingerprint: Fingerprint) -> Metadata:
    return tuple((_PREFIX + name, value) for name, value in fingerprint.items())


def decode_fingerprint(metadata: Iterable[tuple[str, str | bytes]]) -> Fingerprint:
    values = {key: str(value) for key, value in metadata}
    return {name: values[_PREFIX + name] for name in _FIELDS if _PREFIX + name in values}


class Codec:
    """The messages of one model, whose experts take `row_bytes` and give `width` sums a row."""

    def __init__(self, width: int, row_bytes: int) -> None:
        self.width = width
        self.row_bytes = row_bytes
        widest_bytes = max(8 * width, row_bytes + _SLOT_BYTES * MAX_EXPERTS_PER_ROW)
        self.max_rows = min(MAX_ROWS_PER_CALL, (MAX_MESSAGE_BYTES - KIB) // widest_bytes)

    def encode_call(self, call: ExpertCall) -> ExecRequest:
        return ExecRequest(
            layer=call.layer,
            rows=call.rows.tobytes(),
            experts=call.experts.ravel().tolist(),
            gates=call.gates.ravel().tolist(),
            reads_packed_sums=True,
        )

    def decode_call(self, request: ExecRequest) -> ExpertCall:
        """Checks the sizes. `ExpertLayout.check` does the values."""
        rows, experts, gates = request.rows, request.experts, request.gates
        row_count, stray_bytes = divmod(len(rows), self.row_bytes)
        if stray_bytes or not 0 < row_count <= self.max_rows:
            raise BadInput(
                f"rows has {len(rows)} bytes; send 1 to {self.max_rows} rows "
                f"of {self.row_bytes} bytes each"
            )
        slots, stray_slots = divmod(len(experts), row_count)
        if stray_slots or not 0 < slots <= MAX_EXPERTS_PER_ROW or len(gates) != len(experts):
            raise BadInput(
                f"{row_count} rows came with {len(experts)} experts and {len(gates)} gates; "
                f"give every row the same 1 to {MAX_EXPERTS_PER_ROW} experts, and a gate for each"
            )
        return ExpertCall(
            request.layer,
            np.ndarray((row_count, self.row_bytes), np.uint8, rows),
            np.array(experts[:], np.int32).reshape(row_count, slots),
            np.array(gates[:], np.float32).reshape(row_count, slots),
        )

    def encode_sums(
        self, sums: Sums, queue_s: float = 0, compute_s: float = 0, *, may_pack: bool = False
    ) -> ExecReply:
        reply = timed_reply(queue_s, compute_s)
        if may_pack and (packed := pack_sums(sums)):
            reply.sums_packed = packed
        elif ((narrow := sums.astype("<i4")) == sums).all():
            reply.sums_int32 = narrow.tobytes()
        else:
            reply.sums_int64 = sums.astype("<i8", copy=False).tobytes()
        return reply

    def decode_sums(self, reply: ExecReply, row_count: int) -> Sums | None:
        """Returns None unless `reply` has the size that a request of so many rows calls for."""
        shape = row_count, self.width
        if packed := reply.sums_packed:
            return unpack_sums(packed, shape)
        data, size = (narrow, 4) if (narrow := reply.sums_int32) else (reply.sums_int64, 8)
        if len(data) != size * row_count * self.width:
            return None
        return np.frombuffer(data, f"<i{size}").astype(np.int64).reshape(shape)


def timed_reply(queue_s: float, compute_s: float) -> ExecReply:
    return ExecReply(queue_us=microseconds(queue_s), compute_us=microseconds(compute_s))


def microseconds(seconds: float) -> int:
    return min(int(seconds * 1e6), 2**32 - 1)
