"""What one tracker says about one model, kept fresh by a thread."""

import itertools
import logging
import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from lumabri.errors import BadInput, LumabriError, Unavailable
from lumabri.limits import MAX_MODELS, MAX_PEERS
from lumabri.routine import Routine
from lumabri.rpc.address import Address, may_steer
from lumabri.swarm.peers.known_peers import KnownPeers
from lumabri.telemetry import Notice
from lumabri.tracker import wire
from lumabri.tracker.client import CALL_TIMEOUT_S, TrackerClient
from lumabri.tracker.holdings import ExpertHolding, FileHolding, Holding, Service
from lumabri.tracker.sites import SITE_BYTES
from lumabri.trust.identity import short
from lumabri.trust.keys import KEY_BYTES
from lumabri.trust.roster import Roster
from lumabri.trust.version import Version
from lumabri.v1 import tracker_pb2 as pb
from lumabri.v1.tracker_pb2_grpc import TrackerStub

_RETRY_S = 1.0
_REFRESH_S = (0.2, 60.0)
_SAVE_S = 5.0  # In a large swarm something has always changed.

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Endpoint:
    """One way to a peer's service: its own address, or that of a tracker which relays."""

    service: Service
    address: Address
    relayed: bool


@dataclass(frozen=True)
class Peer:
    """Only the key can be proved, by connecting. The rest is the peer's and tracker's word."""

    key: bytes
    endpoints: tuple[Endpoint, ...]
    files: tuple[FileHolding, ...]
    experts: tuple[ExpertHolding, ...]
    # By tracker, a tag that is the same for the peers which that tracker sees at one address.
    sites: tuple[tuple[Address, bytes], ...] = ()
    membership: bytes = b""
    roster: Roster | None = None
    machine_name: str = ""

    @property
    def name(self) -> str:
        return short(self.key)

    @property
    def holdings(self) -> tuple[Holding, ...]:
        return (*self.files, *self.experts)


def read_peer(entry: pb.Peer, tracker: Address, tracker_ip: str) -> Peer:
    """An address that the tracker may not steer us to yields no endpoint."""
    if len(entry.key) != KEY_BYTES:
        raise BadInput(f"a peer's key must have {KEY_BYTES} bytes")
    offer, endpoints = wire.offer_from_wire(entry.offer), []
    for service, port in offer.ports.items():
        if not offer.host or may_steer(tracker_ip, offer.host):
            endpoints.append(
                Endpoint(service, Address(offer.host or tracker_ip, port), relayed=False)
            )
        if entry.relayed:
            endpoints.append(Endpoint(service, tracker, relayed=True))
    return Peer(
        entry.key,
        tuple(endpoints),
        offer.files,
        offer.experts,
        sites=((tracker, entry.site[:SITE_BYTES]),),
        membership=offer.membership,
        roster=offer.roster,
        machine_name=offer.machine_name,
    )


class Listing:
    """`versions` and `peers` are the last that were heard, and outlast the tracker.

    If the tracker is off from the start, `peers` are those that an earlier process heard of. With
    no name it is of all models, and asks again only when hurried.
    """

    def __init__(
        self, tracker: TrackerClient, name: str, news: threading.Condition, known: KnownPeers
    ) -> None:
        self.versions: tuple[Version, ...] = ()
        self.peers: tuple[Peer, ...] = ()
        self.guest_names: tuple[str, ...] = ()
        self.error: LumabriError | None = None
        self.heard_at = 0.0  # This is on the monotonic clock, and 0 until the tracker answers.
        self._rounds_begun = self._rounds_ended = 0
        self._tracker, self._name, self._news = tracker, name, news
        self._revision = self._refilling = 0
        self._awaited: tuple[Peer, ...] = ()  # not yet back at a tracker that restarted
        self._listed: dict[bytes, tuple[bytes, Peer]] = {}  # by key: as it was sent, and as read
        self._tracker_ip = ""
        self._pause_s = _RETRY_S
        self._forgery = Notice(log)
        self._known, self._saving = known, threading.Lock()
        self._unsaved: Callable[[], None] | None = None
        self._save_at = 0.0
        self._has_recalled = False
        self._routine = Routine("listing")
        self._routine.start(self._take_round)

    def hurry(self) -> int:
        """Ask again now, and return the number of the round that will bring the answer."""
        wanted = self._rounds_begun + 1
        self._routine.wake()
        return wanted

    def has_ended(self, round_number: int) -> bool:
        return self._rounds_ended >= round_number or self._routine.stopped

    def recall(self) -> bool:
        """Take up the peers on disk, unless the tracker has been heard. Returns whether any are."""
        with self._news:
            if self._name and not (self.heard_at or self._has_recalled):
                self._has_recalled = True
                tracker_ip, entries = self._known.read()
                for entry in entries:
                    entry.relayed = False  # The relay is the tracker.
                    with suppress(BadInput):
                        self.peers += (read_peer(entry, self._tracker.address, tracker_ip),)
            return bool(self.peers)

    def close(self) -> None:
        self._routine.stop()
        self._save()

    def _take_round(self) -> float:
        self._rounds_begun += 1
        try:
            self._pause_s, self.error = self._locate(), None
        except LumabriError as error:
            self._pause_s, self.error = max(self._pause_s, _RETRY_S), error
            if isinstance(error, Unavailable):  # A refusal, or a changed key, is no outage.
                self.recall()
        with self._news:
            self._rounds_ended += 1
            self._news.notify_all()
        if time.monotonic() > self._save_at:
            self._save()
        return self._pause_s if self._name else math.inf

    def _save(self) -> None:
        with self._saving:
            save, self._unsaved = self._unsaved, None
            if save:
                save()
                self._save_at = time.monotonic() + _SAVE_S

    def _locate(self) -> float:
        request = pb.LocateRequest(
            model=self._name, known_revision=self._revision, accepts_partial=True
        )
        with self._tracker.calling() as link:
            reply = link.call(TrackerStub(link.channel).Locate, request, CALL_TIMEOUT_S)
        with self._news:
            self.heard_at = time.monotonic()
        if reply.revision != self._revision:
            self._read(reply, link.address.host)
            self._revision = 0 if self._awaited else reply.revision
        return min(max(reply.refresh_ms / 1e3, _REFRESH_S[0]), _REFRESH_S[1])

    def _read(self, reply: pb.LocateReply, tracker_ip: str) -> None:
        """Entries that are malformed or forged are left out."""
        versions, tracker = [], self._tracker.address
        for message in reply.versions[:MAX_MODELS]:
            try:
                versions.append(wire.version_from_wire(message))
            except BadInput:
                self._forgery.say(f"ignoring a model with a wrong signature, listed by {tracker}")
        self.guest_names = tuple(reply.guest_models[:MAX_MODELS])
        peers = self._read_peers(reply, tracker_ip)
        if reply.refilling != self._refilling:
            self._refilling = reply.refilling
            self._awaited = self.peers[-MAX_PEERS:] if reply.refilling else ()
        self._awaited = tuple(peer for peer in self._awaited if peer.key not in peers)
        versions += (h.version for peer in self._awaited for h in peer.holdings)
        self.versions = tuple(v for v in dict.fromkeys(versions) if self._name in ("", v.name))
        if (listed := (*self._awaited, *peers.values())) != self.peers:
            self.peers = listed
        if self._name:
            entries = (pb.Peer.FromString(sent) for sent, _ in self._listed.values())
            is_whole = not reply.refilling
            self._unsaved = partial(self._known.record, tracker_ip, entries, is_whole=is_whole)

    def _read_peers(self, reply: pb.LocateReply, tracker_ip: str) -> dict[bytes, Peer]:
        """All that the tracker now lists. Unchanged entries are not read again."""
        listed = dict(self._listed) if reply.partial else {}
        for key in reply.gone:
            listed.pop(key, None)
        has_moved, self._tracker_ip = tracker_ip != self._tracker_ip, tracker_ip
        for entry in reply.peers[:MAX_PEERS]:
            sent = entry.SerializeToString(deterministic=True)
            if (known := self._listed.get(entry.key)) and known[0] == sent and not has_moved:
                listed[entry.key] = known
                continue
            try:
                listed[entry.key] = sent, read_peer(entry, self._tracker.address, tracker_ip)
            except BadInput:
                listed.pop(entry.key, None)
        self._listed = dict(itertools.islice(listed.items(), MAX_PEERS))
        return {key: peer for key, (_, peer) in self._listed.items()}
