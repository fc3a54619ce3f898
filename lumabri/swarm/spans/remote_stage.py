"""A stage on a peer: one stream, and the conversations that the peer keeps for it."""

from lumabri.engine.family import Family
from lumabri.engine.seams import State
from lumabri.errors import BadInput, LumabriError, Unavailable
from lumabri.limits import KIB, MAX_HANDOVER_BYTES, MAX_HANDOVER_BYTES_PER_PEER
from lumabri.rpc.span_wire import Boundary
from lumabri.rpc.status import Overloaded
from lumabri.swarm.peers.backoff import Fault
from lumabri.swarm.peers.contact import Contact
from lumabri.swarm.peers.executors import Executors, set_aside
from lumabri.swarm.peers.waiting import Stalled
from lumabri.swarm.spans.estimator import Estimator
from lumabri.swarm.spans.plan import Leg
from lumabri.swarm.spans.span_state import Notes, SpanState
from lumabri.swarm.spans.span_stream import SpanStream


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


class Lied(Lost):
    """It is proved that the peer lied about a carry that it forwarded, or was forwarded."""

    def __init__(self, leg: Leg, contact: Contact) -> None:
        super().__init__(leg, contact, LumabriError(f"{contact.name} lied about a forwarded carry"))


class RemoteStage:
    """A `Stage`. A `SpanCall` feeds it, and any number of those can be in flight."""

    def __init__(
        self, leg: Leg, contact: Contact, family: Family, executors: Executors, estimator: Estimator
    ) -> None:
        self.leg, self.contact, self.estimator, self.is_closed = leg, contact, estimator, False
        self.streams = bool(contact.holding and contact.holding.streamed)
        self.entry = Boundary(family, leg.layers.start)
        self.exit = Boundary(family, leg.layers.stop)
        self.max_rows = min(self.entry.max_rows, self.exit.max_rows)
        self.row_s = estimator.predict_s(contact, leg.layers)
        self.notes = Notes()
        self.answered_at = 0.0  # This is on the clock of `time.perf_counter`.
        self._executors = executors
        self._stream = SpanStream(executors, contact, leg.layers)
        contact.executor.users.add(self)

    def open(self) -> SpanState:
        return SpanState(self.notes)

    def answered(self, state: State) -> int:
        assert isinstance(state, SpanState)
        return state.answered

    def open_stream(self) -> SpanStream:
        """If it broke between calls, the peer may well be back. A barred one gets no stream."""
        if self._stream.is_broken or self.contact.barred:
            self._stream.close()
            self._stream = SpanStream(self._executors, self.contact, self.leg.layers)
        return self._stream

    def takes_from(self, sender: "RemoteStage", rows: int, rows_ahead: int) -> bool:
        """Whether a call of so many rows can be forwarded here, and is quicker for it.

        The sender may still be keeping the `rows_ahead` of it, which are in flight to this stage.
        """
        return (
            bool(self._stream.inbox and not self._stream.is_broken)
            and rows <= min(self.max_rows, (MAX_HANDOVER_BYTES - KIB) // self.entry.row_bytes)
            and (rows_ahead + rows) * self.entry.row_bytes <= MAX_HANDOVER_BYTES_PER_PEER
            and self.estimator.hops.saving_s(sender.contact, self.contact) > 0
        )

    def flush(self) -> None:
        """Tell the peer which calls have gone stale, if no new call has."""
        self._stream.flush()

    def close(self) -> None:
        self.is_closed = True
        self._stream.close()
        self.contact.executor.users.discard(self)
