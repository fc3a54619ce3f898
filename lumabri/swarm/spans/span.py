"""A stage on a peer: one stream, and the conversations that the peer keeps for it."""

import itertools
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from lumabri.engine.fingerprint import Fingerprint
from lumabri.engine.pack import Pack
from lumabri.engine.seams import Carry, Feed, between_layers
from lumabri.errors import BadInput, LumabriError, Unavailable
from lumabri.limits import MAX_SPAN_CONVERSATIONS, MAX_SPAN_FEEDS
from lumabri.rpc.expert_wire import encode_fingerprint
from lumabri.rpc.span_wire import Boundary, landing
from lumabri.rpc.status import Overloaded
from lumabri.rpc.streams import CallStream, PendingCall
from lumabri.swarm.experts.remote_experts import LIVENESS_S, SILENCE_S
from lumabri.swarm.peers.costs import Timing
from lumabri.swarm.peers.replica import Replica
from lumabri.swarm.peers.table import ReplicaTable
from lumabri.swarm.spans.pipeline import Outcome
from lumabri.swarm.spans.plan import Leg
from lumabri.swarm.spans.survey import Survey
from lumabri.v1.span_pb2 import SpanFeed, SpanFork, SpanReach, SpanReply, SpanRequest
from lumabri.v1.span_pb2_grpc import SpanStub

PATIENCE_S = 15.0
"""For a holder that is alive, beyond four times what its rows would take one by one."""

_SLOWEST_BYTES_S = 50_000
_MAX_LAPSES, _LAPSE_ROWS = 3, 32  # a holder may forget so often, until it takes so many new rows

PendingSpan = PendingCall[SpanRequest, SpanReply]


class Lost(Unavailable):
    """A span failed, and its states are gone. If only `cut_off`, its holder may soon be back."""

    def __init__(self, leg: Leg, why: str, *, cut_off: bool) -> None:
        super().__init__(why)
        self.leg, self.cut_off = leg, cut_off


@dataclass(eq=False)
class SpanState:
    """It only takes notes for the next call, which says so if the holder has forgotten it."""

    span: "Span"
    number: int
    length: int = 0
    reach: SpanReach = field(default_factory=SpanReach)
    lapses: int = 0
    forgiven_at: int = 0  # the length at which its lapses stop counting

    def rewind(self, length: int) -> None:
        if length < self.length:
            self.length = landing(self.reach, length)

    def fork(self, length: int) -> "SpanState":
        twin = self.span.open()
        twin.length = self.length
        twin.reach.CopyFrom(self.reach)
        twin.rewind(length)
        if twin.length:
            fork = SpanFork(conversation=twin.number, source=self.number, length=twin.length)
            self.span.forks.append(fork)
        return twin

    def close(self) -> None:
        self.span.closed.append(self.number)


class _Holder:
    """The `FarEnd` of a span's lane. It knows no pack, so a lane that lingers keeps no weights."""

    def __init__(self, replica: Replica, fingerprint: Fingerprint) -> None:
        self.name, self._replica, self._fingerprint = replica.name, replica, fingerprint

    def open_stream(self, requests: Iterator[SpanRequest]) -> Any:
        if not (link := self._replica.link) or self._replica.barred:
            raise ValueError("not connected")
        # Never with the digest waived: nobody could audit a skewed holder.
        metadata = encode_fingerprint(self._fingerprint)
        return SpanStub(link.channel).Run(requests, metadata=metadata)

    def greet(self, metadata: Iterable[tuple[str, str | bytes]]) -> None:
        self._replica.greet(metadata)
        if self._replica.skewed:
            raise BadInput(f"{self.name} computes different bits")

    def answered(self, ride: PendingSpan, reply: SpanReply) -> None:
        """Whoever waits for a ride deals with its end."""

    def failed(self, ride: PendingSpan, error: LumabriError) -> None: ...

    def abandoned(self, ride: PendingSpan) -> None: ...


class Span:
    """A `Stage`."""

    def __init__(self, leg: Leg, pack: Pack, table: ReplicaTable, survey: Survey) -> None:
        self.leg = leg
        self._table, self._survey, self._replica = table, survey, table.replicas[leg.place]
        self.name = self._replica.name
        self.streams = bool(self._replica.holding and self._replica.holding.streamed)
        self._entry = Boundary(pack.family, leg.layers.start)
        self._exit = Boundary(pack.family, leg.layers.stop)
        self.max_rows = min(self._entry.max_rows, self._exit.max_rows)
        self._row_s = 4 * survey.predict_s(leg)
        self._row_s += (self._entry.row_bytes + self._exit.row_bytes) / _SLOWEST_BYTES_S
        # For the next request. A fork that falls out costs a replay, and a close waits for expiry.
        self.forks: deque[SpanFork] = deque(maxlen=MAX_SPAN_FEEDS)
        self.closed: deque[int] = deque(maxlen=MAX_SPAN_CONVERSATIONS)
        self._numbers = itertools.count(1)
        self._ride: PendingSpan | None = None
        self._deadline = 0.0
        self._replica.spans.add(self)
        self._lane = CallStream(_Holder(self._replica, table.terms.fingerprint))

    def open(self) -> SpanState:
        return SpanState(self, next(self._numbers))

    def start(self, carry: Carry, feeds: Sequence[Feed]) -> Callable[[], Outcome]:
        if self._ride and not self._ride.done():
            with self._guard():  # its caller was interrupted, and a lane carries one call at a time
                self._wait(self._ride)
        if self._lane.error:  # it broke between calls, and the holder may well be back
            self._lane = CallStream(self._lane.far_end)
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
        self._table.used_at = now = time.monotonic()
        self._deadline = now + PATIENCE_S + self._row_s * sum(rows for _, rows in feeds)
        self._ride = ride = self._lane.send(request)
        return partial(self._finish, ride, states)

    def close(self) -> None:
        self._lane.close()
        self._replica.spans.discard(self)

    @contextmanager
    def _guard(self) -> Iterator[None]:
        try:
            yield
        except LumabriError as error:
            # A refusal is about this span. The peer's experts may serve as well as ever.
            refused = isinstance(error, BadInput | Overloaded)
            cut_off = isinstance(error, Unavailable) and not refused
            if not refused:
                self._replica.strike(error)
            self._survey.shun(self.leg.place, briefly=cut_off)
            self._lane.close()  # if no other route can be had, the next call starts afresh
            why = f"{self.name} stopped answering" if cut_off else str(error)
            raise Lost(self.leg, why, cut_off=cut_off) from None

    def _wait(self, ride: PendingSpan) -> SpanReply:
        timeout_s = SILENCE_S
        while True:
            with suppress(TimeoutError):
                reply = ride.result(timeout_s)
                self._ride = None
                return reply
            between_layers.get()()
            frozen = not self._replica.is_alive(LIVENESS_S)
            if (frozen or time.monotonic() > self._deadline) and not ride.done():
                raise (Unavailable if frozen else Overloaded)(f"{self.name} did not answer in time")
            timeout_s = LIVENESS_S

    def _finish(self, ride: PendingSpan, states: Sequence[SpanState]) -> Outcome:
        with self._guard():
            return self._accept(ride, self._wait(ride), states)

    def _accept(self, ride: PendingSpan, reply: SpanReply, states: Sequence[SpanState]) -> Outcome:
        feeds, pace = ride.request.feeds, self._replica.pace
        self._replica.calls += 1
        timing = Timing(reply.compute_us / 1e6, reply.queue_us / 1e6, pace.latency_s)
        if reply.resume_at:
            self._fall_behind(states, reply.resume_at)
            return Outcome(None, timing)
        rows = sum(feed.rows for feed in feeds)
        carry = self._exit.decode(reply.carry, rows)
        if len(reply.reach) != len(feeds):
            raise BadInput(f"{self.name} sent a reply of the wrong size")
        for state, feed, reach in zip(states, feeds, reply.reach, strict=True):
            state.length += feed.rows
            state.reach.CopyFrom(reach)  # a reference would keep the whole reply
            if state.length >= state.forgiven_at:
                state.lapses = 0
        if rows == 1:
            self._survey.record(self.leg, ride.elapsed_s - pace.least_latency_s)
        return Outcome(carry, timing)

    def _fall_behind(self, states: Sequence[SpanState], resume_at: Sequence[int]) -> None:
        lengths = [state.length for state in states]
        if len(resume_at) != len(states) or resume_at == lengths:
            raise BadInput(f"{self.name} asked for a replay that makes no sense")
        for state, position in zip(states, resume_at, strict=True):
            if position < state.length:
                if not state.lapses:
                    state.forgiven_at = state.length + _LAPSE_ROWS
                state.length, state.lapses = position, state.lapses + 1
            if position > state.length or state.lapses > _MAX_LAPSES:
                raise Overloaded(f"{self.name} cannot keep the conversation")
