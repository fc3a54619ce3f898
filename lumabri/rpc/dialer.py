"""Connections that are ready to use: encrypted, pinned to a key, and proving the token."""

import socket
from collections.abc import Callable
from dataclasses import dataclass

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest
from grpc_health.v1.health_pb2_grpc import HealthStub

from lumabri.errors import BadInput, Misnamed, Unavailable
from lumabri.limits import MAX_MESSAGE_BYTES
from lumabri.rpc import tls
from lumabri.rpc.access import Prover, audience, token_proof
from lumabri.rpc.address import Address, resolve
from lumabri.rpc.invitation import Invitation
from lumabri.rpc.pins import Pins
from lumabri.rpc.status import error_of
from lumabri.rpc.tunnel import Tunnel
from lumabri.settings import Settings
from lumabri.trust.identity import short
from lumabri.v1.relay_pb2 import Target
from lumabri.v1.tracker_pb2 import Service

CONNECT_TIMEOUT_S = 5.0
TRACKER_SERVICE = "lumabri.v1.Tracker"

_OPTIONS = (
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.enable_http_proxy", 0),  # `http_proxy` would capture even loopback
    ("grpc.use_local_subchannel_pool", 1),  # each channel is a connection, with no old backoff
    ("grpc.min_reconnect_backoff_ms", int(CONNECT_TIMEOUT_S * 1000)),  # the connect timeout
    ("grpc.initial_reconnect_backoff_ms", 200),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.http2.max_pings_without_data", 0),
)
# How long a silent peer is waited for. Pings queue behind data, so bulk transfers need patience;
# a frozen executor holds up a reply, so it gets little.
_PATIENCE_MS = {Service.SERVICE_EXECUTOR: 4000, Service.SERVICE_MAINTAINER: 12_000}
_TRACKER_PATIENCE_MS = 20_000
# A tunnel buffers megabytes, which take long on a thin uplink. The relay cuts off a silent peer.
_RELAYED_PATIENCE_MS = 100_000


class WrongPort(Misnamed):
    """A Lumabri server answered, but not as a tracker."""


@dataclass(frozen=True)
class Link:
    """A channel that has answered once. If its connection breaks, it redials the same way."""

    channel: grpc.Channel
    key: bytes
    address: Address
    tunnel: Tunnel | None = None

    @property
    def relayed(self) -> bool:
        return self.tunnel is not None

    def close(self) -> None:
        self.channel.close()
        if self.tunnel:
            self.tunnel.close()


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
        link = Link(self._channel(reached, key, _TRACKER_PATIENCE_MS), key, reached)
        return _answering(link, f"the tracker at {address}", CONNECT_TIMEOUT_S, TRACKER_SERVICE)

    def direct(self, address: Address, target: Target, timeout_s: float) -> Link:
        key = target.peer_key
        self._pins.check_peer(address, key)
        link = Link(self._channel(address, key, _PATIENCE_MS[target.service]), key, address)
        return _answering(link, f"peer {short(key)} at {address}", timeout_s)

    def relayed(self, tracker: Callable[[], Link], target: Target) -> Link:
        key = target.peer_key
        self._pins.check_peer(None, key)
        relay = tracker().address
        try:
            tunnel = Tunnel(lambda: tracker().channel, target)
        except OSError as error:
            raise Unavailable(
                f"cannot open a loopback port for the relay: {_cause(error)}; "
                "check `ulimit -n`, and that 127.0.0.1 is up"
            ) from None
        channel = self._channel(tunnel.address, key, _RELAYED_PATIENCE_MS)
        link = Link(channel, key, relay, tunnel)
        return _answering(link, f"peer {short(key)} through {relay}", CONNECT_TIMEOUT_S)

    def beside(self, tracker: Link) -> grpc.Channel:
        """Another connection to a tracker, for bulk that would hold up the calls on the first."""
        return self._channel(tracker.address, tracker.key, _RELAYED_PATIENCE_MS)

    def _channel(self, address: Address, key: bytes, patience_ms: int) -> grpc.Channel:
        target = f"ipv6:{address}" if ":" in address.host else f"ipv4:{address}"
        options = (
            *_OPTIONS,
            ("grpc.keepalive_time_ms", patience_ms * 3 // 8),
            ("grpc.keepalive_timeout_ms", patience_ms * 5 // 8),
            ("grpc.http2.ping_timeout_ms", patience_ms * 5 // 8),
        )
        if self._settings.encrypt:
            credentials = grpc.ssl_channel_credentials(tls.authority_pem(key))
            name = ("grpc.ssl_target_name_override", tls.SERVER_NAME)
            channel = grpc.secure_channel(target, credentials, (*options, name))
        else:
            channel = grpc.insecure_channel(target, options)
        proof = token_proof(self._settings, key)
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


def _answering(link: Link, who: str, timeout_s: float, service: str = "") -> Link:
    """A health check tries the handshake, the token and the service at once, and fails fast."""
    check = HealthStub(link.channel).Check  # type: ignore[attr-defined]  # its stubs lack it
    try:
        check(HealthCheckRequest(service=service), timeout=timeout_s)
    except grpc.RpcError as failure:
        link.close()
        if link.tunnel and link.tunnel.failure:
            raise link.tunnel.failure from None
        if failure.code() == grpc.StatusCode.NOT_FOUND:
            raise WrongPort(
                f"{link.address} is a peer's port for bytes or experts; "
                "give the tracker's, which is the lowest of an origin's three"
            ) from None
        if failure.code() != grpc.StatusCode.UNAVAILABLE:
            raise error_of(failure, who) from None
        if "certificate" in (failure.details() or "").lower():
            raise Unavailable(f"{who} showed a certificate from another key; not used") from None
        raise Unavailable(
            f"cannot connect to {who}; check that it runs, with the same LUMABRI_ENCRYPT"
        ) from None
    return link
