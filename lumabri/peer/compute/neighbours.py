"""The other executors that this one forwards carries to.

A chatter names a neighbour only by its key. The address is this executor's own tracker's word, so
a chatter cannot aim it at anything outside the swarm.
"""

import hmac
import threading
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from lumabri.errors import BadInput, LumabriError, Unavailable
from lumabri.limits import MAX_NEIGHBOURS
from lumabri.peer.compute.ram_pool import RamPool
from lumabri.rpc.access import membership_proof
from lumabri.rpc.dialer import Link
from lumabri.rpc.handovers import sign_handover
from lumabri.rpc.status import Overloaded
from lumabri.rpc.streams import CallStream, PendingCall
from lumabri.settings import Settings
from lumabri.swarm.peers.directory import Directory
from lumabri.swarm.peers.listing import Peer
from lumabri.tracker.holdings import Service
from lumabri.trust.identity import load_identity, short
from lumabri.trust.keys import SecretKey
from lumabri.trust.version import Version
from lumabri.v1.span_pb2 import Forward, Handover, HandoverReply
from lumabri.v1.span_pb2_grpc import SpanStub

_FRESH_S = 10.0  # However often chatters ask, a neighbour is dialled or timed only this often.
_IDLE_S = 120.0  # A neighbour that nobody has asked about for this long makes way for another.
_PINGS = 3


@dataclass(eq=False)
class _Neighbour:
    meeting: threading.Lock = field(default_factory=threading.Lock)
    link: Link | None = None
    round_trip_s: float = 0
    excuse: str = ""  # This says why there is no link.
    met_at: float = -_IDLE_S

    def hang_up(self) -> None:
        link, self.link = self.link, None
        if link:
            link.close()


class Neighbours:
    """Any thread may call it. It asks no tracker anything until a chatter first calls `meet`."""

    def __init__(self, settings: Settings, version: Version) -> None:
        self._settings, self._version = settings, version
        self._lock = threading.Lock()  # It guards the three fields below.
        self._directory: Directory | None = None
        self._known: dict[bytes, _Neighbour] = {}
        self._is_closed = False

    @cached_property
    def identity(self) -> SecretKey:
        return load_identity(self._settings)

    def meet(self, key: bytes) -> float:
        """Connect if need be, and return the round trip."""
        directory = self._open_directory()
        peer = self._find(directory, key)
        neighbour = self._admit(key)
        with neighbour.meeting:
            if time.monotonic() > neighbour.met_at + _FRESH_S:
                try:
                    neighbour.link = neighbour.link or directory.connect(peer, Service.EXECUTOR)
                    neighbour.round_trip_s = min(neighbour.link.ping_s() for _ in range(_PINGS))
                except LumabriError as error:
                    neighbour.excuse = str(error)
                    neighbour.hang_up()
                neighbour.met_at = time.monotonic()
            if self._known.get(key) is not neighbour:  # It made way meanwhile, or all is closed.
                neighbour.hang_up()
            if not neighbour.link:
                raise Unavailable(f"cannot forward to peer {short(key)}: {neighbour.excuse}")
            return neighbour.round_trip_s

    def link(self, key: bytes) -> Link | None:
        neighbour = self._known.get(key)
        return neighbour.link if neighbour else None

    def close(self) -> None:
        with self._lock:
            self._is_closed, known, self._known = True, self._known, {}
        for neighbour in known.values():
            neighbour.hang_up()
        if self._directory:
            self._directory.close()

    def _open_directory(self) -> Directory:
        with self._lock:
            if self._is_closed:
                raise Unavailable("this executor is stopping")
            self._directory = self._directory or Directory(self._settings)
            return self._directory

    def _find(self, directory: Directory, key: bytes) -> Peer:
        if key == self.identity.public:
            raise BadInput("forwarding to itself would be a loop; name another executor")
        membership = membership_proof(directory.settings, key)
        for peer in directory.peers(self._version.name):
            if (
                peer.key == key
                and any(holding.version.root == self._version.root for holding in peer.experts)
                and (not membership or hmac.compare_digest(peer.membership, membership))
            ):
                return peer
        raise BadInput(f"peer {short(key)} is no executor of this model in this swarm")

    def _admit(self, key: bytes) -> _Neighbour:
        with self._lock:
            if self._is_closed:
                raise Unavailable("this executor is stopping")
            if key not in self._known and len(self._known) == MAX_NEIGHBOURS:
                stalest = min(self._known, key=lambda other: self._known[other].met_at)
                if time.monotonic() < self._known[stalest].met_at + _IDLE_S:
                    raise Overloaded(f"this executor forwards to {MAX_NEIGHBOURS} others already")
                self._known.pop(stalest).hang_up()
            return self._known.setdefault(key, _Neighbour())


class Outbox:
    """Forwards one span stream's outputs. It never waits, since the chatter has a copy too."""

    def __init__(self, neighbours: Neighbours, ram: RamPool) -> None:
        self._neighbours, self._ram = neighbours, ram
        self._link: Link | None = None
        self._stream: CallStream[Handover, HandoverReply] | None = None

    def send(self, forward: Forward, layer: int, carry: Mapping[str, bytes]) -> bool:
        """Returns whether the carry is on its way."""
        if not (link := self._neighbours.link(forward.peer_key)):
            return False
        handover = Handover(inbox=forward.inbox, number=forward.number, layer=layer, carry=carry)
        room = ExitStack()
        try:
            room.enter_context(self._ram.take(link.key.hex(), handover.ByteSize(), 0))
        except Overloaded:
            return False
        handover.signature = sign_handover(self._neighbours.identity, forward.secret, carry)
        if link is not self._link or not self._stream or self._stream.error:
            self.close()
            self._link, self._stream = link, CallStream(_NeighbourFarEnd(link))
        self._stream.send(handover).add_done_callback(lambda _: room.close())
        return True

    def close(self) -> None:
        if self._stream:
            self._stream.close()


_PendingHandover = PendingCall[Handover, HandoverReply]


class _NeighbourFarEnd:
    """The chatter sees for itself whether a handover arrived, so nothing is noted here."""

    def __init__(self, link: Link) -> None:
        self.name, self._link = f"peer {short(link.key)}", link

    def open_stream(self, requests: Iterator[Handover]) -> Any:
        return SpanStub(self._link.channel).Deliver(requests)

    def greet(self, metadata: Iterable[tuple[str, str | bytes]]) -> None: ...

    def answered(self, call: _PendingHandover, message: HandoverReply) -> HandoverReply:
        return message

    def failed(self, call: _PendingHandover, error: LumabriError) -> None: ...

    def abandoned(self, call: _PendingHandover) -> None: ...
