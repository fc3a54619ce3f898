"""A peer's end of the relay: for each knock, it joins a new stream to one of its own ports."""

import socket
import threading
from collections.abc import Mapping
from contextlib import ExitStack, suppress

import grpc

from lumabri.errors import LumabriError
from lumabri.limits import MAX_FRAME_BYTES, MAX_STREAMS
from lumabri.rpc.address import Address
from lumabri.rpc.dialer import CONNECT_TIMEOUT_S, Dialer, Link
from lumabri.rpc.tunnel import hang_up, splice
from lumabri.tracker.client import TrackerClient
from lumabri.v1.relay_pb2 import Frame, Knock, ListenRequest
from lumabri.v1.relay_pb2_grpc import RelayStub


class RelayListener:
    """A knock names a service, never an address, so a tracker reaches nothing else from here.

    Each tunnel has a connection of its own. On a thin uplink, a shared one would hold heartbeats
    and experts' replies behind seconds of weights.
    """

    def __init__(
        self, dialer: Dialer, tracker: TrackerClient, key: bytes, doors: Mapping[int, Address]
    ) -> None:
        self._dialer, self._tracker, self._key, self._doors = dialer, tracker, key, doors
        self._channels: set[grpc.Channel] = set()
        self._closed = False
        self._listener: threading.Thread | None = None
        self._room = threading.Semaphore(MAX_STREAMS)

    def listen(self, ticket: bytes) -> None:
        """Make sure that the tracker can knock."""
        if self._listener is None or not self._listener.is_alive():
            settled = threading.Event()
            self._listener = threading.Thread(
                target=self._listen, args=[ticket, settled], name="doorbell", daemon=True
            )
            self._listener.start()
            settled.wait(CONNECT_TIMEOUT_S)

    def close(self) -> None:
        """End the tunnels. Listening ends with the tracker's own channel."""
        self._closed = True
        for channel in self._channels.copy():
            channel.close()

    def _listen(self, ticket: bytes, settled: threading.Event) -> None:
        # The heartbeat reports a lost tracker, and calls `listen` again.
        with suppress(LumabriError), self._tracker.calling() as link:
            request = ListenRequest(peer_key=self._key, ticket=ticket)
            for knock in RelayStub(link.channel).Listen(request):
                settled.set()
                if (door := self._doors.get(knock.service)) and self._room.acquire(blocking=False):
                    answer = [link, knock, door]
                    threading.Thread(target=self._answer, args=answer, daemon=True).start()
        settled.set()

    def _answer(self, tracker: Link, knock: Knock, door: Address) -> None:
        # Each caller gets a loopback address of its own, which the limits per source then see.
        alias = "127.1.{}.{}".format(*divmod(knock.caller % 65536, 256))
        source = None if ":" in door.host else (alias, 0)
        with suppress(OSError, grpc.RpcError), ExitStack() as stack:
            stack.callback(self._room.release)
            connection = socket.create_connection(door, source_address=source)
            stack.callback(hang_up, connection)
            # Or the kernel would let many more megabytes queue for the uplink.
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, MAX_FRAME_BYTES)
            channel = stack.enter_context(self._dialer.beside(tracker))
            accept = RelayStub(channel).Accept
            self._channels.add(channel)
            stack.callback(self._channels.discard, channel)
            if not self._closed:
                splice(connection, accept, Frame(tunnel=knock.tunnel))
