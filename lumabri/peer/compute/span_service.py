"""The Span service. span.proto is its contract."""

import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property

import grpc
from prometheus_client import Counter

from lumabri import limits
from lumabri.bitset import Bitset
from lumabri.engine.fingerprint import Fingerprint
from lumabri.engine.pack import Pack
from lumabri.engine.run.layers import LocalLayers
from lumabri.engine.run.state import LocalState
from lumabri.engine.seams import ExpertCall, Feed, Sums, between_layers
from lumabri.errors import BadInput, Unavailable
from lumabri.machine import spare_ram_bytes
from lumabri.peer.compute.batcher import Batcher
from lumabri.peer.compute.conversations import ConversationStore, StreamStates
from lumabri.peer.compute.expert_service import greet
from lumabri.rpc.expert_wire import microseconds
from lumabri.rpc.sources import Quota, caller, source_of
from lumabri.rpc.span_wire import Boundary, encode_reach
from lumabri.rpc.status import Overloaded
from lumabri.settings import Settings
from lumabri.v1.span_pb2 import SpanReply, SpanRequest
from lumabri.v1.span_pb2_grpc import SpanServicer

_ROWS = Counter("lumabri_span_rows", "Rows that this executor has run through whole layers.")

_RUNNING_CALLS = 8  # their experts take turns; the rest of their work shares the cores freely


def whole_layers(pack: Pack, held: Mapping[int, Bitset]) -> Bitset:
    """The set of layers that an executor can run, given its set of experts in each."""
    layout, layers = pack.experts, range(pack.layer_count)
    return Bitset(i for i in layers if len(held.get(layout.sponsor(i), ())) == layout.count)


@dataclass
class _Turns:
    """The Experts seam for one stream, which takes turns with every other caller."""

    batcher: Batcher
    chatter: str
    queue_s: float = 0

    def start(self, call: ExpertCall) -> Callable[[], Sums]:
        def wait() -> Sums:
            timed = self.batcher.run(self.chatter, call)
            self.queue_s += timed.queue_s
            return timed.sums

        return wait

    def confirm(self) -> None:
        """Nothing to audit."""

    def close(self) -> None:
        """The batcher is the executor's."""


class _Stream:
    """One chatter's use of one range of layers."""

    def __init__(self, pack: Pack, span: range, turns: _Turns, owner: StreamStates) -> None:
        self.span, self.turns, self.owner = span, turns, owner
        self.entry, self.exit = Boundary(pack.family, span.start), Boundary(pack.family, span.stop)
        self._pack = pack

    @cached_property
    def layers(self) -> LocalLayers:
        return LocalLayers(self._pack, self.turns, self.span)


@contextmanager
def _while_wanted(context: grpc.ServicerContext) -> Iterator[None]:
    """Run no further layer for a stream that has ended, as all do when the server stops."""

    def check_in() -> None:
        if not context.is_active():
            raise Unavailable("the stream has ended")

    before = between_layers.set(check_in)
    try:
        yield
    finally:
        between_layers.reset(before)


class SpanService(SpanServicer):
    """It never logs a request: a carry gives the text away."""

    def __init__(
        self, pack: Pack, fingerprint: Fingerprint, batcher: Batcher, settings: Settings
    ) -> None:
        self._pack, self._fingerprint, self._batcher = pack, fingerprint, batcher
        if settings.span_gb is None:
            self._budget_bytes = spare_ram_bytes(replace(settings, ram_gb=None)) // 4
        else:
            self._budget_bytes = int(settings.span_gb * 1e9)
        self._conversations = ConversationStore(self._budget_bytes, settings.span_idle_s)
        self._whole = Bitset()
        self._quota = Quota("calls to spans", limits.MAX_SPAN_CALLS_PER_SOURCE)
        self._admitted = threading.Semaphore(limits.MAX_SPAN_CALLS)
        self._running = threading.Semaphore(_RUNNING_CALLS)
        self._closed = threading.Event()
        sweep_s = min(settings.span_idle_s / 4, 10)
        threading.Thread(target=self._sweep, args=[sweep_s], name="expiry", daemon=True).start()

    def offer(self, held: Mapping[int, Bitset]) -> Bitset:
        """Fetch the dense weights of the layers whose experts are all `held`, and serve those."""
        whole = whole_layers(self._pack, held) if self._budget_bytes else Bitset()
        for layer in self._whole - whole:
            self._pack.store.release(self._pack.dense_extent(layer))
        self._whole &= whole
        self._pack.store.fetch(*map(self._pack.dense_extent, whole))
        self._whole = whole
        return whole

    def close(self) -> None:
        self._whole = Bitset()
        self._closed.set()

    def Run(
        self, request_iterator: Iterator[SpanRequest], context: grpc.ServicerContext
    ) -> Iterator[SpanReply]:
        greet(self._fingerprint, context)
        turns, owner = (
            _Turns(self._batcher, context.peer()),
            StreamStates(source_of(caller(context))),
        )
        stream = None
        try:
            for request in request_iterator:
                span = self._span_of(request)
                stream = stream or _Stream(self._pack, span, turns, owner)
                if span != stream.span:
                    raise BadInput("the layers changed within a stream; open one for each span")
                with _while_wanted(context):
                    reply = self._answer(stream, request)
                yield reply
        finally:
            self._conversations.forget(owner)

    def _span_of(self, request: SpanRequest) -> range:
        span, count = range(request.first_layer, request.end_layer), self._pack.layer_count
        if not span or span.stop > count:
            raise BadInput(
                f"there is no span from layer {span.start} to before {span.stop}; "
                f"choose among this model's {count} layers"
            )
        if lacking := [layer for layer in span if layer not in self._whole]:
            raise Unavailable(f"layer {lacking[0]} is not held here; ask the tracker who holds it")
        return span

    def _answer(self, stream: _Stream, request: SpanRequest) -> SpanReply:
        carry = stream.entry.decode(request.carry, self._count_rows(stream, request))
        began = time.monotonic()
        with self._quota.take(stream.owner.source), self._turn():
            stream.turns.queue_s = time.monotonic() - began
            states = self._resume(stream.owner, request)
            feeds = [Feed(states[feed.conversation], feed.rows) for feed in request.feeds]
            reached = [state.length for state, _ in feeds]
            if reached == [feed.position for feed in request.feeds]:
                reply = SpanReply(carry=stream.exit.encode(stream.layers.run(carry, feeds)))
                reply.reach.extend(map(encode_reach, states.values()))
                _ROWS.inc(sum(rows for _, rows in feeds))
            else:
                reply = SpanReply(resume_at=reached)
            self._conversations.keep(stream.owner, states)
        reply.queue_us = microseconds(stream.turns.queue_s)
        reply.compute_us = microseconds(max(time.monotonic() - began - stream.turns.queue_s, 0))
        return reply

    def _count_rows(self, stream: _Stream, request: SpanRequest) -> int:
        """Also refuses a request that is past any limit."""
        feeds, most = request.feeds, limits.MAX_SPAN_FEEDS
        if not (
            0 < len(feeds) <= most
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

    def _resume(self, owner: StreamStates, request: SpanRequest) -> dict[int, LocalState]:
        """Each fed conversation's state, as near to its feed's position as it can get."""
        conversations = self._conversations
        for fork in request.forks:
            twin = conversations.find(owner, fork.source).fork(fork.length)
            conversations.keep(owner, {fork.conversation: twin})
        if request.closed:
            conversations.forget(owner, request.closed)
        states = {f.conversation: conversations.find(owner, f.conversation) for f in request.feeds}
        for feed in request.feeds:
            states[feed.conversation].rewind(feed.position)
        return states

    @contextmanager
    def _turn(self) -> Iterator[None]:
        if not self._admitted.acquire(blocking=False):
            raise Overloaded("this executor is overloaded; use another, or try again shortly")
        try:
            with self._running:
                yield
        finally:
            self._admitted.release()

    def _sweep(self, every_s: float) -> None:
        while not self._closed.wait(every_s):
            self._conversations.expire()
