"""Where models and peers are, according to all of a swarm's trackers."""

import threading
from dataclasses import replace
from functools import cached_property
from typing import Self

from lumabri.disk import make_private
from lumabri.errors import LumabriError, Unavailable
from lumabri.rpc.address import Address
from lumabri.rpc.credentials import accept_invitations
from lumabri.rpc.dialer import CONNECT_TIMEOUT_S, Dialer, Link
from lumabri.rpc.invitation import parse_trackers
from lumabri.rpc.status import most_telling
from lumabri.settings import Settings
from lumabri.swarm.peers.bans import Bans
from lumabri.swarm.peers.known_peers import KnownPeers
from lumabri.swarm.peers.listing import Listing, Peer
from lumabri.tracker.client import TrackerClient
from lumabri.tracker.holdings import Service
from lumabri.trust.version import Version, check_name
from lumabri.v1 import tracker_pb2
from lumabri.v1.relay_pb2 import Target

# How long a firewall that drops packets may delay the relay.
_DIRECT_TIMEOUT_S = 2.0
# How long a slow tracker is waited for, once another has answered.
_STRAGGLER_S = 1.0


class Directory:
    """Any thread may call any method. Nothing is dialled before it is needed."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings = accept_invitations(settings)
        if settings.token:
            make_private(settings.home)
        self._dialer = Dialer(self.settings)
        clients = (TrackerClient(self._dialer, each) for each in parse_trackers(settings.tracker))
        self._trackers = {client.address: client for client in clients}
        self.addresses = tuple(self._trackers)
        self._news = threading.Condition()
        self._listings: dict[str, list[Listing]] = {}
        self._merged: dict[str, tuple[list[tuple[Peer, ...]], tuple[Peer, ...]]] = {}

    @cached_property
    def bans(self) -> Bans:
        """A peer that lied about one model is banned for all."""
        return Bans(self.settings.home)

    def versions(self, name: str = "") -> tuple[Version, ...]:
        """Ask for the versions of one model, or of all. Each is genuine, but may be anyone's."""
        self.refresh(name)
        answered = (listing for listing in self._listings[name] if not listing.error)
        return tuple(dict.fromkeys(v for listing in answered for v in listing.versions))

    def guest_names(self) -> set[str]:
        """Of the models that `versions` last listed, those that the operator's guests publish."""
        return {name for listing in self._listings.get("", ()) for name in listing.guest_names}

    def peers(self, name: str) -> tuple[Peer, ...]:
        """The peers last heard of. Only the first call waits, and none fails for want of a tracker.

        The result is the same object for as long as nothing changes.
        """
        with self._news:
            listings = self._listings_of(name)
            if not any(each.has_ended(1) for each in listings) and not self._recall(listings):
                self._await(dict.fromkeys(listings, 1))
            # A tracker that is lost counts only if all are.
            lists = [each.peers for each in [x for x in listings if not x.error] or listings]
            if name not in self._merged or self._merged[name][0] != lists:
                self._merged[name] = lists, _merge(lists)
            return self._merged[name][1]

    def refresh(self, name: str) -> dict[Address, LumabriError]:
        """Ask the trackers now. Raise if none answers, or else say why some did not."""
        if len(outages := self._ask(name)) == len(self._trackers):
            raise most_telling(outages.values())
        return outages

    def hurry(self, name: str) -> None:
        """Have the trackers asked now, and do not wait for them."""
        for listing in self._listings.get(name, ()):
            listing.hurry()

    def outage(self, name: str) -> LumabriError | None:
        """Why no tracker answered when it was last asked about this model, if none did."""
        listings = self._listings.get(name, [])
        errors = [error for listing in listings if (error := listing.error)]
        return most_telling(errors) if errors and len(errors) == len(listings) else None

    def silences(self, name: str) -> list[float | None]:
        """For each tracker, None if it answers, or else when it last did, which is 0 for never."""
        listings = self._listings.get(name, ())
        return [each.heard_at if each.error or not each.heard_at else None for each in listings]

    def connect(self, peer: Peer, service: Service) -> Link:
        """Try the peer's own addresses, and then the relays."""
        target = Target(peer_key=peer.key, service=tracker_pb2.Service.ValueType(service))
        endpoints = sorted(
            (r for r in peer.endpoints if r.service == service), key=lambda r: r.relayed
        )
        timeout_s = _DIRECT_TIMEOUT_S if endpoints and endpoints[-1].relayed else CONNECT_TIMEOUT_S
        failures = []
        for endpoint in endpoints:
            try:
                if endpoint.relayed:
                    self._require_tracker(endpoint.address)
                    return self._dialer.relayed(self._trackers[endpoint.address].link, target)
                return self._dialer.direct(endpoint.address, target, timeout_s)
            except LumabriError as error:
                failures.append(error)
        if not failures:
            raise Unavailable(f"peer {peer.name} has no address that we may dial, and no relay")
        raise Unavailable(str(most_telling(reversed(failures))))

    def close(self) -> None:
        with self._news:
            for listings in self._listings.values():
                for listing in listings:
                    listing.close()
            self._news.notify_all()
        for tracker in self._trackers.values():
            tracker.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _require_tracker(self, address: Address) -> None:
        """Listings find out when a lost tracker is back, so no dial needs to wait for it."""
        index = self.addresses.index(address)
        errors = [each[index].error for name, each in self._listings.copy().items() if name]
        if errors and all(type(error) is Unavailable for error in errors):
            raise Unavailable(str(errors[0]))

    def _listings_of(self, name: str) -> list[Listing]:
        """The caller holds `_news`."""
        if name not in self._listings:
            if name:
                check_name(name)
            self._listings[name] = [
                Listing(each, name, self._news, KnownPeers(self.settings.home, each.address, name))
                for each in self._trackers.values()
            ]
        return self._listings[name]

    def _recall(self, listings: list[Listing]) -> bool:
        """Trackers that have just failed to list the models are not waited for a second time."""
        is_off = isinstance(self.outage(""), Unavailable)
        return is_off and sum(listing.recall() for listing in listings) > 0

    def _ask(self, name: str) -> dict[Address, LumabriError]:
        """Wait for fresh answers, and return the errors of the trackers that gave none."""
        with self._news:
            is_new = name not in self._listings
            listings = self._listings_of(name)
            return self._await({each: 1 if is_new else each.hurry() for each in listings})

    def _await(self, rounds: dict[Listing, int]) -> dict[Address, LumabriError]:
        def ended() -> list[Listing]:
            return [listing for listing, number in rounds.items() if listing.has_ended(number)]

        def all_ended() -> bool:
            return len(ended()) == len(rounds)

        self._news.wait_for(lambda: all_ended() or any(not each.error for each in ended()))
        self._news.wait_for(all_ended, _STRAGGLER_S)
        late = Unavailable("the tracker is slow to answer; check that it is running")
        outcomes = (each.error if each in ended() else late for each in rounds)
        return {a: error for a, error in zip(self.addresses, outcomes, strict=True) if error}


def _merge(lists: list[tuple[Peer, ...]]) -> tuple[Peer, ...]:
    """A peer is as the first tracker lists it, with every tracker's endpoints and tags."""
    merged: dict[bytes, Peer] = {}
    for peer in (peer for peers in lists for peer in peers):
        if first := merged.get(peer.key):
            endpoints = tuple(dict.fromkeys(first.endpoints + peer.endpoints))
            peer = replace(first, endpoints=endpoints, sites=first.sites + peer.sites)
        merged[peer.key] = peer
    return tuple(merged.values())
