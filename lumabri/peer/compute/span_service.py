"""The Span service. span.proto is its contract."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager

import grpc
from prometheus_client import Counter

from lumabri import limits
from lumabri.bitset import Bitset
from lumabri.engine.fingerprint import Fingerprint
from lumabri.engine.pack import Pack
from lumabri.engine.run.batch import join
from lumabri.engine.run.state import LocalState
from lumabri.engine.seams import Carry, ExpertCall, Products, Sums
from lumabri.engine.state_size import StateSize
from lumabri.errors import BadInput, Unavailable
from lumabri.kernels import CacheSize
from lumabri.peer.compute.batcher import LEAST_PASS_ROWS, Batcher
from lumabri.peer.compute.conversations import ConversationStore, StreamStates
from lumabri.peer.compute.expert_service import greet
from lumabri.peer.compute.held_layers import HeldLayers
from lumabri.peer.compute.inbox import Inbox
from lumabri.peer.compute.neighbours import Neighbours, Outbox
from lumabri.peer.compute.ram_pool import CallRam, answer_each
from lumabri.routine import Routine
from lumabri.rpc.expert_wire import microseconds
from lumabri.rpc.sources import Quota, caller, source_of
from lumabri.rpc.span_wire import Boundary, encode_reach
from lumabri.rpc.status import Overloaded
from lumabri.v1.span_pb2 import (
    Handover,
    HandoverReply,
    MeetReply,
    MeetRequest,
    SpanReply,
    SpanRequest,
)
from lumabri.v1.span_pb2_grpc import SpanServicer

_ROWS = Counter("lumabri_span_rows", "Rows that this executor has run through whole layers.")

_RUNNING_PASSES = 8  # Their experts take turns, and the rest of their work shares the cores freely.


class _Stream:
    """One chatter's use of one range of layers. It is the `Experts` of its own passes."""

    def __init__(
        self,
        pack: Pack,
        span: range,
        caches: list[CacheSize],
        batcher: Batcher,
        context: grpc.ServicerContext,
    ) -> None:
        self.span, self.caches = span, caches
        self.owner = StreamStates(source_of(caller(context)))
        self.entry, self.exit = Boundary(pack.family, span.start), Boundary(pack.family, span.stop)
        self.compute_s = 0.0  # of the call in progress
        self._batcher, self._context, self._chatter = batcher, context, context.peer()

    def check_in(self) -> None:
        """Run no further layer for a stream that has ended, as all do when the server stops."""
        if not self._context.is_active():
            raise Unavailable("the stream has ended")

    def start(self, call: ExpertCall) -> Callable[[], Sums]:
        def wait() -> Sums:
            timed = self._batcher.run(self._chatter, call)
            self.compute_s -= timed.queue_s
            return timed.result

        return wait

    def close(self) -> None:
        """The batcher is the executor's."""


class SpanService(SpanServicer):
    """It never logs a request: a carry gives the text away."""

    def __init__(
        self,
        pack: Pack,
        fingerprint: Fingerprint,
        batcher: Batcher,
        ram: CallRam,
        conversations: ConversationStore,
        neighbours: Neighbours,
        products: Products | None = None,
    ) -> None:
        self._pack, self._fingerprint, self._batcher = pack, fingerprint, batcher
        self._ram, self._conversations, self._neighbours = ram, conversations, neighbours
        self._inboxes: dict[bytes, Inbox] = {}
        self._meetings = Quota("meetings", limits.MAX_MEETINGS_PER_SOURCE)
        self._layers, self._state_size = HeldLayers(pack, products), StateSize(pack)
        self._work_row_bytes = self._state_size.work_row_bytes()
        self._pass_rows = max(ram.layer_passes.size_bytes // self._work_row_bytes, LEAST_PASS_ROWS)
        self._quota = Quota("calls to spans", limits.MAX_SPAN_CALLS_PER_SOURCE)
        self._admitted = threading.Semaphore(limits.MAX_SPAN_CALLS)
        self._expiry = Routine("expiry")
        self._expiry.start(conversations.expire)

    def offer(self, layers: Bitset, resident: Bitset) -> None:
        """Serve these layers, and keep the dense weights of the `resident` ones in RAM."""
        self._layers.hold(layers, resident)

    def close(self) -> None:
        self._expiry.stop()
        self.offer(Bitset(), Bitset())
        self._conversations.clear()
        self._neighbours.close()

    def Run(
        self, request_iterator: Iterator[SpanRequest], context: grpc.ServicerContext
    ) -> Iterator[SpanReply]:
        greet(self._fingerprint, context)
        stream = None
        inbox, outbox = Inbox(request_iterator), Outbox(self._neighbours, self._ram.handovers)

        def room_for(request: SpanRequest) -> AbstractContextManager[None]:
            nonlocal stream
            span = self._span_of(request)
            stream = stream or _Stream(
                self._pack, span, self._state_size.caches(span), self._batcher, context
            )
            if span != stream.span:
                raise BadInput("the layers changed within a stream; open one for each span")
            # The carry is copied once to be decoded, and the one that leaves three times.
            row_bytes = stream.entry.row_bytes + 4 * stream.exit.row_bytes
            reply_bytes = self._count_rows(stream, request) * row_bytes
            return self._ram.for_messages(stream.owner.source, request.ByteSize(), reply_bytes)

        def answer(request: SpanRequest) -> SpanReply:
            assert stream
            reply = self._answer_or_skip(stream, request)
            if reply.carry and request.HasField("forward"):
                reply.forwarded = outbox.send(request.forward, request.end_layer, reply.carry)
            reply.inbox = inbox.name
            return reply

        self._inboxes[inbox.name] = inbox
        try:
            with closing(inbox), closing(outbox):
                yield from answer_each(inbox, room_for, answer)
        finally:
            del self._inboxes[inbox.name]
            if stream:
                self._conversations.forget(stream.owner)

    def Meet(self, request: MeetRequest, context: grpc.ServicerContext) -> MeetReply:
        with self._meetings.take(source_of(caller(context))):
            return MeetReply(round_trip_us=microseconds(self._neighbours.meet(request.peer_key)))

    def Deliver(
        self, request_iterator: Iterator[Handover], context: grpc.ServicerContext
    ) -> Iterator[HandoverReply]:
        greet(self._fingerprint, context)
        source = source_of(caller(context))
        for handover in request_iterator:
            if not (inbox := self._inboxes.get(handover.inbox)):
                raise Unavailable("the stream that the carry is for has ended")
            if (size_bytes := handover.ByteSize()) > limits.MAX_HANDOVER_BYTES:
                raise BadInput(f"hand over up to {limits.MAX_HANDOVER_BYTES} bytes at once")
            with self._ram.handovers.take(source, size_bytes, 0):
                inbox.hand_over(handover)
            del handover
            yield HandoverReply()

    def _span_of(self, request: SpanRequest) -> range:
        span, count = range(request.first_layer, request.end_layer), self._pack.layer_count
        if not span or span.stop > count:
            raise BadInput(
                f"there is no span from layer {span.start} to before {span.stop}; "
                f"choose among this model's {count} layers"
            )
        if request.HasField("forward") and span.stop == count:
            raise BadInput("no layer follows these, so forwarding would make a loop; leave it out")
        self._layers.check(span)
        return span

    def _count_rows(self, stream: _Stream, request: SpanRequest) -> int:
        """Also refuses a request that is past any limit."""
        feeds, most = request.feeds, limits.MAX_SPAN_FEEDS
        if not (
            bool(request.carry) <= len(feeds) <= most
            and len({feed.conversation for feed in feeds}) == len(feeds)
            and len(request.forks) <= most
            and len(request.closed) <= limits.MAX_SPAN_CONVERSATIONS
        ):
            raise BadInput(
                f"the request names too many conversations, none, or one twice; feed 1 to {most}, "
                f"fork up to {most}, and close up to {limits.MAX_SPAN_CONVERSATIONS}"
            )
        max_rows, context = min(stream.entry.max_rows, stream.exit.max_rows), self._pack.max_context
        rows = sum(feed.rows for feed in feeds)
        if rows > max_rows or not all(0 < f.rows <= context - f.position for f in feeds):
            raise BadInput(
                f"a feed is empty or too long; send up to {max_rows} rows in all, "
                f"at positions below {context}"
            )
        return rows

    def _answer_or_skip(self, stream: _Stream, request: SpanRequest) -> SpanReply:
        conversations, owner = self._conversations, stream.owner
        for fork in request.forks:
            conversations.fork(owner, fork.conversation, fork.source, fork.length)
        if request.closed:
            conversations.forget(owner, request.closed)
        if not request.feeds:
            return SpanReply(skipped=True)
        if not request.HasField("source"):
            return self._answer(stream, request)
        try:
            reply = self._answer(stream, request)
        except BadInput:  # The carry may be the sender's doing, so the chatter is to send its own.
            return SpanReply(skipped=True)
        reply.source.CopyFrom(request.source)
        return reply

    def _answer(self, stream: _Stream, request: SpanRequest) -> SpanReply:
        carry = stream.entry.decode(request.carry, sum(feed.rows for feed in request.feeds))
        began, stream.compute_s = time.monotonic(), 0
        with self._admission(stream), self._resumed(stream, request) as states:
            feeds = [(states[feed.conversation], feed.rows) for feed in request.feeds]
            reached = [state.length for state, _ in feeds]
            if reached == [feed.position for feed in request.feeds]:
                reply = SpanReply(carry=stream.exit.encode(self._run(stream, carry, feeds)))
                reply.reach.extend(encode_reach(state) for state, _ in feeds)
                _ROWS.inc(sum(rows for _, rows in feeds))
            else:
                reply = SpanReply(resume_at=reached)
        reply.compute_us = microseconds(max(stream.compute_s, 0))
        reply.queue_us = microseconds(max(time.monotonic() - began - stream.compute_s, 0))
        return reply

    @contextmanager
    def _admission(self, stream: _Stream) -> Iterator[None]:
        with self._quota.take(stream.owner.source):
            if not self._admitted.acquire(blocking=False):
                raise Overloaded("this executor is overloaded; use another, or try again shortly")
            try:
                yield
            finally:
                self._admitted.release()

    @contextmanager
    def _resumed(self, stream: _Stream, request: SpanRequest) -> Iterator[dict[int, LocalState]]:
        """Each fed conversation's state, as near to its feed's position as it can get."""
        most_bytes = {
            feed.conversation: sum(c.most_bytes(feed.position + feed.rows) for c in stream.caches)
            for feed in request.feeds
        }
        with self._conversations.use(stream.owner, most_bytes) as states:
            for feed in request.feeds:
                states[feed.conversation].rewind(feed.position)
            yield states

    def _run(self, stream: _Stream, carry: Carry, feeds: Sequence[tuple[LocalState, int]]) -> Carry:
        """In as many passes as the RAM for them requires. The bits do not depend on that."""
        pool, outputs, first = self._ram.layer_passes, [], 0
        for part in _cut(feeds, self._pass_rows):
            count = sum(rows for _, rows in part)
            inputs = {name: array[first : first + count] for name, array in carry.items()}
            work_bytes = max(count * self._work_row_bytes, pool.size_bytes // _RUNNING_PASSES)
            with pool.take(stream.owner.source, work_bytes):
                began = time.monotonic()
                outputs.append(self._layers.run(stream.span, inputs, part, stream, stream.check_in))
                stream.compute_s += time.monotonic() - began
            first += count
        return {name: join([output[name] for output in outputs]) for name in outputs[0]}


def _cut(
    feeds: Sequence[tuple[LocalState, int]], most_rows: int
) -> Iterator[list[tuple[LocalState, int]]]:
    """The same rows in the same order, in parts of at most so many."""
    part, room = [], most_rows
    for state, rows in feeds:
        while rows:
            taken = min(rows, room)
            part.append((state, taken))
            rows, room = rows - taken, room - taken
            if not room:
                yield part
                part, room = [], most_rows
    if part:
        yield part
