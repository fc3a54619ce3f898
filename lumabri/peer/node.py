"""One serving process: its ports, its roles, perhaps a tracker, and its leases."""

import threading
import time
from collections.abc import Collection, Sequence
from contextlib import ExitStack, suppress
from typing import Self

from lumabri import limits
from lumabri.disk import make_private
from lumabri.errors import BadInput, LumabriError
from lumabri.kernels import SLICES
from lumabri.peer.heartbeat import Heartbeat
from lumabri.peer.relay import RelayListener
from lumabri.peer.role import Role
from lumabri.peer.uplink import paced_replies
from lumabri.rpc.access import audience, membership_proof
from lumabri.rpc.address import Address
from lumabri.rpc.credentials import accept_invitations
from lumabri.rpc.dialer import TRACKER_SERVICE, Dialer
from lumabri.rpc.invitation import Invitation, parse_trackers
from lumabri.rpc.server import EVERY_INTERFACE, Capacity, Server
from lumabri.rpc.status import most_telling
from lumabri.settings import Settings
from lumabri.tracker.client import TrackerClient
from lumabri.tracker.holdings import ExpertHolding, FileHolding, Offer, Service
from lumabri.tracker.publishers import Publishers
from lumabri.tracker.service import Tracker
from lumabri.tracker.wire import set_from_wire
from lumabri.trust.identity import load_identity, sole_use_of_identity
from lumabri.trust.roster import Roster
from lumabri.v1.tracker_pb2 import RegisterReply

_NAMES = {
    Service.MAINTAINER: ["lumabri.v1.Maintainer"],
    Service.EXECUTOR: ["lumabri.v1.Expert", "lumabri.v1.Span"],
}
_CAPACITIES = {
    Service.MAINTAINER: Capacity(),
    Service.EXECUTOR: Capacity(message_bytes=limits.MAX_MESSAGE_BYTES),
}
_POLL_S = 0.1


class Node:
    """Binds its ports when made, so that a clash shows before a model is packed or fetched.

    The tracker is on `port`, and each service on `port` plus its number; with 0 all take free
    ones. `advertise` is an IP address, and what `port` is from outside. The node registers with
    its own tracker, if it hosts one, and with those of `settings.tracker`.
    """

    def __init__(
        self,
        settings: Settings,
        services: Collection[Service],
        *,
        listen: str = EVERY_INTERFACE,
        port: int = 0,
        advertise: Address | None = None,
        host_tracker: bool = False,
    ) -> None:
        self._settings = settings = accept_invitations(settings) if settings.tracker else settings
        self._trackers = list(parse_trackers(settings.tracker)) if settings.tracker else []
        if settings.token:
            make_private(settings.home)
        self._identity = load_identity(settings)
        self.key = self._identity.public
        self._dialer = Dialer(settings)
        self._inside = {"::": "127.0.0.1", "0.0.0.0": "127.0.0.1"}.get(listen, listen)
        self._host = advertise.host if advertise else ""
        self._shift = advertise.port - port if advertise and port else 0
        self._roles: dict[Service, Role] = {}
        self._roster: Roster | None = None
        self._heartbeats: list[Heartbeat] = []
        self._news = threading.Condition()
        self._servers: dict[Service, Server] = {}
        self.tracker: Address | None = None
        with ExitStack() as stack:
            pacing = stack.enter_context(paced_replies(settings, own_relay=host_tracker))
            if host_tracker:
                streams = limits.MAX_TRACKER_STREAMS, limits.MAX_TRACKER_STREAMS_PER_SOURCE
                server = Server(settings, listen, port, Capacity(*streams), pacing)
                stack.callback(server.stop)
                publishers = Publishers(settings, self.key, runs_alone=not services)
                signed_for, is_open = audience(settings, self.key), not settings.token
                tracker = Tracker(self._identity, signed_for, publishers, is_open=is_open)
                stack.callback(tracker.close)
                tracker.attach(server.grpc)
                server.start(TRACKER_SERVICE, "lumabri.v1.Relay")
                self.tracker = Address(self._inside, server.port)
            for service in services:
                server = Server(
                    settings, listen, port and port + service, _CAPACITIES[service], pacing
                )
                stack.callback(server.stop)
                self._servers[service] = server
            if services:
                stack.enter_context(sole_use_of_identity(settings))
            self._cleanup = stack.pop_all()

    @property
    def ports(self) -> dict[Service, int]:
        return {service: self._server_of(service).port for service in self._roles}

    @property
    def trackers(self) -> list[Invitation]:
        """Its own, if it hosts one, and those that it was told to join."""
        own = [Invitation(self.tracker, self.key)] if self.tracker else []
        return own + self._trackers

    @property
    def joined(self) -> list[Invitation]:
        return [heartbeat.tracker.invitation for heartbeat in self._heartbeats]

    def serve(self, roles: Sequence[Role]) -> None:
        """Start the roles, and own them. Returns once the trackers list all that they hold."""
        self._roles = {role.service: role for role in roles}
        for role in roles:
            self._cleanup.callback(role.close)
        for server in self._servers.values():
            if hosted := [role for role in roles if self._server_of(role.service) is server]:
                self._cleanup.callback(server.stop)  # before its roles close
                for role in hosted:
                    role.attach(server.grpc)
                server.start(*(name for role in hosted for name in _NAMES[role.service]))
            else:
                server.stop()
        if not roles:
            return
        self._heartbeats = self._make_heartbeats()
        for heartbeat in self._heartbeats:
            self._cleanup.callback(heartbeat.close)
        for role in roles:
            role.start(self._hurry)
        for heartbeat in self._heartbeats:
            self._cleanup.callback(heartbeat.stop)
            heartbeat.start()
        if error := self._announce():
            raise error
        # Loading may take long, and is not thrown away for a tracker that restarts meanwhile.
        while not self.check() or self._announce():
            time.sleep(_POLL_S)

    def offer_roster(self, roster: Roster) -> None:
        """Have the trackers pass an origin's roster on to chatters."""
        if roster != self._roster:
            self._roster = roster
            self._hurry()

    def check(self) -> bool:
        """Whether every role is ready. Raises if one has failed."""
        return all([role.ready() for role in self._roles.values()])  # noqa: C419 - ask them all

    def close(self) -> None:
        self._cleanup.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _server_of(self, service: Service) -> Server:
        """A compute donor's bytes go through its executor's port, so it has one port to open."""
        return self._servers.get(service) or self._servers[Service.EXECUTOR]

    def _make_heartbeats(self) -> list[Heartbeat]:
        doors = {int(service): Address(self._inside, port) for service, port in self.ports.items()}

        def heartbeat(invitation: Invitation) -> Heartbeat:
            tracker = TrackerClient(self._dialer, invitation)
            relay = RelayListener(self._dialer, tracker, self.key, doors)
            return Heartbeat(tracker, self._identity, self._offer, self._on_beat, relay)

        return list(map(heartbeat, self.trackers))

    def _offer(self) -> Offer:
        holdings = [holding for role in self._roles.values() for holding in role.holdings()]
        return Offer(
            self._host,
            {service: port + self._shift for service, port in self.ports.items()},
            tuple(holding for holding in holdings if isinstance(holding, FileHolding)),
            tuple(holding for holding in holdings if isinstance(holding, ExpertHolding)),
            membership_proof(self._settings, self.key),
            self._roster,
            (self._settings.machine_name or "") if self._settings.token else "",
        )

    def _hurry(self) -> None:
        for heartbeat in self._heartbeats:
            heartbeat.hurry()

    def _on_beat(self, heartbeat: Heartbeat, reply: RegisterReply | None) -> None:
        """A donor obeys only the first tracker that answers, or they would pull it about."""
        if reply and heartbeat is next((h for h in self._heartbeats if not h.error), None):
            shares = {Service.MAINTAINER: reply.pieces, Service.EXECUTOR: reply.experts}
            for service, role in self._roles.items():
                for assignment in shares[service]:
                    with suppress(BadInput):
                        slices = set_from_wire(assignment.slices, SLICES)
                        role.assign(assignment.root, set_from_wire(assignment.share), slices)
        with self._news:
            self._news.notify_all()

    def _announce(self) -> LumabriError | None:
        """Wait until each tracker has the present offer or has failed. If all have, say why."""
        with self._news:
            wanted = {heartbeat: heartbeat.hurry() for heartbeat in self._heartbeats}
            self._news.wait_for(lambda: all(h.beats >= n or h.error for h, n in wanted.items()))
        errors = [h.error for h in self._heartbeats if h.error]
        return most_telling(errors) if len(errors) == len(self._heartbeats) else None
