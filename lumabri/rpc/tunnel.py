"""TCP connections carried over the relay's streams. Both ends of a tunnel use `splice`."""

import math
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import grpc

from lumabri.errors import LumabriError
from lumabri.limits import KIB, MAX_FRAME_BYTES
from lumabri.rpc.address import Address
from lumabri.rpc.status import error_of
from lumabri.v1.relay_pb2 import Frame, Target
from lumabri.v1.relay_pb2_grpc import RelayStub

# TLS hands over only whole records, of up to 16 KiB, so a smaller frame would arrive no sooner.
_MIN_FRAME_BYTES = 15 * KIB
_RECENT_S = 5.0
_FRAMES_IN_RECENT_BYTES = 512


def splice(
    connection: socket.socket, call: Callable[[Iterator[Frame]], Iterator[Frame]], first: Frame
) -> None:
    """Copy bytes both ways between a connection and a call, until either ends. Then `hang_up`."""

    def outgoing() -> Iterator[Frame]:
        yield first
        with suppress(OSError):
            yield from frames_from(connection)

    # gRPC raises ValueError for a call on a channel that was just closed.
    with suppress(OSError, ValueError):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        for frame in call(outgoing()):
            connection.sendall(frame.data)


def frames_from(connection: socket.socket) -> Iterator[Frame]:
    """Small frames, until more has passed of late than the buffers on the way could hide.

    A frame is passed on only when it is whole, so on a thin link a large one looks like silence.
    On a fast link, small ones cost too much CPU.
    """
    recent_bytes, read_at = 0.0, time.monotonic()
    size_bytes = _MIN_FRAME_BYTES
    while data := connection.recv(size_bytes):
        yield Frame(data=data)
        earlier, read_at = read_at, time.monotonic()
        recent_bytes = recent_bytes * math.exp((earlier - read_at) / _RECENT_S) + len(data)
        size_bytes = int(recent_bytes / _FRAMES_IN_RECENT_BYTES)
        size_bytes = min(max(size_bytes, _MIN_FRAME_BYTES), MAX_FRAME_BYTES)


def hang_up(connection: socket.socket) -> None:
    """Close, and wake any thread that is blocked on the socket, which `close` alone does not."""
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
    connection.close()


class OpenChannels:
    """The channels of tunnels in use, for their owner to close from any thread."""

    def __init__(self) -> None:
        self._channels: set[grpc.Channel] = set()
        self._closed = False

    @contextmanager
    def relay_over(self, channel: grpc.Channel) -> Iterator[RelayStub]:
        """Own the channel until the block ends."""
        with channel:
            relay = RelayStub(channel)
            self._channels.add(channel)
            try:
                if self._closed:
                    channel.close()
                yield relay
            finally:
                self._channels.discard(channel)

    def close(self) -> None:
        self._closed = True
        for channel in self._channels.copy():
            channel.close()


class Tunnel:
    """A loopback port that leads to a peer's service, for a channel to dial as usual.

    Each connection gets a new channel to the relay. On a shared one, a thin link would hold one
    peer's signs of life behind another's megabytes.
    """

    def __init__(self, new_channel: Callable[[], grpc.Channel], target: Target) -> None:
        self.failure: LumabriError | None = None
        self._new_channel, self._target = new_channel, target
        self._channels = OpenChannels()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.address = Address(*self._listener.getsockname())
        threading.Thread(target=self._accept, name="tunnel", daemon=True).start()

    def close(self) -> None:
        hang_up(self._listener)
        self._channels.close()

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                connection, _ = self._listener.accept()
                threading.Thread(target=self._carry, args=[connection], daemon=True).start()

    def _carry(self, connection: socket.socket) -> None:
        try:
            with self._channels.relay_over(self._new_channel()) as relay:
                splice(connection, relay.Dial, Frame(target=self._target))
        except grpc.RpcError as failure:
            self.failure = error_of(failure, "the relay")
        except LumabriError as error:
            self.failure = error
        finally:
            hang_up(connection)
