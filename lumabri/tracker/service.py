"""`Tracker.Register` and `Tracker.Locate`."""

import bisect
import functools
import itertools
import secrets
import threading
import time
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import grpc
from google.protobuf.message import DecodeError
from prometheus_client import Gauge

from lumabri import limits
from lumabri.errors import BadInput
from lumabri.routine import Routine
from lumabri.rpc.address import Scope, may_steer, scope
from lumabri.rpc.liveness import MAX_GAP_S, SWEEP_S
from lumabri.rpc.sources import caller, source_of
from lumabri.tracker import wire
from lumabri.tracker.holdings import ExpertHolding, FileHolding, Offer
from lumabri.tracker.leases import Lease, Leases
from lumabri.tracker.pieces import assign_pieces
from lumabri.tracker.placement import Placement
from lumabri.tracker.publishers import Publishers
from lumabri.tracker.registration import Registrar
from lumabri.tracker.relay import Relay
from lumabri.tracker.shares import Shares, afresh
from lumabri.tracker.sites import Sites
from lumabri.tracker.slicing import Slicing
from lumabri.trust.keys import KEY_BYTES, SecretKey
from lumabri.trust.version import check_name
from lumabri.v1 import tracker_pb2 as pb
from lumabri.v1.relay_pb2_grpc import add_RelayServicer_to_server

HEARTBEAT_S = 2.0
BEATS_PER_LEASE = 4
# A larger swarm is paced, so that the tracker gets about this many calls of each method a second.
_CALLS_PER_S = 100

_PEERS = Gauge("lumabri_tracker_leases", "Leases that have not expired.")
_VERSIONS = Gauge("lumabri_tracker_versions", "Model versions that some peer holds.")


class Tracker:
    def __init__(
        self, identity: SecretKey, audience: bytes, publishers: Publishers, *, is_open: bool
    ) -> None:
        """Registrations must be signed for `audience`, which under TLS is the tracker's key."""
        self._key, self._registrar = identity.public, Registrar(audience)
        self._sites, self._publishers = Sites(identity), publishers
        self._is_open = is_open
        self._leases = leases = Leases()
        self._relay = Relay(leases, self._registrar)
        self._pieces: Shares[FileHolding] = Shares(
            leases, lambda offer: offer.files, lambda _: afresh(assign_pieces)
        )
        self._experts: Shares[ExpertHolding] = Shares(
            leases, lambda offer: offer.experts, lambda model: Placement(model).update
        )
        self._slices: Shares[ExpertHolding] = Shares(
            leases, lambda offer: offer.experts, lambda _: Slicing().update
        )
        self._started_s, self._start = time.monotonic(), 1 + secrets.randbits(63)
        self._swept_s = self._started_s
        self._sweeping = Routine("leases")
        self._listing_lock = threading.Lock()
        self._listing = functools.lru_cache(maxsize=16)(self._list_all)
        _PEERS.set_function(leases.__len__)
        _VERSIONS.set_function(lambda: len(leases.versions()))

    def attach(self, server: grpc.Server) -> None:
        """`Locate` returns bytes: to parse a long list and serialise it again is most of a call."""
        unary = grpc.unary_unary_rpc_method_handler
        methods: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
            "Register": unary(
                self.Register, pb.RegisterRequest.FromString, pb.RegisterReply.SerializeToString
            ),
            "Locate": unary(self.Locate, pb.LocateRequest.FromString),
        }
        service = pb.DESCRIPTOR.services_by_name["Tracker"].full_name
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service, methods)])
        add_RelayServicer_to_server(self._relay, server)
        self._sweeping.start(self._sweep)

    def close(self) -> None:
        self._sweeping.stop()

    def Register(
        self, request: pb.RegisterRequest, context: grpc.ServicerContext
    ) -> pb.RegisterReply:
        key = request.peer_key
        if len(key) != KEY_BYTES:
            raise BadInput(f"peer_key must have {KEY_BYTES} bytes; see tracker.proto")
        if (size_bytes := len(request.offer)) > limits.MAX_OFFER_BYTES:
            raise BadInput(f"an offer is over {limits.MAX_OFFER_BYTES} bytes; offer less")
        now_s, heartbeat_s = time.monotonic(), self._heartbeat_s()
        lease_s = BEATS_PER_LEASE * heartbeat_s
        reply = pb.RegisterReply(heartbeat_ms=int(heartbeat_s * 1e3), lease_ms=int(lease_s * 1e3))
        stamp_s = self._registrar.check(request)
        if stamp_s is not None and now_s - stamp_s < lease_s / 2:
            origin, offer = caller(context), _parse(request.offer)
            host = listed_host(offer.host, origin.host, is_tracker=key == self._key)
            name = "" if self._is_open else offer.machine_name
            offer = replace(self._publishers.admit(key, offer), host=host, machine_name=name)
            if Scope.PUBLIC in (scope(origin.host), scope(host)):
                experts = (replace(holding, wants_spans=True) for holding in offer.experts)
                offer = replace(offer, experts=tuple(experts))
            site = self._sites.of(origin)
            lease = Lease(key, source_of(origin), offer, stamp_s, now_s + lease_s, size_bytes, site)
            if self._leases.take(lease):
                reply.accepted, reply.relay_ticket = True, self._registrar.ticket(key)
                self._assign(key, offer, reply)
        reply.nonce = self._registrar.nonce(key)
        return reply

    def Locate(self, request: pb.LocateRequest, context: grpc.ServicerContext) -> bytes:
        if name := request.model:
            check_name(name)
        revision = self._leases.revision(name)
        refilling = 0 if self._settled() else self._start
        if revision == request.known_revision:
            unchanged = pb.LocateReply(revision=revision, refresh_ms=self._refresh_ms())
            return unchanged.SerializeToString()
        # In a large swarm something has always changed, and every donor asks.
        if request.accepts_partial and (news := self._leases.changes(name, request.known_revision)):
            head = self._head(name, revision, refilling)
            head.partial = True
            head.gone.extend(key for key, lease in news.items() if not lease)
            parts = self._parts(head, name, filter(None, news.values()))
            if sum(map(len, parts)) <= limits.MAX_MESSAGE_BYTES:
                return b"".join(parts)
        with self._listing_lock:
            return self._listing(name, revision, refilling)

    def _assign(self, key: bytes, offer: Offer, reply: pb.RegisterReply) -> None:
        settled = self._settled()
        for files in (holding for holding in offer.files if holding.is_donor):
            if (share := self._pieces.share(key, files, settled)) is not None:
                reply.pieces.add(root=files.version.root, share=wire.set_to_wire(share))
        for experts in (holding for holding in offer.experts if holding.is_donor):
            if (share := self._experts.share(key, experts, settled)) is not None:
                run = self._slices.share(key, experts, settled)
                reply.experts.add(
                    root=experts.version.root,
                    share=wire.set_to_wire(share),
                    slices=wire.set_to_wire(experts.claimed_slices if run is None else run),
                )

    def _list_all(self, name: str, revision: int, refilling: int) -> bytes:
        """Peers are listed oldest first, so a flood of new ones cannot crowd out the rest."""
        parts = self._parts(self._head(name, revision, refilling), name, self._leases.holders(name))
        ends = list(itertools.accumulate(map(len, parts)))
        return b"".join(parts[: bisect.bisect_right(ends, limits.MAX_MESSAGE_BYTES, lo=1)])

    def _head(self, name: str, revision: int, refilling: int) -> pb.LocateReply:
        versions = [v for v in self._leases.versions() if not name or v.name == name]
        return pb.LocateReply(
            revision=revision,
            refresh_ms=self._refresh_ms(),
            versions=map(wire.version_to_wire, versions),
            refilling=refilling,
            guest_models=self._publishers.guest_names(versions),
        )

    def _parts(self, head: pb.LocateReply, name: str, leases: Iterable[Lease]) -> list[bytes]:
        """Joined, these are one serialised `LocateReply`."""
        peers = (lease.listed(name, self._relay.is_listening(lease.key)) for lease in leases)
        return [head.SerializeToString(), *peers]

    def _sweep(self) -> float:
        now_s = time.monotonic()
        if (gap_s := now_s - self._swept_s) > MAX_GAP_S:
            self._leases.extend(gap_s)  # No peer could renew while this process was not running.
        self._swept_s = now_s
        self._relay.cut_off(self._leases.expire(now_s))
        self._pieces.prune()
        self._experts.prune()
        self._slices.prune()
        return SWEEP_S

    def _heartbeat_s(self) -> float:
        return max(HEARTBEAT_S, len(self._leases) / _CALLS_PER_S)

    def _refresh_ms(self) -> int:
        return int(max(HEARTBEAT_S / 2, len(self._leases) / _CALLS_PER_S) * 1e3)

    def _settled(self) -> bool:
        return time.monotonic() - self._started_s > BEATS_PER_LEASE * self._heartbeat_s()


def listed_host(advertised: str, origin: str, *, is_tracker: bool) -> str:
    """Where others should dial a peer that calls from `origin`. Empty is the tracker's host."""
    if may_steer(origin, advertised):
        return advertised
    return "" if is_tracker or scope(origin) is Scope.MACHINE else origin


def _parse(offer: bytes) -> Offer:
    try:
        return wire.offer_from_wire(pb.Offer.FromString(offer))
    except DecodeError:
        raise BadInput("`offer` is not a serialised Offer; see tracker.proto") from None
