"""Calling a peer's executor: what this chatter asks of it, and what each answer teaches."""

import logging
import time
from collections.abc import Iterable, Iterator
from typing import Any

import grpc

from lumabri.engine.fingerprint import Fingerprint, check_fingerprint, required
from lumabri.engine.pack.layout import ExpertLayout
from lumabri.errors import BadInput, LumabriError, Unavailable
from lumabri.rpc.expert_wire import Codec, decode_fingerprint, encode_fingerprint
from lumabri.rpc.status import Overloaded
from lumabri.rpc.streams import PendingCall, StreamPool
from lumabri.swarm.peers.backoff import Fault
from lumabri.swarm.peers.contact import Contact, Status
from lumabri.swarm.peers.table import PeerTable
from lumabri.swarm.peers.waiting import Stalled
from lumabri.v1.expert_pb2 import ExecReply, ExecRequest
from lumabri.v1.expert_pb2_grpc import ExpertStub

_log = logging.getLogger(__name__)

PendingExec = PendingCall[ExecRequest, ExecReply]

PROBE_CALLS = 5  # These fill most of a median's window, so one probe can change a peer's rank.
_REPROBE_S, _LONGEST_REPROBE_S = 2.0, 600.0
_PROBE_RARITY = 100  # Probes take at most one part in this many of a peer's time.


class Executors:
    """The peers of `table` that run experts laid out as in `layout`. Any thread may use it."""

    def __init__(self, table: PeerTable, layout: ExpertLayout, fingerprint: Fingerprint) -> None:
        self.table, self.layout, self.fingerprint = table, layout, fingerprint
        self.codec = Codec(layout.shape.width, layout.shape.row_bytes)
        self.required = required(fingerprint, table.directory.settings.allow_codegen_skew)
        self.used_at = time.monotonic()
        self._pools: dict[Contact, StreamPool[ExecRequest, ExecReply]] = {}

    def send(self, contact: Contact, request: ExecRequest) -> PendingExec:
        """Never blocks or raises. Its end is recorded in the contact before the caller sees it."""
        if (pool := self._pools.get(contact)) is None:
            known = self.table.contacts
            pools = {c: pool for c, pool in self._pools.items() if known.get(c.id) is c}
            pool = StreamPool(_ExpertFarEnd(self, contact))
            self._pools = pools | {contact: pool}
        call = pool.send(request)
        contact.note_call(call)
        return call

    def channel(self, contact: Contact) -> grpc.Channel:
        """Raises `ValueError` if there is none, as gRPC does for one that is closed."""
        if contact.barred or not (link := contact.executor.link):
            raise ValueError("not connected")
        return link.channel

    def greet(self, contact: Contact, metadata: Iterable[tuple[str, str | bytes]]) -> None:
        """Refuse an executor whose fingerprint differs, before it is sent an activation."""
        theirs = decode_fingerprint(metadata)
        check_fingerprint(theirs, self.required)
        if theirs.get("digest") != self.fingerprint["digest"] and not contact.skewed:
            contact.skewed = True
            _log.warning(
                "%s computes different bits, which LUMABRI_ALLOW_CODEGEN_SKEW accepts: replies "
                "may not reproduce, and its results are checked only within a tolerance",
                contact.name,
            )

    def put_off_probe(self, contact: Contact, *, was_called: bool) -> None:
        probe_s = PROBE_CALLS * self.layout.top_k * contact.speed.slot.value
        # A peer can be quick on probes alone. Each time that this wins it real calls back, they
        # cost as much again, so it must not happen often.
        slow_s = contact.speed.latency.value if was_called else 0
        pause_s = min(_PROBE_RARITY * max(probe_s, slow_s), _LONGEST_REPROBE_S)
        contact.probe_at = time.monotonic() + max(_REPROBE_S, pause_s)


def set_aside(contact: Contact, error: LumabriError) -> None:
    """Give a peer no expert calls, or only as a last resort, until it passes a probe."""
    if isinstance(error, Stalled):
        fault = Fault.STALLED
    elif isinstance(error, Overloaded | BadInput):
        fault = Fault.LATE
    elif isinstance(error, Unavailable):
        fault = Fault.DOWN
    else:
        fault = Fault.REFUSED
        if str(error) != contact.experts_backoff.reason:
            _log.warning("%s is not used: %s", contact.name, error)
    contact.experts_backoff.fail(fault, str(error))


class _ExpertFarEnd:
    """The `FarEnd` of the expert streams to one peer."""

    def __init__(self, executors: Executors, contact: Contact) -> None:
        self.name, self._executors, self._contact = contact.name, executors, contact

    def open_stream(self, requests: Iterator[ExecRequest]) -> Any:
        stub = ExpertStub(self._executors.channel(self._contact))
        return stub.ExecStream(requests, metadata=encode_fingerprint(self._executors.required))

    def greet(self, metadata: Iterable[tuple[str, str | bytes]]) -> None:
        self._executors.greet(self._contact, metadata)

    def answered(self, call: PendingExec, reply: ExecReply) -> None:
        contact, codec, slots = self._contact, self._executors.codec, call.request.experts[:]
        if not codec.answers(reply, len(call.request.rows) // codec.row_bytes):
            raise Unavailable(f"{self.name} sent a reply of the wrong size")
        filled = len(slots) - slots.count(-1)
        # The time of a reply that lay unread is only an upper bound.
        if call.was_awaited or call.elapsed_s < contact.speed.predict_call_s(filled):
            contact.speed.record_call(filled, call.elapsed_s, reply.compute_us / 1e6)

    def failed(self, call: PendingExec, error: LumabriError) -> None:
        set_aside(self._contact, error)

    def abandoned(self, call: PendingExec) -> None:
        if self._contact.status is Status.READY:
            set_aside(self._contact, Overloaded(f"{self.name} was late"))
