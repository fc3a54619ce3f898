"""One executor, as a chatter sees it: its connection, its health and its measured pace."""

import enum
import logging
import random
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import wait
from dataclasses import dataclass
from typing import Any

import grpc
import numpy as np
from grpc_health.v1.health_pb2 import HealthCheckRequest
from grpc_health.v1.health_pb2_grpc import HealthStub

from lumabri.bitset import Bitset
from lumabri.engine.fingerprint import Fingerprint, check_fingerprint, required
from lumabri.engine.pack.layout import ExpertLayout
from lumabri.engine.seams import ExpertCall
from lumabri.errors import BadInput, LumabriError, Unavailable
from lumabri.rpc.dialer import Link
from lumabri.rpc.expert_wire import Codec, decode_fingerprint, encode_fingerprint
from lumabri.rpc.status import Overloaded
from lumabri.rpc.streams import StreamPool
from lumabri.swarm.experts.choice import Pace
from lumabri.swarm.experts.exec_channel import PendingExec
from lumabri.swarm.peers.directory import Directory
from lumabri.swarm.peers.listing import Peer
from lumabri.tracker.holdings import ExpertHolding, Service
from lumabri.v1.expert_pb2 import ExecReply, ExecRequest
from lumabri.v1.expert_pb2_grpc import ExpertStub

_log = logging.getLogger(__name__)

_PROBE_CALLS = 5  # most of a `Pace`'s window, so that one probe can change a peer's rank
_PROBE_TIMEOUT_S = 20.0
_REPROBE_S = 2.0
_PROBE_RARITY = 100
_MAX_BACKOFF_S = 4.0
_REFUSED_S = _SPARE_S = 30.0
_STALL_REST_S, _MAX_REST_S = 30.0, 600.0


class Status(enum.Enum):
    NEW = "not measured yet"
    READY = "answering"
    LATE = "late or overloaded, so a last resort until it passes a probe"
    STALLED = "alive, but it left a call unanswered"
    SPARE = "disconnected, since enough quicker peers hold its experts"
    DOWN = "not answering"
    REFUSED = "refused"
    UNTRUSTED = "not in LUMABRI_TRUSTED_PEERS"
    BANNED = "banned for a wrong result"


@dataclass(frozen=True)
class Terms:
    """What this chatter asks of every executor."""

    layout: ExpertLayout
    codec: Codec
    fingerprint: Fingerprint
    allow_skew: bool

    @property
    def required(self) -> Fingerprint:
        return required(self.fingerprint, self.allow_skew)


class Replica:
    """The `FarEnd` of the lanes to one peer. Only the table's threads probe and disconnect it."""

    def __init__(self, number: int, listing: Peer, terms: Terms) -> None:
        self.number, self.name = number, f"peer {number}"
        self.id = listing.key.hex()
        self.listing = listing
        self.holding: ExpertHolding | None = None
        self.by_layer: dict[int, int] = {}  # the set of experts that it offers in each layer
        self.status = Status.NEW
        self.trouble = ""  # the last error
        self.skewed = False  # whether its known-answer digest differs, and that was waived
        self.pace = Pace()
        self.calls = 0
        self.link: Link | None = None
        self.spans: set[object] = set()  # open span streams, which need the link kept
        self.probe_at = 0.0
        self._terms = terms
        self._lanes = StreamPool(self)
        self._strikes = 0
        self._stall_rest_s = 0.0
        self._last_ride: Callable[[], PendingExec | None] = lambda: None  # weak: it may be 32 MiB
        self._probe: ExecRequest | None = None

    @property
    def held(self) -> int:
        return self.holding.held.bits if self.holding else 0

    @property
    def barred(self) -> bool:
        return self.status in (Status.UNTRUSTED, Status.BANNED)

    def relist(self, listing: Peer, holding: ExpertHolding | None) -> bool:
        """Take the tracker's news. Returns whether its experts have changed."""
        if holding and holding.per_layer != self._terms.layout.count:
            holding = None
        changed = self.held != (holding.held.bits if holding else 0)
        if changed or listing.routes != self.listing.routes:
            self.probe_at = 0
        self.listing, self.holding = listing, holding
        if changed:
            held = holding.by_layer(self._terms.layout.layers) if holding else {}
            self.by_layer = {layer: experts.bits for layer, experts in held.items()}
        return changed

    def send(self, request: ExecRequest) -> PendingExec:
        ride = self._lanes.send(request)
        self._last_ride = weakref.ref(ride)
        return ride

    def is_alive(self, timeout_s: float) -> bool:
        """Tells a busy peer from a frozen one."""
        try:
            if link := self.link:
                HealthStub(link.channel).Check(HealthCheckRequest(), timeout_s)  # type: ignore[attr-defined]
        except (grpc.RpcError, ValueError):
            return False
        return link is not None

    def probe(self, directory: Directory) -> None:
        """Connect, and time a few calls on rows of zeros, which say nothing of the conversation."""
        try:
            if self.status is Status.DOWN:
                self.disconnect()  # it may have moved, or be reachable only by relay now
            if self.holding and self.holding.fingerprint:
                check_fingerprint(self.holding.fingerprint, self._terms.required)
            self.link = self.link or directory.connect(self.listing, Service.EXECUTOR)
            for _ in range(_PROBE_CALLS):
                self._probe = self._terms.codec.encode_call(self._blank_call())
                ride = self.send(self._probe)
                if not wait([ride], _PROBE_TIMEOUT_S).done and ride.cancel():
                    raise Unavailable(f"{self.name} did not answer in time")
                ride.result()
        except LumabriError as error:
            self.strike(Unavailable(str(error)) if isinstance(error, BadInput) else error)
        else:
            stalled_meanwhile = self.status is Status.STALLED and time.monotonic() < self.probe_at
            if not stalled_meanwhile:
                self._become(Status.READY, self._rest_s())

    def disconnect(self) -> None:
        link, self.link = self.link, None
        if link:
            link.close()

    def spare(self) -> None:
        """Give up the connection, unless it has been in use of late."""
        in_use = self.spans or ((ride := self._last_ride()) and not ride.done())
        if self.status is Status.READY and self.probe_at < time.monotonic() and not in_use:
            self._become(Status.SPARE, _SPARE_S)
            self.disconnect()

    def strike(self, error: LumabriError) -> None:
        """Set the peer aside until it passes a probe. Only a real answer shortens the wait."""
        if isinstance(error, Unavailable | BadInput):
            status = Status.LATE if isinstance(error, Overloaded | BadInput) else Status.DOWN
            self._become(status, min(0.05 * 2**self._strikes, _MAX_BACKOFF_S))
            self._strikes = min(self._strikes + 1, 10)
        else:
            if str(error) != self.trouble:
                _log.warning("%s is not used: %s", self.name, error)
            self._become(Status.REFUSED, _REFUSED_S)
        self.trouble = str(error)

    def stalled(self) -> None:
        """It is alive, yet sat on a call. A probe would not show that, so it must wait it out."""
        self._stall_rest_s = min(2 * self._stall_rest_s or _STALL_REST_S, _MAX_REST_S)
        self._become(Status.STALLED, self._stall_rest_s)

    def open_stream(self, requests: Iterator[ExecRequest]) -> Any:
        if not (link := self.link) or self.barred:
            raise ValueError("not connected")
        metadata = encode_fingerprint(self._terms.required)
        return ExpertStub(link.channel).ExecStream(requests, metadata=metadata)

    def greet(self, metadata: Iterable[tuple[str, str | bytes]]) -> None:
        theirs = decode_fingerprint(metadata)
        check_fingerprint(theirs, self._terms.required)
        skewed = theirs.get("digest") != self._terms.fingerprint["digest"]
        if skewed and not self.skewed:
            _log.warning(
                "%s computes different bits, which LUMABRI_ALLOW_CODEGEN_SKEW accepts: replies "
                "may not reproduce, and its results are checked only within a tolerance",
                self.name,
            )
        self.skewed = self.skewed or skewed

    def answered(self, ride: PendingExec, reply: ExecReply) -> None:
        request, codec = ride.request, self._terms.codec
        if not codec.answers(reply, len(request.rows) // codec.row_bytes):
            raise Unavailable(f"{self.name} sent a reply of the wrong size")
        slots = request.experts[:]
        self.pace.record(len(slots) - slots.count(-1), ride.elapsed_s, reply.compute_us / 1e6)
        if request is not self._probe:
            self.calls += 1
            self._strikes = 0
            if self.status is Status.READY:
                # A peer can be quick on probes alone. Each time that wins it real calls back,
                # those cost this much again, so it must not happen often.
                slow_s = min(_PROBE_RARITY * self.pace.latency_s, _MAX_REST_S)
                self.probe_at = time.monotonic() + max(self._rest_s(), slow_s)

    def failed(self, ride: PendingExec, error: LumabriError) -> None:
        if ride.request is not self._probe:
            self.strike(error)

    def abandoned(self, ride: PendingExec) -> None:
        if self.status is Status.READY:
            self.strike(Overloaded(f"{self.name} was late"))

    def _become(self, status: Status, probe_in_s: float) -> None:
        if not self.barred:
            self.status, self.probe_at = status, time.monotonic() + probe_in_s

    def _rest_s(self) -> float:
        """Probes take at most 1% of an idle peer's compute."""
        probe_s = _PROBE_CALLS * self._terms.layout.top_k * self.pace.slot_s
        return max(_REPROBE_S, _PROBE_RARITY * probe_s)

    def _blank_call(self) -> ExpertCall:
        """For experts picked at random, so that they are as cold as a real call's."""
        if not (layers := list(self.by_layer.items())):
            raise Unavailable(f"{self.name} holds no expert")
        layer, held = random.choice(layers)
        members = list(Bitset.from_bits(held))
        experts = random.sample(members, min(len(members), self._terms.layout.top_k))
        row = np.zeros((1, self._terms.codec.row_bytes), np.uint8)
        gates = np.full((1, len(experts)), 1 / len(experts), np.float32)
        return ExpertCall(layer, row, np.array([experts], np.int32), gates)
