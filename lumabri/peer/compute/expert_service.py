"""The Expert service. expert.proto is its contract."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from functools import partial

import grpc
from prometheus_client import Counter

from lumabri.bitset import Bitset
from lumabri.engine.fingerprint import Fingerprint, check_fingerprint
from lumabri.engine.pack import Pack
from lumabri.engine.seams import NO_EXPERT
from lumabri.errors import Unavailable
from lumabri.kernels import SLICES
from lumabri.peer.compute.batcher import Batcher, Call, Timed
from lumabri.peer.compute.ram_pool import CallRam, answer_each
from lumabri.rpc.expert_wire import Codec, decode_fingerprint, encode_fingerprint
from lumabri.rpc.product_wire import decode_product, encode_outputs, size_of
from lumabri.rpc.sources import caller, source_of
from lumabri.v1.expert_pb2 import ExecReply, ExecRequest
from lumabri.v1.expert_pb2_grpc import ExpertServicer

_ROWS = Counter("lumabri_expert_rows", "Rows that this executor has run.")
_COMPUTE = Counter("lumabri_expert_compute_seconds", "Time that calls spent being computed.")
_QUEUE = Counter("lumabri_expert_queue_seconds", "Time that calls waited for their turn.")


class ExpertService(ExpertServicer):
    """It never logs a request: a row's routes alone give most of the text away."""

    def __init__(
        self, pack: Pack, fingerprint: Fingerprint, batcher: Batcher, ram: CallRam
    ) -> None:
        self.held: Mapping[int, Bitset] = {}  # by layer, the set of experts that it will run
        self.slices = Bitset()  # of dense matrices, numbered as in tracker.proto
        self._pack, self._layout = pack, (layout := pack.experts)
        self._fingerprint = fingerprint
        self._batcher, self._ram = batcher, ram
        self._codec = Codec(layout.shape.width, layout.shape.row_bytes)

    def Exec(self, request: ExecRequest, context: grpc.ServicerContext) -> ExecReply:
        greet(self._fingerprint, context)
        with self._room_for(source_of(caller(context)), request):
            return self._run(context.peer(), request)

    def ExecStream(
        self, request_iterator: Iterator[ExecRequest], context: grpc.ServicerContext
    ) -> Iterator[ExecReply]:
        greet(self._fingerprint, context)
        source = source_of(caller(context))
        room_for, run = partial(self._room_for, source), partial(self._run, context.peer())
        yield from answer_each(request_iterator, room_for, run)

    def _room_for(self, source: str, request: ExecRequest) -> AbstractContextManager[None]:
        """Beside the request are its decoded copy, and then its sums or their encodings."""
        size_bytes = request.ByteSize()
        if request.matrix:
            cut, rows = size_of(request, self._pack.matrices)
            reply_bytes = 4 * rows * cut.outputs
            return self._ram.for_messages(source, size_bytes, 3 * (size_bytes + reply_bytes))
        sum_count = size_bytes // self._codec.row_bytes * self._codec.width
        return self._ram.for_messages(source, size_bytes, size_bytes + 16 * sum_count)

    def _run(self, chatter: str, request: ExecRequest) -> ExecReply:
        if request.matrix:
            return self._multiply(chatter, request)
        call = self._codec.decode_call(request)
        held = self.held.get(call.layer, ())
        for expert in set(request.experts[:]) - {NO_EXPERT}:
            if expert not in held:
                self._layout.check(call)  # otherwise left to the `Experts`, on this hot path
                raise Unavailable(
                    f"expert {expert} of layer {call.layer} is not held here; "
                    "ask the tracker who holds it"
                )
        timed = self._timed(chatter, call)
        return self._codec.encode_sums(*timed, may_pack=request.reads_packed_sums)

    def _multiply(self, chatter: str, request: ExecRequest) -> ExecReply:
        call = decode_product(request, self._pack.matrices)
        first = self._pack.matrices[call.matrix].layer * SLICES + call.slices.start
        if len(self.slices.window(first, len(call.slices))) < len(call.slices):
            raise Unavailable("those slices are not held here; ask the tracker who holds them")
        return encode_outputs(*self._timed(chatter, call))

    def _timed(self, chatter: str, call: Call) -> Timed:
        timed = self._batcher.run(chatter, call)
        _ROWS.inc(call.row_count)
        _COMPUTE.inc(timed.compute_s)
        _QUEUE.inc(timed.queue_s)
        return timed


def greet(fingerprint: Fingerprint, context: grpc.ServicerContext) -> None:
    """Show the caller this build's fingerprint, and refuse a caller whose own differs."""
    context.send_initial_metadata(encode_fingerprint(fingerprint))
    check_fingerprint(fingerprint, decode_fingerprint(context.invocation_metadata()))
