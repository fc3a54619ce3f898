"""One call to a holder, from sending it to believing its reply."""

import secrets
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from lumabri.engine.seams import Carry
from lumabri.errors import BadInput, LumabriError
from lumabri.rpc.handovers import SECRET_BYTES, digest_of, is_genuine, ticket_of
from lumabri.rpc.status import Overloaded
from lumabri.swarm.peers.costs import Timing
from lumabri.swarm.peers.waiting import MOVE_PATIENCE_S, Wait
from lumabri.swarm.spans.remote_stage import Lied, Lost, RemoteStage
from lumabri.swarm.spans.span_state import SpanState
from lumabri.v1.span_pb2 import Forward, Provenance, SpanFeed, SpanReply, SpanRequest

# A handover that is this much later than the chatter's own copy is given up.
HANDOVER_PATIENCE_S, _HANDOVER_BYTES_S = 1.0, 1e6


class Answer(NamedTuple):
    carry: Carry | None = None  # It is None if nothing was run, as the states now say.
    wanted: Sequence[range] = ()  # For each feed, these are the positions that are not stale.
    timing: Timing | None = None


class SpanCall:
    """Making one counts its rows in the states. Calls are sent in the order that they were made."""

    def __init__(self, stage: RemoteStage, feeds: Sequence[tuple[SpanState, int]]) -> None:
        self.stage, self._stream = stage, stage.open_stream()
        self._number = self._stream.next_number
        self._feeds = [state.feed(rows) for state, rows in feeds]
        self.rows = sum(rows for _, rows in feeds)
        self._request = SpanRequest(
            forks=stage.notes.forks,
            closed=stage.notes.closed,
            feeds=(
                SpanFeed(conversation=f.state.number, position=f.sent.start, rows=len(f.sent))
                for f in self._feeds
            ),
        )
        stage.notes.forks.clear()
        stage.notes.closed.clear()
        self.source: SpanCall | None = None
        self._digest = b""  # This is of its output, if that was forwarded.
        self._arrived_at: float | None = None
        self._wait: Wait | None = None
        self._is_withdrawn = False

    @property
    def is_stale(self) -> bool:
        return not any(feed.wanted for feed in self._feeds)

    def forward_to(self, onward: "SpanCall") -> None:
        """Have this call's output be the carry of another, which is for the same rows."""
        secret, key = secrets.token_bytes(SECRET_BYTES), onward.stage.contact.key
        self._request.forward.CopyFrom(
            Forward(peer_key=key, inbox=onward._stream.inbox, number=onward._number, secret=secret)
        )
        onward._request.source.CopyFrom(
            Provenance(peer_key=self.stage.contact.key, ticket=ticket_of(secret))
        )
        onward.source = self
        for feed, same_rows in zip(self._feeds, onward._feeds, strict=True):
            feed.onward = same_rows

    def send(self, carry: Carry | None, wake: Callable[[], None]) -> None:
        """A call that is forwarded to has no carry."""
        if carry:
            self._request.carry.update(self.stage.entry.encode(carry))
        self.sent_at = time.monotonic()
        self._pending = self._stream.send(self._request)
        self._pending.add_done_callback(lambda _: wake())

    def withdraw(self) -> None:
        for feed in self._feeds:
            feed.withdraw()

    def ask_to_skip(self) -> None:
        if not self._is_withdrawn and not self._pending.done():
            self._is_withdrawn = True
            self._stream.withdraw(self._number)

    def poll(self) -> Answer | None:
        """Only for the stage's oldest call. It never waits, and raises `Lost` if the peer fails."""
        if self.source and self.source._arrived_at is None:
            return None  # Its reply means nothing until the chatter has the input too.
        if self.source and not self.source._digest:
            return self._miss_handover(self.source)
        try:
            if self._pending.done():
                return self._accept(self._pending.result())
            self._check_patience()
        except Lost:
            self.withdraw()
            raise
        except LumabriError as error:
            self._stream.close()  # If no other route can be had, the next call starts afresh.
            self.withdraw()
            raise Lost(self.stage.leg, self.stage.contact, error) from None
        return None

    def _check_patience(self) -> None:
        """A holder's time begins when nothing else holds up its call."""
        stage, contact = self.stage, self.stage.contact
        size_bytes = self.rows * (stage.entry.row_bytes + stage.exit.row_bytes)
        usual_s = self.rows * stage.row_s
        self._wait = self._wait or Wait(contact.name, contact.executor.link, size_bytes, usual_s)
        self._wait.check(lambda: MOVE_PATIENCE_S)
        if self.source and self.source._arrived_at:
            late_s = time.perf_counter() - self.source._arrived_at
            if late_s > HANDOVER_PATIENCE_S + size_bytes / _HANDOVER_BYTES_S:
                self.ask_to_skip()  # A holder that has the carry will answer all the same.

    def _accept(self, reply: SpanReply) -> Answer:
        stage, contact = self.stage, self.stage.contact
        contact.calls += 1
        timing = Timing(reply.compute_us / 1e6, reply.queue_us / 1e6, contact.speed.latency.value)
        if reply.skipped and self.source:
            return self._miss_handover(self.source)
        if reply.resume_at:
            self._fall_behind(reply.resume_at)
            return Answer(timing=timing)
        carry = stage.exit.decode(reply.carry, self.rows)
        if len(reply.reach) != len(self._feeds):
            raise BadInput(f"{contact.name} sent a reply of the wrong size")
        self._check_source(reply.source)
        wanted = [feed.wanted for feed in self._feeds]
        for feed, reach in zip(self._feeds, reply.reach, strict=True):
            if feed.wanted:
                feed.state.note_answer(reach)
        contact.spans_backoff.recover()
        self._note_time()
        if reply.forwarded:
            self._digest = digest_of(reply.carry)
        return Answer(carry, wanted, timing)

    def _check_source(self, said: Provenance) -> None:
        """A holder that ran another carry than the chatter's copy must show who signed for it."""
        if self.source and said.digest != self.source._digest:
            said.peer_key, said.ticket = self.source.stage.contact.key, self._request.source.ticket
            liar = self.source.stage if is_genuine(said) else self.stage
            raise Lied(liar.leg, liar.contact)

    def _miss_handover(self, source: "SpanCall") -> Answer:
        """The rows are then due again, and go from the chatter's own tape."""
        self.stage.estimator.hops.fail(source.stage.contact, self.stage.contact)
        self.withdraw()
        self.ask_to_skip()
        return Answer()

    def _note_time(self) -> None:
        """Measure the holder by when its reply came, against when an instant one could have."""
        stage, pending = self.stage, self._pending
        path_s = stage.contact.speed.latency.least
        soonest = max(pending.written_at + path_s, stage.answered_at)
        if self.source and self.source._arrived_at:
            saving_s = stage.estimator.hops.saving_s(self.source.stage.contact, stage.contact)
            soonest = max(soonest, self.source._arrived_at + path_s - saving_s)
        self._arrived_at = stage.answered_at = pending.written_at + pending.elapsed_s
        if self.rows == 1:
            stage.estimator.record(stage.leg, self._arrived_at - soonest)

    def _fall_behind(self, resume_at: Sequence[int]) -> None:
        name, firsts = self.stage.contact.name, [feed.sent.start for feed in self._feeds]
        if len(resume_at) != len(firsts) or resume_at == firsts:
            raise BadInput(f"{name} asked for a replay that makes no sense")
        for feed, position in zip(self._feeds, resume_at, strict=True):
            if feed.wanted and position < feed.sent.start:
                feed.state.note_lapse(position)
            if position > feed.sent.start or feed.state.is_forgetful:
                raise Overloaded(f"{name} cannot keep the conversation")
        self.withdraw()
