"""Connections that are ready to use: encrypted, pinned to a key, and proving the token."""

import socket
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest
from grpc_health.v1.health_pb2_grpc import HealthStub

from lumabri.errors import BadInput, LumabriError, Misnamed, Unavailable
from lumabri.limits import MAX_CALL_S, MAX_HANDSHAKE_S, MAX_MESSAGE_BYTES
from lumabri.rpc import sockets, tls
from lumabri.rpc.access import Prover, audience, token_proof
from lumabri.rpc.address import Address, resolve
from lumabri.rpc.channel import ClosableChannel
from lumabri.rpc.invitation import Invitation
from lumabri.rpc.liveness import Watch, keepalive_options
from lumabri.rpc.pins import Pins
from lumabri.rpc.pulse import PulseFollower
from lumabri.rpc.status import error_of, no_answer
from lumabri.rpc.tunnel import Tunnel
from lumabri.settings import Settings
from lumabri.trust.identity import short
from lumabri.v1.relay_pb2 import Target
from lumabri.v1.tracker_pb2 import Service

Request = TypeVar("Request")
Reply = TypeVar("Reply")

# TCP asks again after 1, 3 and 7 seconds, when a full queue has dropped its first packet.
CONNECT_TIMEOUT_S = 8.0
TRACKER_SERVICE = "lumabri.v1.Tracker"

_OPTIONS = (
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.enable_http_proxy", 0),  # `http_proxy` would capture even loopback
    ("grpc.use_local_subchannel_pool", 1),  # each channel is a connection, with no old backoff
    ("grpc.min_reconnect_backoff_ms", MAX_HANDSHAKE_S * 1000),  # the connect timeout
    ("grpc.initial_reconnect_backoff_ms", 200),
    ("grpc.max_reconnect_backoff_ms", 1000),
)
# How long a peer may be silent. A frozen executor holds up a reply, so it gets the least.
_PATIENCE_S = {Service.SERVICE_EXECUTOR: 4.0, Service.SERVICE_MAINTAINER: 8.0}
_TRACKER_PATIENCE_S = 20.0
# A tunnel passes its bytes on only in whole frames.
_RELAY_ALLOWANCE_S = 2.0
_LOOK_S = 0.25


class WrongPort(Misnamed):
    """A Lumabri server answered, but not as a tracker."""


class Link:
    """A channel that has answered once. If its connection breaks, it redials the same way.

    When the peer has sent nothing for some seconds, though it was pinged, the link's calls fail
    with UNAVAILABLE. They never do while bytes move, or because the peer is busy.
    """

    def __init__(
        self,
        channel: grpc.Channel,
        key: bytes,
        address: Address,
        patience_s: float,
        tunnel: Tunnel | None = None,
    ) -> None:
        self.channel, self.key, self.address = channel, key, address
        self._tunnel = tunnel
        self._watch = Watch(tunnel.address if tunnel else address, patience_s)
        self._pulse: PulseFollower | None = None

    @property
    def relayed(self) -> bool:
        return self._tunnel is not None

    @property
    def is_lost(self) -> bool:
        """Whether its connection has ended or been cut, which shows even while no call is made."""
        return self._watch.is_lost

    @property
    def moved_at(self) -> float:
        """When payload last crossed in either direction, on the monotonic clock.

        It can be two seconds behind, and overlooks messages as small as pings. A pause of this
        process counts as movement, since the peer may have been waiting for it.
        """
        return self._watch.moved_at

    def call(
        self,
        method: "grpc.UnaryUnaryMultiCallable[Request, Reply]",
        request: Request,
        stall_s: float,
    ) -> Reply:
        """Make a unary call, and raise `TimeoutError` once nothing has moved for `stall_s`."""
        started = time.monotonic()
        pending = method.future(request, timeout=MAX_CALL_S)
        while time.monotonic() - max(started, self.moved_at) < stall_s:
            with suppress(grpc.FutureTimeoutError):
                return pending.result(_LOOK_S)
        pending.cancel()
        raise TimeoutError

    def ping_s(self) -> float:
        """The time of one empty call."""
        check = HealthStub(self.channel).Check  # type: ignore[attr-defined]  # Its stubs lack it.
        began = time.perf_counter()
        try:
            check(HealthCheckRequest(), timeout=CONNECT_TIMEOUT_S)
        except (grpc.RpcError, ValueError):  # The second is for a channel that has been closed.
            raise no_answer(f"peer {short(self.key)}") from None
        return time.perf_counter() - began

    def open(self, who: str, connect_s: float, service: str = "", *, pulse: bool = False) -> "Link":
        """Try the handshake, the token and the service with one health check, or close and raise.

        `connect_s` bounds only the wait for TCP. With `pulse` the link can also follow an upload.
        """
        try:
            self._check_health(who, connect_s, service)
        except BaseException:
            self.close()
            raise
        if pulse:
            self._pulse = PulseFollower(self.channel, self._watch.note_payload)
        return self

    def close(self) -> None:
        self._watch.close()
        if self._pulse:
            self._pulse.close()
        self.channel.close()
        if self._tunnel:
            self._tunnel.close()

    def _check_health(self, who: str, connect_s: float, service: str) -> None:
        check = HealthStub(self.channel).Check  # type: ignore[attr-defined]  # Its stubs lack it.
        # A handshake takes several round trips in silence, and a tunnel takes three handshakes.
        with self._watch.allowing(CONNECT_TIMEOUT_S if self.relayed else 0):
            pending = check.future(HealthCheckRequest(service=service), timeout=MAX_HANDSHAKE_S)
            try:
                failure = pending.exception(connect_s)
            except grpc.FutureTimeoutError:
                if not sockets.is_connected(self._watch.address) and pending.cancel():
                    raise no_answer(who) from None
                failure = pending.exception()
        if failure is not None:
            raise self._explain(failure, who)

    def _explain(self, failure: grpc.RpcError, who: str) -> LumabriError:
        if self._watch.has_cut:
            return no_answer(who)
        if self._tunnel and self._tunnel.failure:
            return self._tunnel.failure
        if failure.code() == grpc.StatusCode.NOT_FOUND:
            return WrongPort(
                f"{self.address} is a peer's port for bytes or experts; "
                "give the tracker's, which is the lowest of an origin's three"
            )
        if failure.code() != grpc.StatusCode.UNAVAILABLE:
            return error_of(failure, who)
        if "certificate" in (failure.details() or "").lower():
            return Unavailable(f"{who} showed a certificate from another key; not used")
        return Unavailable(
            f"cannot connect to {who}; check that it runs, with the same LUMABRI_ENCRYPT"
        )


class Dialer:
    """Whoever asks for a link closes it. Any thread may ask."""

    def __init__(self, settings: Settings) -> None:
        if not settings.encrypt and settings.require_pin:
            raise BadInput("a pin cannot be checked without TLS; unset LUMABRI_ENCRYPT=0")
        self._settings = settings
        self._pins = Pins(settings)

    def tracker(self, invitation: Invitation) -> Link:
        """Learn the tracker's key, check it against the pins, and only then speak to it."""
        address = invitation.address
        connection, reached = connect(address)
        with connection:
            if self._settings.encrypt:
                key = tls.presented_key(connection, address)
                self._pins.check_tracker(address, key, invitation.pin)
            else:
                key = audience(self._settings, b"")
        channel = self._channel(reached, key, _TRACKER_PATIENCE_S)
        link = Link(channel, key, reached, _TRACKER_PATIENCE_S)
        return link.open(f"the tracker at {address}", CONNECT_TIMEOUT_S, TRACKER_SERVICE)

    def direct(self, address: Address, target: Target, timeout_s: float) -> Link:
        """`timeout_s` is for an address that drops packets. A slow handshake may take longer."""
        key, patience_s = target.peer_key, _PATIENCE_S[target.service]
        self._pins.check_peer(address, key)
        link = Link(self._channel(address, key, patience_s), key, address, patience_s)
        return link.open(f"peer {short(key)} at {address}", timeout_s, pulse=_takes_uploads(target))

    def relayed(self, tracker: Callable[[], Link], target: Target) -> Link:
        key = target.peer_key
        self._pins.check_peer(None, key)
        relay = tracker().address
        try:
            tunnel = Tunnel(lambda: self.beside(tracker()), target)
        except OSError as error:
            raise Unavailable(
                f"cannot open a loopback port for the relay: {_cause(error)}; "
                "check `ulimit -n`, and that 127.0.0.1 is up"
            ) from None
        patience_s = _PATIENCE_S[target.service] + _RELAY_ALLOWANCE_S
        link = Link(self._channel(tunnel.address, key, patience_s), key, relay, patience_s, tunnel)
        who = f"peer {short(key)} through {relay}"
        return link.open(who, CONNECT_TIMEOUT_S, pulse=_takes_uploads(target))

    def beside(self, tracker: Link) -> grpc.Channel:
        """Another connection to a tracker, for bulk that would hold up the calls on the first.

        It needs no watch of its own: the tracker's link cuts every connection to that address.
        """
        return self._channel(tracker.address, tracker.key, patience_s=MAX_CALL_S)

    def channel(self, address: Address, key: bytes) -> grpc.Channel:
        """A connection that only the holder of `key` can answer, for a call with a deadline."""
        return self._channel(address, key, patience_s=MAX_CALL_S)

    def _channel(self, address: Address, key: bytes, patience_s: float) -> grpc.Channel:
        target = f"ipv6:{address}" if ":" in address.host else f"ipv4:{address}"
        options = (*_OPTIONS, *keepalive_options(patience_s))
        if self._settings.encrypt:
            credentials = grpc.ssl_channel_credentials(tls.authority_pem(key))
            name = ("grpc.ssl_target_name_override", tls.SERVER_NAME)
            channel = grpc.secure_channel(target, credentials, (*options, name))
        else:
            channel = grpc.insecure_channel(target, options)
        channel, proof = ClosableChannel(channel), token_proof(self._settings, key)
        return grpc.intercept_channel(channel, Prover(proof)) if proof else channel


def connect(address: Address) -> tuple[socket.socket, Address]:
    """A TCP connection to the first of the host's addresses that takes one, and that address."""
    for ip in resolve(address.host):
        reached = Address(ip, address.port)
        try:
            return socket.create_connection(reached, CONNECT_TIMEOUT_S), reached
        except OSError as error:
            cause = _cause(error)
    raise Unavailable(
        f"cannot reach the tracker at {address}: {cause}; check the address, that "
        "lumabri-server runs there, and that its firewall opens the port"
    )


def _cause(error: OSError) -> str:
    return (error.strerror or "no answer").lower()


def _takes_uploads(target: Target) -> bool:
    return target.service == Service.SERVICE_EXECUTOR
