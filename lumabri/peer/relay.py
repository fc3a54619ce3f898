"""A peer's end of the relay: for each knock, it joins a new stream to one of its own ports."""

import math
import socket
import threading
from collections.abc import Mapping
from contextlib import ExitStack, suppress

import grpc

from lumabri.errors import LumabriError
from lumabri.limits import MAX_FRAME_BYTES, MAX_STREAMS
from lumabri.machine import has_loopback_aliases
from lumabri.routine import Routine
from lumabri.rpc.address import Address
from lumabri.rpc.dialer import Dialer, Link
from lumabri.rpc.tunnel import OpenChannels, hang_up, splice
from lumabri.tracker.client import TrackerClient
from lumabri.v1.relay_pb2 import Frame, Knock, ListenRequest
from lumabri.v1.relay_pb2_grpc import RelayStub

RELAYED_PREFIX = "127.1."
"""How the addresses begin from which relayed callers reach this machine's servers."""

# The heartbeat waits for the relay, and must not lose the lease over it.
_SETTLE_S = 2.0


class RelayListener:
    """A knock names a service, never an address, so a tracker reaches nothing else from here.

    Each tunnel has a connection of its own. On a thin uplink, a shared one would hold heartbeats
    and experts' replies behind seconds of weights.
    """

    def __init__(
        self, dialer: Dialer, tracker: TrackerClient, key: bytes, ports: Mapping[int, Address]
    ) -> None:
        """`ports` says where each service listens on this machine."""
        self._dialer, self._tracker, self._key, self._ports = dialer, tracker, key, ports
        self._channels = OpenChannels()
        self._room = threading.Semaphore(MAX_STREAMS)
        self._ticket = b""
        self._listening = False
        self._settled = threading.Event()  # The latest try has succeeded or failed.
        self._routine = Routine("relay listener")
        self._routine.start(self._listen)

    def listen(self, ticket: bytes) -> None:
        """Make sure that the tracker can knock."""
        self._ticket = ticket
        if not self._listening:
            self._settled.clear()
            self._routine.wake()
            self._settled.wait(_SETTLE_S)

    def close(self) -> None:
        """End the tunnels. Listening ends with the tracker's own channel."""
        self._routine.stop()
        self._channels.close()

    def _listen(self) -> float:
        if not self._ticket:
            return math.inf
        # The heartbeat reports a lost tracker, and calls `listen` again.
        with suppress(LumabriError), self._tracker.calling() as link:
            request = ListenRequest(peer_key=self._key, ticket=self._ticket)
            for knock in RelayStub(link.channel).Listen(request):
                self._listening = True
                self._settled.set()
                port = self._ports.get(knock.service)
                if port and self._room.acquire(blocking=False):
                    answer = [link, knock, port]
                    threading.Thread(target=self._answer, args=answer, daemon=True).start()
        self._listening = False
        self._settled.set()
        return math.inf

    def _answer(self, tracker: Link, knock: Knock, port: Address) -> None:
        # Each caller gets a loopback address of its own, which the limits per source then see.
        alias = RELAYED_PREFIX + "{}.{}".format(*divmod(knock.caller % 65536, 256))
        source = (alias, 0) if has_loopback_aliases() and ":" not in port.host else None
        with suppress(OSError, grpc.RpcError), ExitStack() as stack:
            stack.callback(self._room.release)
            connection = socket.create_connection(port, source_address=source)
            stack.callback(hang_up, connection)
            # Or the kernel would let many more megabytes queue for the uplink.
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, MAX_FRAME_BYTES)
            relay = stack.enter_context(self._channels.relay_over(self._dialer.beside(tracker)))
            splice(connection, relay.Accept, Frame(tunnel=knock.tunnel))
