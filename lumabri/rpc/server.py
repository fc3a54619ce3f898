"""A gRPC server on one port, with TLS, the guard, reflection, health and a pulse."""

import errno
import socket
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from lumabri import limits
from lumabri.errors import BadInput
from lumabri.rpc import tls
from lumabri.rpc.access import token_proof
from lumabri.rpc.address import Address
from lumabri.rpc.direct_serving import DirectMethod
from lumabri.rpc.guard import Guard
from lumabri.rpc.liveness import IDLE_PING_S, ping_options
from lumabri.rpc.pulse import Pulse
from lumabri.settings import Settings
from lumabri.trust.identity import load_identity
from lumabri.v1.pulse_pb2_grpc import add_PulseServicer_to_server

EVERY_INTERFACE = "::"

# A reply waits for these many times a token, and their handlers stay on one thread.
_DIRECT_METHODS = ("/lumabri.v1.Expert/ExecStream",)

_OPTIONS = (
    ("grpc.so_reuseport", 0),  # or a second server would share the port in silence
    ("grpc.server_handshake_timeout_ms", limits.MAX_HANDSHAKE_S * 1000),
    ("grpc.max_connection_idle_ms", 600_000),
    # Free the threads of a client that vanished, and let clients ping as often as they do.
    *ping_options(IDLE_PING_S, limits.MAX_PING_S),
    ("grpc.http2.min_ping_interval_without_data_ms", 1000),
)


@dataclass(frozen=True)
class Capacity:
    """What one port takes. Each open stream may hold a thread, and a message's worth of memory."""

    streams: int = limits.MAX_STREAMS
    streams_per_source: int = limits.MAX_STREAMS_PER_SOURCE
    message_bytes: int = limits.MAX_SMALL_MESSAGE_BYTES


class Server:
    """Binds at once, so that a port in use is reported before any long work. Port 0 is any."""

    def __init__(
        self,
        settings: Settings,
        host: str,
        port: int,
        capacity: Capacity,
        interceptors: Sequence[grpc.ServerInterceptor] = (),
    ) -> None:
        identity = load_identity(settings)
        self.key = identity.public
        # With a thread for every stream allowed, none waits.
        self.grpc = grpc.server(
            ThreadPoolExecutor(capacity.streams, thread_name_prefix="rpc"),
            interceptors=[
                Guard(token_proof(settings, self.key), capacity.streams_per_source),
                *interceptors,
            ],
            options=(
                *_OPTIONS,
                ("grpc.max_receive_message_length", capacity.message_bytes),
                # Or gRPC cancels, with no reason given, part of any burst of over 1,000 calls.
                ("grpc.server.max_pending_requests", capacity.streams),
                ("grpc.server.max_pending_requests_hard_limit", 2 * capacity.streams),
            ),
            maximum_concurrent_rpcs=capacity.streams,
        )
        self._health = health.HealthServicer(experimental_non_blocking=False)
        self._started = False
        self._direct: list[DirectMethod] = []
        address = Address(host, port)
        try:
            if settings.encrypt:
                credentials = tls.server_credentials(identity.private)
                self.port = self.grpc.add_secure_port(str(address), credentials)
            else:
                self.port = self.grpc.add_insecure_port(str(address))
        except RuntimeError:
            raise BadInput(f"cannot listen on {address}: {_why_not(address)}") from None

    def start(self, *services: str) -> None:
        """Serve, and list `services`, by their full names, in reflection and health."""
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self.grpc)
        add_PulseServicer_to_server(Pulse(), self.grpc)
        for service in services:
            self._health.set(service, health_pb2.HealthCheckResponse.SERVING)
        listed = (*services, "lumabri.v1.Pulse", health.SERVICE_NAME, reflection.SERVICE_NAME)
        reflection.enable_server_reflection(listed, self.grpc)
        self.start_bare()

    def start_bare(self) -> None:
        """Serve what was added to `grpc`, with no reflection, health or pulse."""
        offered = (name for name in _DIRECT_METHODS if DirectMethod.is_offered(self.grpc, name))
        self._direct = [DirectMethod(self.grpc, name) for name in offered]
        self.grpc.start()
        for method in self._direct:
            method.accept()
        self._started = True

    def stop(self, grace_s: float | None = None) -> None:
        """Cancel the calls that are in progress after `grace_s`, and free the port."""
        if not self._started:
            self.start()  # gRPC lets go only of a port that it has served
        self._health.enter_graceful_shutdown()
        self.grpc.stop(grace_s).wait()


def _why_not(address: Address) -> str:
    """gRPC does not say why it could not bind, so ask the system."""
    host = "0.0.0.0" if address.host == EVERY_INTERFACE else address.host
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        socket.create_server((host, address.port), family=family).close()
    except OSError as error:
        if error.errno == errno.EACCES:
            return "the port needs privileges; choose a --port above 1023"
        if error.errno != errno.EADDRINUSE:
            return "this machine has no such address; give --listen one of its own"
    return "the port is in use; stop what uses it, or choose another --port"
