"""Calling a peer's executor: what this chatter asks of it, and what each answer teaches."""

import logging
import time
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import grpc
from numpy.typing import NDArray

from lumabri.engine.fingerprint import Fingerprint, check_fingerprint, required
from lumabri.engine.pack import Pack
from lumabri.engine.seams import NO_EXPERT
from lumabri.errors import BadInput, LumabriError, Unavailable
from lumabri.rpc.expert_wire import Codec, decode_fingerprint, encode_fingerprint
from lumabri.rpc.product_wire import decode_outputs, size_of
from lumabri.rpc.status import Overloaded
from lumabri.rpc.streams import PendingCall, StreamPool
from lumabri.swarm.peers.backoff import Fault
from lumabri.swarm.peers.contact import Contact
from lumabri.swarm.peers.costs import Timing
from lumabri.swarm.peers.table import PeerTable
from lumabri.swarm.peers.waiting import Stalled
from lumabri.swarm.peers.work import expert_work, product_work
from lumabri.v1.expert_pb2 import ExecReply, ExecRequest
from lumabri.v1.expert_pb2_grpc import ExpertStub

_log = logging.getLogger(__name__)


class Answer(NamedTuple):
    result: NDArray[Any]  # It is sums, or a product.
    timing: Timing


PendingExec = PendingCall[ExecRequest, Answer]

PROBE_CALLS = 5  # These fill most of a median's window, so one probe can change a peer's rank.
_REPROBE_S, _LONGEST_REPROBE_S = 2.0, 600.0
_PROBE_RARITY = 100  # Probes take at most one part in this many of a peer's time.


class Executors:
    """The peers of `table` that compute for `pack`. Any thread may use it."""

    def __init__(self, table: PeerTable, pack: Pack, fingerprint: Fingerprint) -> None:
        self.table, self.fingerprint = table, fingerprint
        # It is in a cycle with its streams, so keeping the pack would keep the weights mapped.
        self.layout, self.matrices = (layout := pack.experts), pack.matrices
        self.codec = Codec(layout.shape.width, layout.shape.row_bytes)
        self.usual_work = expert_work(layout, layout.layers[0], 1, layout.top_k, layout.top_k)
        self.required = required(fingerprint, table.directory.settings.allow_codegen_skew)
        self.used_at = time.monotonic()
        self._pools: dict[Contact, StreamPool[ExecRequest, Answer]] = {}

    @property
    def is_any_busy(self) -> bool:
        return any(contact.is_awaited for contact in self._pools)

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
        probe_s = PROBE_CALLS * self.usual_work.read_bytes * contact.speed.experts.read.value
        # A peer can be quick on probes alone. Each time that this wins it real calls back, they
        # cost as much again, so it must not happen often.
        slow_s = contact.speed.latency.value if was_called else 0
        pause_s = min(_PROBE_RARITY * max(probe_s, slow_s), _LONGEST_REPROBE_S)
        now = time.monotonic()
        if not was_called:  # A peer that has just been met may still be reading its weights.
            pause_s = min(pause_s, (now - contact.met_at) / 2)
        contact.probe_at = now + max(_REPROBE_S, pause_s)


def _put_off_probe_if_slow(contact: Contact) -> None:
    """After a product. That times no expert, so the probes of a quick peer go on as before."""
    pause_s = min(_PROBE_RARITY * contact.speed.latency.value, _LONGEST_REPROBE_S)
    if pause_s > _REPROBE_S:
        contact.probe_at = max(contact.probe_at, time.monotonic() + pause_s)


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

    def answered(self, call: PendingExec, message: ExecReply) -> Answer:
        request, executors, contact = call.request, self._executors, self._contact
        result: NDArray[Any] | None
        if request.matrix:
            cut, rows = size_of(request, executors.matrices)
            result, rate = decode_outputs(message, rows, cut.outputs), contact.speed.dense
        else:
            rows = len(request.rows) // executors.codec.row_bytes
            result, rate = executors.codec.decode_sums(message, rows), contact.speed.experts
        if result is None:
            raise Unavailable(f"{self.name} sent a reply of the wrong size, or not finite")
        compute_s = message.compute_us / 1e6
        if rate.is_due or contact.executor.dialling:
            self._learn(call, rows, compute_s)
        return Answer(
            result, Timing(compute_s, message.queue_us / 1e6, contact.speed.latency.value)
        )

    def _learn(self, call: PendingExec, rows: int, compute_s: float) -> None:
        request, executors, contact = call.request, self._executors, self._contact
        record = partial(contact.speed.record_call, is_exact=call.was_awaited)
        if request.matrix:
            work = product_work(*size_of(request, executors.matrices))
            record(contact.speed.dense, work, call.elapsed_s, compute_s)
            _put_off_probe_if_slow(contact)
            return
        slots = [expert for expert in request.experts[:] if expert != NO_EXPERT]
        work = expert_work(executors.layout, request.layer, rows, len(set(slots)), len(slots))
        record(contact.speed.experts, work, call.elapsed_s, compute_s)
        if not contact.executor.dialling:
            executors.put_off_probe(contact, was_called=True)

    def failed(self, call: PendingExec, error: LumabriError) -> None:
        set_aside(self._contact, error)

    def abandoned(self, call: PendingExec) -> None:
        if self._contact.is_ready:
            set_aside(self._contact, Overloaded(f"{self.name} was late"))
