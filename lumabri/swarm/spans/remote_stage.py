"""A stage on a peer: one stream, and the conversations that the peer keeps for it."""

import itertools
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from lumabri.engine.family import Family
from lumabri.engine.seams import Carry, Feed
from lumabri.errors import BadInput, LumabriError, Unavailable
from lumabri.limits import MAX_SPAN_CONVERSATIONS, MAX_SPAN_FEEDS
from lumabri.rpc.expert_wire import encode_fingerprint
from lumabri.rpc.span_wire import Boundary, landing, read_reach
from lumabri.rpc.status import Overloaded
from lumabri.rpc.streams import CallStream, PendingCall
from lumabri.swarm.peers.backoff import Fault
from lumabri.swarm.peers.contact import Contact
from lumabri.swarm.peers.costs import Timing
from lumabri.swarm.peers.executors import Executors, set_aside
from lumabri.swarm.peers.waiting import MOVE_PATIENCE_S, Stalled, Wait
from lumabri.swarm.spans.estimator import Estimator
from lumabri.swarm.spans.plan import Leg
from lumabri.swarm.spans.stage import StageOutput
from lumabri.v1.span_pb2 import SpanFeed, SpanFork, SpanReach, SpanReply, SpanRequest
from lumabri.v1.span_pb2_grpc import SpanStub

# A peer may forget a conversation a few times, and is forgiven after some new rows of it.
_MAX_LAPSES, _LAPSE_ROWS = 3, 32

PendingSpan = PendingCall[SpanRequest, SpanReply]


class Lost(Unavailable):
    """A span failed, and its states are gone. Whoever catches this decides whether to `blame`."""

    def __init__(self, leg: Leg, contact: Contact, cause: LumabriError) -> None:
        self.leg, self.contact, self.cause = leg, contact, cause
        # Only a peer that was cut off may soon be back.
        refused = isinstance(cause, Overloaded | Stalled) or not isinstance(cause, Unavailable)
        self.cut_off = not refused
        super().__init__(str(cause) if refused else f"{contact.name} stopped answering")

    def blame(self) -> None:
        """A refusal is about spans alone. The peer's experts may serve as well as ever."""
        fault = Fault.INTERRUPTED if self.cut_off else Fault.REFUSED
        if isinstance(self.cause, Stalled):
            fault = Fault.STALLED
        self.contact.spans_backoff.fail(fault, str(self))
        if not isinstance(self.cause, BadInput | Overloaded | Stalled):
            set_aside(self.contact, self.cause)


@dataclass(eq=False)
class SpanState:
    """It only takes notes for the next call, whose reply says if the peer has forgotten it."""

    stage: "RemoteStage"
    number: int
    length: int = 0
    reach: SpanReach = field(default_factory=SpanReach)
    lapses: int = 0
    forgiven_at: int = 0  # At this length its lapses stop counting.

    def rewind(self, length: int) -> None:
        if length < self.length:
            self.length = landing(self.reach, length)

    def fork(self, length: int) -> "SpanState":
        twin = self.stage.open()
        twin.length = self.length
        twin.reach = self.reach
        twin.rewind(length)
        if twin.length:
            fork = SpanFork(conversation=twin.number, source=self.number, length=twin.length)
            self.stage.forks.append(fork)
        return twin

    def close(self) -> None:
        self.stage.closed.append(self.number)


class _SpanFarEnd:
    """The `FarEnd` of a span's stream. It knows no pack, so a stream that lingers keeps none."""

    def __init__(self, executors: Executors, contact: Contact) -> None:
        self.name, self._executors, self._contact = contact.name, executors, contact

    def open_stream(self, requests: Iterator[SpanRequest]) -> Any:
        # The digest is never waived here, since nobody could check a skewed span.
        metadata = encode_fingerprint(self._executors.fingerprint)
        return SpanStub(self._executors.channel(self._contact)).Run(requests, metadata=metadata)

    def greet(self, metadata: Iterable[tuple[str, str | bytes]]) -> None:
        self._executors.greet(self._contact, metadata)
        if self._contact.skewed:
            raise BadInput(f"{self.name} computes different bits")

    def answered(self, call: PendingSpan, reply: SpanReply) -> None:
        """Whoever waits for a call deals with its end."""

    def failed(self, call: PendingSpan, error: LumabriError) -> None: ...

    def abandoned(self, call: PendingSpan) -> None: ...


class RemoteStage:
    """A `Stage`."""

    def __init__(
        self, leg: Leg, contact: Contact, family: Family, executors: Executors, estimator: Estimator
    ) -> None:
        self.leg, self.contact, self.is_closed = leg, contact, False
        self.streams = bool(contact.holding and contact.holding.streamed)
        self._executors, self._estimator = executors, estimator
        self._entry = Boundary(family, leg.layers.start)
        self._exit = Boundary(family, leg.layers.stop)
        self.max_rows = min(self._entry.max_rows, self._exit.max_rows)
        self._row_s = estimator.predict_s(contact, leg.layers)
        # These go with the next request. A fork that falls out costs a replay, and a close that
        # does waits for the peer's own expiry.
        self.forks: deque[SpanFork] = deque(maxlen=MAX_SPAN_FEEDS)
        self.closed: deque[int] = deque(maxlen=MAX_SPAN_CONVERSATIONS)
        self._numbers = itertools.count(1)
        self._stream = CallStream(_SpanFarEnd(executors, contact))
        contact.executor.users.add(self)

    def open(self) -> SpanState:
        return SpanState(self, next(self._numbers))

    def start(
        self, carry: Carry, feeds: Sequence[Feed], wake: Callable[[], None]
    ) -> Callable[[], StageOutput | None]:
        contact = self.contact
        if self._stream.error or contact.barred:
            # It broke between calls, and the peer may well be back. A barred one gets no stream.
            self._stream.close()
            self._stream = CallStream(self._stream.far_end)
        states: list[Any] = [state for state, _ in feeds]
        request = SpanRequest(
            first_layer=self.leg.layers.start,
            end_layer=self.leg.layers.stop,
            forks=self.forks,
            closed=self.closed,
            feeds=(
                SpanFeed(conversation=state.number, position=state.length, rows=feed.rows)
                for state, feed in zip(states, feeds, strict=True)
            ),
            carry=self._entry.encode(carry),
        )
        self.forks.clear()
        self.closed.clear()
        call = self._stream.send(request)
        call.add_done_callback(lambda _: wake())
        contact.note_call(call)
        self._executors.used_at = time.monotonic()
        rows = sum(feed.rows for feed in feeds)
        size_bytes = rows * (self._entry.row_bytes + self._exit.row_bytes)
        wait = Wait(contact.name, contact.executor.link, size_bytes, rows * self._row_s)
        return partial(self._poll, call, wait, states)

    def close(self) -> None:
        self.is_closed = True
        self._stream.close()
        self.contact.executor.users.discard(self)

    def _poll(self, call: PendingSpan, wait: Wait, states: list[SpanState]) -> StageOutput | None:
        try:
            if call.done():
                return self._accept(call, call.result(), states)
            wait.check(lambda: MOVE_PATIENCE_S)
        except LumabriError as error:
            self._stream.close()  # If no other route can be had, the next call starts afresh.
            raise Lost(self.leg, self.contact, error) from None
        return None

    def _accept(self, call: PendingSpan, reply: SpanReply, states: list[SpanState]) -> StageOutput:
        feeds, latency = call.request.feeds, self.contact.speed.latency
        self.contact.calls += 1
        timing = Timing(reply.compute_us / 1e6, reply.queue_us / 1e6, latency.value)
        if reply.resume_at:
            self._fall_behind(states, reply.resume_at)
            return StageOutput(None, timing)
        rows = sum(feed.rows for feed in feeds)
        carry = self._exit.decode(reply.carry, rows)
        if len(reply.reach) != len(feeds):
            raise BadInput(f"{self.contact.name} sent a reply of the wrong size")
        for state, feed, reach in zip(states, feeds, reply.reach, strict=True):
            state.length += feed.rows
            state.reach = read_reach(reach)
            if state.length >= state.forgiven_at:
                state.lapses = 0
        self.contact.spans_backoff.recover()
        if rows == 1:
            self._estimator.record(self.leg, call.elapsed_s - latency.least)
        return StageOutput(carry, timing)

    def _fall_behind(self, states: Sequence[SpanState], resume_at: Sequence[int]) -> None:
        name, lengths = self.contact.name, [state.length for state in states]
        if len(resume_at) != len(states) or resume_at == lengths:
            raise BadInput(f"{name} asked for a replay that makes no sense")
        for state, position in zip(states, resume_at, strict=True):
            if position < state.length:
                if not state.lapses:
                    state.forgiven_at = state.length + _LAPSE_ROWS
                state.length, state.lapses = position, state.lapses + 1
            if position > state.length or state.lapses > _MAX_LAPSES:
                raise Overloaded(f"{name} cannot keep the conversation")
