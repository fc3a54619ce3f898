"""All that this process knows about one peer: its offer, links, speed, health and standing."""

import enum
import math
import time
from typing import Any

from lumabri.bitset import Bitset
from lumabri.rpc.address import Scope, scope
from lumabri.rpc.dialer import Link
from lumabri.rpc.streams import PendingCall
from lumabri.swarm.peers.backoff import Backoff
from lumabri.swarm.peers.bans import Bans
from lumabri.swarm.peers.listing import Peer
from lumabri.swarm.peers.speed import Speed
from lumabri.swarm.peers.standing import Standing
from lumabri.swarm.peers.waiting import REPAIR_S
from lumabri.tracker.holdings import ExpertHolding, FileHolding, Service


class Status(enum.Enum):
    """Whether a peer can be given expert calls. It is derived, so nothing can overwrite a ban."""

    NEW = "not measured yet"
    READY = "answering"
    LATE = "late or overloaded, so a last resort until it passes a probe"
    STALLED = "alive, but it left a call unanswered"
    SPARE = "disconnected, since enough quicker peers hold its experts"
    DOWN = "not answering"
    REFUSED = "refused"
    UNTRUSTED = "not allowed to see the conversation"
    BANNED = "banned for a wrong result"

    @property
    def takes_calls(self) -> bool:
        return self in (Status.READY, Status.LATE)

    @property
    def is_promising(self) -> bool:
        """Whether it takes calls, or only needs a probe first."""
        return self.takes_calls or self in (Status.NEW, Status.SPARE)

    @property
    def is_alive(self) -> bool:
        return self.takes_calls or self is Status.STALLED


class Connection:
    """The link to one of a peer's services, and what is using it."""

    def __init__(self) -> None:
        self.link: Link | None = None
        self.dialling = False
        self.users: set[object] = set()  # These are open streams and downloads.

    @property
    def in_use(self) -> bool:
        return self.dialling or bool(self.users)

    def hang_up(self) -> None:
        link, self.link = self.link, None
        if link:
            link.close()


class Contact:
    """Any thread may use it. Only a `PeerTable` makes one, and keeps its listing fresh."""

    def __init__(self, number: int, listing: Peer, bans: Bans) -> None:
        self.number, self.name = number, f"peer {number}"
        self.key, self.id = listing.key, listing.key.hex()
        self.listing = listing
        self.is_listed = True
        self.standing = Standing.STRANGER

        # What it offers of our model.
        self.files: FileHolding | None = None
        self.holding: ExpertHolding | None = None
        self.experts: dict[int, Bitset] = {}  # These are by layer.
        self.slices: dict[int, Bitset] = {}  # So are these, of dense matrices.

        self.speed = Speed()
        self.maintainer, self.executor = Connection(), Connection()
        # A peer may be fit for one kind of work and not for another.
        self.bytes_backoff, self.experts_backoff = Backoff(), Backoff()
        self.spans_backoff = Backoff()
        self._bans = bans

        # What calling its executor has shown.
        self.skewed = False  # Its known answers differ from ours, and that was waived.
        self.probed = False
        self.met_at = time.monotonic()
        self.probe_at = 0.0
        self.needed_at = -math.inf  # A check wanted it then, so it is worth a connection.
        self.calls = 0
        self.busy_until = 0.0  # It should have answered the call in flight by then.
        self._calls_in_flight: dict[PendingCall[Any, Any], float] = {}

    @property
    def held(self) -> Bitset:
        return self.holding.held if self.holding else Bitset()

    @property
    def whole_layers(self) -> Bitset:
        """None of a skewed peer's, since no tolerance could check its drift over many layers."""
        return self.holding.whole_layers if self.holding and not self.skewed else Bitset()

    @property
    def barred(self) -> bool:
        """Whether it must be sent nothing of a conversation."""
        return self.is_banned(Service.EXECUTOR) or not self.standing.may_compute

    @property
    def status(self) -> Status:
        if self.is_banned(Service.EXECUTOR):
            return Status.BANNED
        if not self.standing.may_compute:
            return Status.UNTRUSTED
        if fault := self.experts_backoff.fault:
            return Status[fault.name]
        if not self.probed:
            return Status.NEW
        return Status.READY if self.executor.link else Status.SPARE

    @property
    def is_ready(self) -> bool:
        return self.status is Status.READY

    @property
    def is_expected(self) -> bool:
        """Whether it answers calls, or may be expected to within a few seconds."""
        status = self.status
        if status is Status.DOWN:
            return time.monotonic() < self.experts_backoff.troubled_at + REPAIR_S
        return status.is_promising

    @property
    def hindrance(self) -> str:
        """Why it is not used."""
        status = self.status
        if status is Status.UNTRUSTED:
            return self.standing.value
        return self.experts_backoff.reason if status is Status.REFUSED else status.value

    @property
    def excuse(self) -> str:
        return f"{self.name}: {self.hindrance}"

    @property
    def is_awaited(self) -> bool:
        return bool(self._calls_in_flight)

    @property
    def awaited_s(self) -> float:
        """For how long the oldest call to its executor has been in flight, or 0 if none is."""
        now = time.monotonic()
        return now - min(self._calls_in_flight.copy().values(), default=now)

    @property
    def is_on_this_machine(self) -> bool:
        """Whether it is dialled on loopback, which no relayed peer can bring about."""
        if link := self.executor.link:
            return not link.relayed and scope(link.address.host) is Scope.MACHINE
        direct = (end.address.host for end in self.listing.endpoints if not end.relayed)
        return any(scope(host) is Scope.MACHINE for host in direct)

    def is_apart_from(self, other: "Contact") -> bool:
        """Whether the two are at different addresses, or are both programs of this machine."""
        own = dict(self.listing.sites)
        same = [own[tracker] == tag for tracker, tag in other.listing.sites if tracker in own]
        return (bool(same) and not any(same)) or (
            self.is_on_this_machine and other.is_on_this_machine
        )

    def note_call(self, call: PendingCall[Any, Any]) -> None:
        self._calls_in_flight[call] = time.monotonic()
        call.add_done_callback(self._calls_in_flight.pop)

    def connection(self, service: Service) -> Connection:
        return self.executor if service is Service.EXECUTOR else self.maintainer

    def is_banned(self, service: Service) -> bool:
        return self._bans.has(self.key, service)

    def ban(self, service: Service) -> None:
        self._bans.add(self.key, service)
        self.connection(service).hang_up()

    def hang_up(self) -> None:
        self.maintainer.hang_up()
        self.executor.hang_up()

    def offer(self, files: FileHolding | None, holding: ExpertHolding | None) -> bool:
        """Take the tracker's news. Returns whether its experts or slices have changed."""
        before, after = (
            each and (each.held, each.per_layer, each.slices) for each in (self.holding, holding)
        )
        changed = before != after
        self.files, self.holding = files, holding
        if changed:
            self.experts = holding.by_layer(holding.layers) if holding else {}
            self.slices = holding.slices_by_layer() if holding else {}
            self.probe_soon()
        return changed

    def probe_soon(self) -> None:
        self.probe_at = 0
        self.experts_backoff.reconsider()
