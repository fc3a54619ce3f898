"""`Relay`: joins a caller's stream to one that an unreachable peer opens on request.

Each end's handler replies with what the other end sends. Nothing is buffered in between, so a
slow reader slows its writer.
"""

import hmac
import queue
import secrets
import threading
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field

import grpc
from prometheus_client import Counter

from lumabri import limits
from lumabri.errors import BadInput, Unavailable
from lumabri.rpc.sources import Quota, RateLimit, caller, source_of
from lumabri.rpc.status import Denied
from lumabri.tracker.leases import Leases
from lumabri.tracker.registration import Registrar
from lumabri.trust.identity import short
from lumabri.v1.relay_pb2 import Frame, Knock, ListenRequest
from lumabri.v1.relay_pb2_grpc import RelayServicer

# To answer, a peer makes a new connection, perhaps through a full uplink.
_ANSWER_TIMEOUT_S = 12.0

_BYTES = Counter("lumabri_relay_bytes", "Bytes passed through tunnels, in both directions.")


@dataclass(frozen=True)
class _TunnelEnd:
    """The open call of a caller or of a peer, and the frames that it sends."""

    frames: Iterator[Frame]
    context: grpc.ServicerContext


@dataclass(frozen=True)
class _WaitingCaller:
    """A caller whose peer has been knocked for, and has not yet answered."""

    end: _TunnelEnd
    source: str
    answer: queue.SimpleQueue[_TunnelEnd] = field(default_factory=queue.SimpleQueue)


class Relay(RelayServicer):
    def __init__(self, leases: Leases, registrar: Registrar) -> None:
        self._leases, self._registrar = leases, registrar
        self._lock = threading.Lock()
        self._listeners: dict[bytes, queue.SimpleQueue[Knock | None]] = {}
        self._waiting: dict[bytes, _WaitingCaller] = {}  # by the secret in the knock
        self._tunnels = Quota("tunnels", limits.MAX_TUNNELS_PER_SOURCE)
        self._rate = RateLimit(limits.MAX_RELAY_BYTES_PER_S)

    def is_listening(self, key: bytes) -> bool:
        return key in self._listeners

    def cut_off(self, keys: Collection[bytes]) -> None:
        """Stop knocking for peers without a lease.

        Their tunnels stay: a full uplink may delay heartbeats, and callers notice a frozen peer.
        """
        for key in keys:
            if knocks := self._listeners.get(key):
                knocks.put(None)

    def Listen(self, request: ListenRequest, context: grpc.ServicerContext) -> Iterator[Knock]:
        key = request.peer_key
        if not hmac.compare_digest(request.ticket, self._registrar.ticket(key)):
            raise Denied("the relay ticket is not this peer's; register first")
        if self._leases.get(key) is None:
            raise Unavailable("this peer's lease has expired; register again")
        knocks: queue.SimpleQueue[Knock | None] = queue.SimpleQueue()
        if not context.add_callback(lambda: knocks.put(None)):
            return
        with self._lock:
            if earlier := self._listeners.get(key):
                earlier.put(None)
            self._listeners[key] = knocks
            self._leases.touch(key)
        try:
            yield Knock()
            yield from iter(knocks.get, None)
        finally:
            with self._lock:
                if self._listeners.get(key) is knocks:
                    del self._listeners[key]
                    self._leases.touch(key)

    def Dial(self, frames: Iterator[Frame], context: grpc.ServicerContext) -> Iterator[Frame]:
        source = source_of(caller(context))
        with self._tunnels.take(source):
            if not (first := next(frames, Frame())).HasField("target"):
                raise BadInput("the first frame must name the target; see relay.proto")
            key = first.target.peer_key
            if (knocks := self._listeners.get(key)) is None:
                raise Unavailable(f"peer {short(key)} is not connected to this tracker")
            tunnel = secrets.token_bytes(16)
            waiting = self._waiting[tunnel] = _WaitingCaller(_TunnelEnd(frames, context), source)
            alias = self._registrar.alias(source)
            knocks.put(Knock(tunnel=tunnel, service=first.target.service, caller=alias))
            try:
                peer = waiting.answer.get(timeout=_ANSWER_TIMEOUT_S)
            except queue.Empty:
                raise Unavailable(f"peer {short(key)} does not answer") from None
            finally:
                self._waiting.pop(tunnel, None)
            yield from self._forward(peer, context, source)

    def Accept(self, frames: Iterator[Frame], context: grpc.ServicerContext) -> Iterator[Frame]:
        waiting = self._waiting.pop(next(frames, Frame()).tunnel, None)
        if waiting is None:
            raise BadInput("no caller waits at that tunnel; answer a knock from Relay.Listen")
        waiting.answer.put(_TunnelEnd(frames, context))
        yield from self._forward(waiting.end, context, waiting.source)

    def _forward(self, far: _TunnelEnd, near: grpc.ServicerContext, source: str) -> Iterator[Frame]:
        """Both directions count against the caller, who asked for them."""

        def hang_up() -> None:
            """Should the near end vanish while the far one is silent, this ends the loop."""
            far.context.cancel()

        if not near.add_callback(hang_up):
            hang_up()
        with suppress(grpc.RpcError):
            for frame in far.frames:
                if len(frame.data) > limits.MAX_FRAME_BYTES:
                    raise BadInput(f"a frame is over {limits.MAX_FRAME_BYTES} bytes; split it")
                _BYTES.inc(len(frame.data))
                self._rate.wait(source, len(frame.data))
                yield Frame(data=frame.data)
