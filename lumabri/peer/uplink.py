"""The cap on a server's upload rate, shared equally among the clients that are waiting for it."""

import math
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

import grpc

from lumabri.errors import Unavailable
from lumabri.peer.relay import RELAYED_PREFIX
from lumabri.routine import Routine
from lumabri.rpc import sockets
from lumabri.rpc.address import Address
from lumabri.rpc.sources import caller, source_of
from lumabri.settings import Settings

_STEPS_PER_S = 20
_LEAST_STEP_BYTES = 512
_FRAMING_BYTES = 64  # what gRPC, HTTP/2 and TLS add to a message
_LOOK_S = 0.25  # how often shares are worked out again, and a sender looks if its client has gone

# These replies are messages with a `data` field, which may be cut anywhere.
_DIVISIBLE = {
    "Maintainer/ReadManifest",
    "Maintainer/ReadHashes",
    "Maintainer/ReadRange",
    "Relay/Dial",
    "Relay/Accept",
}
_INDIVISIBLE = {"Expert/Exec", "Expert/ExecStream", "Span/Run"}


class Uplink:
    """Any thread may send. What a client is sent becomes its debt, and the next message waits.

    The rate is divided equally among the clients that are in debt. So a client gains nothing by
    opening more streams, and one that takes less than its share never waits.
    """

    def __init__(self, bytes_per_s: float) -> None:
        self.bytes_per_s = bytes_per_s
        self._lock = threading.Lock()
        self._debt_bytes: dict[Hashable, float] = {}
        self._repaid_at = time.monotonic()
        self._queues: dict[Hashable, deque[threading.Event]] = {}
        self._waiting = 0

    @property
    def step_bytes(self) -> int:
        """A size of message at which each waiting stream hears something about every second."""
        return max(_LEAST_STEP_BYTES, int(self.bytes_per_s / max(_STEPS_PER_S, self._waiting)))

    def shares(self) -> dict[Hashable, float]:
        """The bytes a second that go to each client that is in debt."""
        with self._lock:
            self._repay()
            return {client: self.bytes_per_s / len(self._debt_bytes) for client in self._debt_bytes}

    def wait_to_send(self, client: Hashable, size_bytes: int, wanted: Callable[[], bool]) -> None:
        """Return when the message may go. One that stops being `wanted` raises, and is free."""
        turn = threading.Event()
        with self._lock:
            queue = self._queues.setdefault(client, deque())
            queue.append(turn)
            queue[0].set()
            self._waiting += 1
        try:
            while wanted():
                if turn.wait(_LOOK_S):
                    pause_s = self._try_to_send(client, size_bytes)
                    if pause_s is None:
                        return
                    time.sleep(min(pause_s, _LOOK_S))
            raise Unavailable("the stream has ended")
        finally:
            with self._lock:
                self._waiting -= 1
                queue.remove(turn)
                if queue:
                    queue[0].set()
                else:
                    del self._queues[client]

    def _try_to_send(self, client: Hashable, size_bytes: int) -> float | None:
        """Charge a client that is out of debt. For any other, return the time until it will be."""
        with self._lock:
            self._repay()
            own_bytes = self._debt_bytes.get(client)
            if own_bytes is None:
                self._debt_bytes[client] = size_bytes + _FRAMING_BYTES
                return None
            repaid_bytes = sum(min(debt, own_bytes) for debt in self._debt_bytes.values())
            return repaid_bytes / self.bytes_per_s

    def _repay(self) -> None:
        """Share out the time that has passed. What a small debt leaves over goes to the larger."""
        now = time.monotonic()
        left_bytes, self._repaid_at = (now - self._repaid_at) * self.bytes_per_s, now
        debts, self._debt_bytes = sorted(self._debt_bytes.items(), key=lambda pair: pair[1]), {}
        for place, (client, debt_bytes) in enumerate(debts):
            paid_bytes = min(debt_bytes, left_bytes / (len(debts) - place))
            left_bytes -= paid_bytes
            if paid_bytes < debt_bytes:
                self._debt_bytes[client] = debt_bytes - paid_bytes


class _SlowedConnections:
    """Has the kernel spread a large result over the time that its client takes to pay for it.

    Sent in a burst, it would be followed by a silence in which this peer might seem stalled.
    """

    def __init__(self, uplink: Uplink) -> None:
        self._uplink, self._lock = uplink, threading.Lock()
        self._clients: dict[Address, Hashable] = {}
        self._routine = Routine("uplink")
        self._routine.start(self._share_out)

    def add(self, address: Address, client: Hashable) -> None:
        with self._lock:
            self._clients[address] = client
        self._share_out()
        self._routine.wake()

    def close(self) -> None:
        self._routine.stop()

    def _share_out(self) -> float:
        """A connection whose client has paid is left at the whole rate."""
        with self._lock:
            shares, connections = self._uplink.shares(), Counter(self._clients.values())
            for address, client in list(self._clients.items()):
                if client in shares:
                    sockets.pace(address, int(shares[client] / connections[client]))
                else:
                    sockets.pace(address, int(self._uplink.bytes_per_s))
                    del self._clients[address]
            return _LOOK_S if self._clients else math.inf


@contextmanager
def paced_replies(settings: Settings, *, own_relay: bool) -> Iterator[list[grpc.ServerInterceptor]]:
    """The interceptors that hold a node's ports, all together, to its `upload_mbit`."""
    if settings.upload_mbit is None:
        yield []
        return
    uplink = Uplink(settings.upload_mbit * 1e6 / 8)
    with closing(_SlowedConnections(uplink)) as slowed:
        yield [_PacedReplies(uplink, slowed, own_relay=own_relay)]


class _PacedReplies(grpc.ServerInterceptor):
    """Sends files, relayed bytes and results through an `Uplink`.

    Listings, heartbeats and health checks never wait, so a capped server is not taken for dead.
    On a server with a relay of its own, what leaves through that relay is paced there alone.
    """

    def __init__(self, uplink: Uplink, slowed: _SlowedConnections, *, own_relay: bool) -> None:
        self._uplink, self._slowed, self._own_relay = uplink, slowed, own_relay

    def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Any],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        handler = continuation(handler_call_details)
        method = handler_call_details.method.rpartition(".")[2]
        if handler is None or method not in _DIVISIBLE | _INDIVISIBLE:
            return handler
        kind = next(
            k for k in ("unary_unary", "unary_stream", "stream_stream") if getattr(handler, k)
        )
        behaviour = getattr(handler, kind)

        def paced(request: Any, context: grpc.ServicerContext) -> Any:
            address, replies = caller(context), behaviour(request, context)
            if self._own_relay and address.host.startswith(RELAYED_PREFIX):
                return replies
            # A large result is a long debt, which must not silence the same client's download.
            client = source_of(address), method in _DIVISIBLE
            send = partial(self._send, client, context)
            if not handler.response_streaming:
                return send(replies)
            return map(send, self._in_steps(replies) if method in _DIVISIBLE else replies)

        return handler._replace(**{kind: paced})

    def _send(self, client: Hashable, context: grpc.ServicerContext, reply: Any) -> Any:
        size_bytes = reply.ByteSize()
        self._uplink.wait_to_send(client, size_bytes, context.is_active)
        if size_bytes > self._uplink.bytes_per_s * _LOOK_S:
            self._slowed.add(caller(context), client)
        return reply

    def _in_steps(self, replies: Iterator[Any]) -> Iterator[Any]:
        for reply in replies:
            kind, data, start = type(reply), reply.data, 0
            if not data:
                yield reply
            del reply  # It has a copy of the data, which may take minutes to send.
            while start < len(data):
                stop = start + self._uplink.step_bytes
                yield kind(data=data[start:stop])
                start = stop
