"""Whom to ask for bytes: the nearest maintainers that have them, and never a liar again."""

import logging
import math
import random
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import grpc

from lumabri.bitset import Bitset
from lumabri.errors import LumabriError, Unavailable
from lumabri.limits import MAX_DEPARTED_PEERS
from lumabri.rpc.dialer import Link
from lumabri.rpc.status import error_of
from lumabri.swarm.peers.directory import Directory
from lumabri.swarm.peers.listing import Peer
from lumabri.tracker.holdings import Service
from lumabri.trust.version import Version
from lumabri.v1.maintainer_pb2_grpc import MaintainerStub as Stub

__all__ = ["Lie", "Maintainers", "Stub"]

log = logging.getLogger(__name__)

_COMPARED = 8  # of a piece's holders, how many are dialled
_IDLE_LINKS = 32
_REST_S = 10.0
_REST_PER_WASTED_S = 10  # so that a peer which sits on calls takes a tenth of the time at most
_PATIENCE_S = 4.0
_RETRY_S = 0.5


class Lie(Exception):
    """A peer's answer contradicts the signed root."""


class _Holder(NamedTuple):
    peer: Peer
    held: Bitset
    donor: bool


@dataclass
class _Contact:
    link: Link | None = None
    dialling: bool = False
    calls: int = 0
    block_s: float = 0  # the time to connect at first, and then that of recent blocks
    failed_at: float = -math.inf
    rests_until: float = -math.inf
    failure: str = ""
    lied: bool = False

    def fail(self, failure: str, started: float) -> None:
        """It becomes the last resort for a while."""
        self.failed_at, self.failure = time.monotonic(), failure
        wasted_s = self.failed_at - started
        self.rests_until = self.failed_at + max(_REST_S, _REST_PER_WASTED_S * wasted_s)


class Maintainers:
    """The peers that hold a version's root, under whatever signature. Any thread may ask."""

    def __init__(self, directory: Directory, version: Version, spare_origin: bool = False) -> None:
        self._directory = directory
        self._version = version
        self._spare_origin = spare_origin
        self._contacts: defaultdict[bytes, _Contact] = defaultdict(_Contact)
        self._listed: tuple[Peer, ...] = ()
        self._changed = threading.Condition()
        self._closed = threading.Event()

    def ask(
        self, what: str, pieces: Bitset, stream: Callable[[Stub, Bitset], Iterator[bytes]]
    ) -> Iterator[bytes]:
        """Run `stream` on holders of any of `pieces`, in turn, until it yields something.

        It is given the holder's stub and set of pieces. Raises `Unavailable` within a bounded time.
        """
        give_up_at, failure = math.inf, ""
        while True:
            since = time.monotonic()
            holders = self._holders(pieces)
            while chosen := self._take(holders, since):
                answered = False
                for part in self._call(*chosen, stream):
                    answered = True
                    yield part
                if answered:
                    return
            with self._changed:
                failure = next((self._contacts[h.peer.key].failure for h in holders), failure)
            if time.monotonic() > give_up_at or self._closed.wait(_RETRY_S):
                raise Unavailable(
                    f"no peer can serve {what} of {self._version.name}; start its origin, or a "
                    f"donor that holds it{f' ({failure})' if failure else ''}"
                )
            # Patience starts here: a frozen peer may have taken long, and others come meanwhile.
            give_up_at = min(give_up_at, time.monotonic() + _PATIENCE_S)
            try:
                self._directory.refresh(self._version.name)
            except Unavailable as outage:
                failure = str(outage)

    def close(self) -> None:
        self._closed.set()
        with self._changed:
            for contact in self._contacts.values():
                _hang_up(contact)
            self._changed.notify_all()

    def _holders(self, pieces: Bitset) -> list[_Holder]:
        holders, listed = [], self._directory.peers(self._version.name)
        if listed is not self._listed:
            self._relist(listed)
        for peer in listed:
            same = [holding for holding in peer.files if holding.version.root == self._version.root]
            if same and same[0].held & pieces:
                holders.append(_Holder(peer, same[0].held, same[0].quota_bytes > 0))
        return random.sample(holders, len(holders))

    def _relist(self, listed: tuple[Peer, ...]) -> None:
        """Keys are free, so only so many unlisted peers are kept, and liars before others."""
        keys, contacts = {peer.key for peer in listed}, self._contacts
        with self._changed:
            self._listed = listed
            gone = [k for k, c in contacts.items() if not (k in keys or c.calls or c.dialling)]
            for key in sorted(gone, key=lambda key: contacts[key].lied)[:-MAX_DEPARTED_PEERS]:
                _hang_up(contacts.pop(key))

    def _take(self, holders: list[_Holder], since: float) -> tuple[_Holder, _Contact, Link] | None:
        """The best holder that has not failed `since`. When dialled, the nearest answers first."""
        with self._changed:
            while not self._closed.is_set():
                pairs = [(holder, self._contacts[holder.peer.key]) for holder in holders]
                pairs = [(h, c) for h, c in pairs if not c.lied and c.failed_at < since]
                if not pairs:
                    break
                best = min(self._tier(*pair, since) for pair in pairs)
                pairs = [pair for pair in pairs if self._tier(*pair, since) == best]
                pairs.sort(key=lambda pair: not (pair[1].link or pair[1].dialling))
                for holder, contact in pairs[:_COMPARED]:
                    if not (contact.link or contact.dialling):
                        contact.dialling = True
                        threading.Thread(
                            target=self._dial, args=(holder.peer, contact), daemon=True
                        ).start()
                if ready := [(h, c, c.link) for h, c in pairs if c.link]:
                    chosen = min(ready, key=lambda one: one[1].block_s * (one[1].calls + 1))
                    chosen[1].calls += 1
                    return chosen
                self._changed.wait()
        return None

    def _tier(self, holder: _Holder, contact: _Contact, now: float) -> tuple[bool, bool]:
        return now < contact.rests_until, self._spare_origin and not holder.donor

    def _dial(self, peer: Peer, contact: _Contact) -> None:
        started = time.monotonic()
        try:
            contact.link = self._directory.connect(peer, Service.MAINTAINER)
            contact.block_s = time.monotonic() - started
        except LumabriError as error:
            contact.fail(str(error), started)
        finally:
            with self._changed:
                contact.dialling = False
                if self._closed.is_set():
                    _hang_up(contact)
                self._changed.notify_all()

    def _call(
        self,
        holder: _Holder,
        contact: _Contact,
        link: Link,
        stream: Callable[[Stub, Bitset], Iterator[bytes]],
    ) -> Iterator[bytes]:
        who, started, parts, failure = f"peer {holder.peer.name}", time.monotonic(), 0, ""
        try:
            for part in stream(Stub(link.channel), holder.held):
                parts += 1
                yield part
        except Lie as lie:
            failure = f"{who} sent {str(lie) or 'bytes that the operator did not sign'}"
            if not contact.lied:
                contact.lied = True
                log.warning("%s; dropped it", failure)
        except grpc.RpcError as error:
            failure = str(error_of(error, who))
        except ValueError:  # what gRPC raises on a closed channel
            if not self._closed.is_set():
                raise
        finally:
            with self._changed:
                contact.calls -= 1
                if parts:
                    contact.block_s = (contact.block_s + (time.monotonic() - started) / parts) / 2
                if failure:
                    contact.fail(failure, started)
                    if not contact.calls:
                        _hang_up(contact)  # it may come back at another address
                idle = (each for each in self._contacts.values() if each.link and not each.calls)
                for slow in sorted(idle, key=lambda each: each.block_s)[_IDLE_LINKS:]:
                    _hang_up(slow)


def _hang_up(contact: _Contact) -> None:
    if contact.link:
        contact.link.close()
    contact.link = None
