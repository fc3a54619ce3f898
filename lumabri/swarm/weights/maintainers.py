"""Whom to ask for bytes: the nearest maintainers that have them, and never a liar again."""

import logging
import random
import threading
import time
from collections.abc import Callable, Generator, Iterator
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakSet

import grpc

from lumabri.bitset import Bitset
from lumabri.errors import LumabriError, Unavailable
from lumabri.rpc.dialer import Link
from lumabri.rpc.status import Overloaded, error_of
from lumabri.swarm.peers.backoff import Fault
from lumabri.swarm.peers.contact import Connection, Contact
from lumabri.swarm.peers.table import PeerTable
from lumabri.swarm.peers.waiting import (
    CALL_PATIENCE_S,
    LAST_PATIENCE_S,
    MOVE_PATIENCE_S,
    Stalled,
    Wait,
)
from lumabri.tracker.holdings import Service
from lumabri.v1.maintainer_pb2 import Chunk
from lumabri.v1.maintainer_pb2_grpc import MaintainerStub

log = logging.getLogger(__name__)

_COMPARED = 8  # This many of a piece's maintainers are dialled.
_IDLE_LINKS = 32
_DIAL_LOOK_S = 0.5


class Lie(Exception):
    """A peer's answer contradicts the signed root."""


class Source(NamedTuple):
    """A maintainer that has been chosen for a download."""

    stub: MaintainerStub
    pieces: Bitset  # It holds these.
    read: Callable[[Any, int], Iterator[Chunk]]  # It is given a call, and its size in bytes.


class Maintainers:
    """The peers that hold a version's root, under whatever signature. Any thread may ask.

    With `spare_origin`, whatever a donor holds is fetched from a donor. With `discreet`, what is
    telling about a conversation is asked only of peers that may see it.
    """

    def __init__(
        self, table: PeerTable, *, spare_origin: bool = False, discreet: bool = False
    ) -> None:
        self._table, self._spare_origin, self._discreet = table, spare_origin, discreet
        self._choosing = threading.Lock()
        # Their last dial failed slowly. While they rest they are dialled, but not waited for.
        self._mute: WeakSet[Contact] = WeakSet()

    def ask(
        self,
        what: str,
        pieces: Bitset,
        download: Callable[[Source], Iterator[bytes]],
        *,
        is_telling: bool = False,
    ) -> Iterator[bytes]:
        """Run `download` on those who hold any of `pieces`, in turn, until it yields something.

        Each is tried once. Then for a few seconds, any that appears or has rested is tried too.
        """
        table, ticket, began = self._table, object(), time.monotonic()

        def candidates() -> list[Contact]:
            is_secret = is_telling and self._discreet
            return [c for c in self._offering(pieces) if c.standing.may_compute or not is_secret]

        def rested() -> list[Contact]:
            fit = (c for c in candidates() if not c.is_banned(Service.MAINTAINER))
            return [c for c in fit if not c.bytes_backoff.resting or _has_come_back(c, began)]

        def try_each(maintainers: list[Contact]) -> Generator[bytes, None, bool]:
            since, answered, is_last = time.monotonic(), False, len(maintainers) == 1
            while not answered and (chosen := self._take(maintainers, since, ticket)):
                for part in self._download(*chosen, ticket, download, is_last=is_last):
                    answered = True
                    yield part
            return answered

        if (yield from try_each(candidates())):
            return
        table.directory.hurry(table.version.name)
        give_up_at = time.monotonic() + CALL_PATIENCE_S
        while (left_s := give_up_at - time.monotonic()) > 0 and table.wait(rested, lambda: left_s):
            if (yield from try_each(rested())):
                return
        raise self._shortage(what, candidates())

    def would_tell(self, pieces: Bitset) -> bool:
        """Whether asking for these pieces would tell something to a peer that must not know it."""
        if not self._discreet:
            return False
        trusted = others = Bitset()
        for contact in self._offering(pieces):
            held = contact.files.held if contact.files else Bitset()
            if not contact.standing.may_compute:
                others |= held
            elif not contact.bytes_backoff.fault:
                trusted |= held
        return bool((pieces - trusted) & others)

    def close(self) -> None:
        self._table.close()

    def _shortage(self, what: str, tried: list[Contact]) -> Unavailable:
        name = self._table.version.name
        reasons = (contact.bytes_backoff.reason for contact in tried)
        cause = self._table.directory.outage(name) or next(reasons, "")
        return Unavailable(
            f"no peer can serve {what} of {name}; start its origin, or a donor that holds it"
            f"{f' ({cause})' if cause else ''}. While they run, `lumabri pull` fetches the whole "
            "model for working offline"
        )

    def _offering(self, pieces: Bitset) -> list[Contact]:
        self._table.refresh()
        maintainers = [
            c for c in self._table.contacts.values() if c.files and c.files.held & pieces
        ]
        return random.sample(maintainers, len(maintainers))

    def _take(
        self, maintainers: list[Contact], since: float, ticket: object
    ) -> tuple[Contact, Link] | None:
        """The best one that has not failed `since`. When dialled, the nearest answers first."""
        while not self._table.closed:
            with self._choosing:
                if not (best := self._best(maintainers, since)):
                    return None
                for contact in best[:_COMPARED]:
                    _hang_up_if_lost(contact.maintainer)
                    if not (contact.maintainer.link or contact.maintainer.dialling):
                        contact.maintainer.dialling = True
                        threading.Thread(target=self._dial, args=[contact], daemon=True).start()
                if ready := [(c, link) for c in best if (link := c.maintainer.link)]:
                    contact, link = min(ready, key=lambda pair: _turnaround_s(pair[0]))
                    contact.maintainer.users.add(ticket)
                    return contact, link
                if all(c in self._mute and c.bytes_backoff.resting for c in best):
                    return None
            self._table.wait(partial(_any_dial_ended, best[:_COMPARED]), lambda: _DIAL_LOOK_S)
        return None

    def _best(self, maintainers: list[Contact], since: float) -> list[Contact]:
        def rank(contact: Contact) -> tuple[bool, ...]:
            is_origin = contact.files is None or contact.files.is_origin
            return contact.bytes_backoff.resting, self._spare_origin and is_origin

        untried = (contact for contact in maintainers if contact.bytes_backoff.failed_at < since)
        ranks = {c: rank(c) for c in untried if not c.is_banned(Service.MAINTAINER)}
        first = min(ranks.values(), default=None)
        best = [contact for contact in ranks if ranks[contact] == first]
        return sorted(best, key=lambda c: not (c.maintainer.link or c.maintainer.dialling))

    def _dial(self, contact: Contact) -> None:
        started = time.monotonic()
        try:
            self._table.connect(contact, Service.MAINTAINER)
            contact.speed.connect_s = time.monotonic() - started
            self._mute.discard(contact)
        except LumabriError as error:
            is_mute = time.monotonic() > started + CALL_PATIENCE_S
            (self._mute.add if is_mute else self._mute.discard)(contact)
            contact.bytes_backoff.fail(Fault.STALLED if is_mute else Fault.DOWN, str(error))
        finally:
            contact.maintainer.dialling = False
            self._table.notify()

    def _download(
        self,
        contact: Contact,
        link: Link,
        ticket: object,
        download: Callable[[Source], Iterator[bytes]],
        *,
        is_last: bool,
    ) -> Iterator[bytes]:
        who, started, parts = f"peer {contact.listing.name}", time.monotonic(), 0
        patience_s = LAST_PATIENCE_S if is_last else MOVE_PATIENCE_S

        def read(call: Any, size_bytes: int) -> Iterator[Chunk]:
            return Wait(who, link, size_bytes).messages(call, lambda: patience_s)

        pieces = contact.files.held if contact.files else Bitset()
        try:
            for part in download(Source(MaintainerStub(link.channel), pieces, read)):
                parts += 1
                yield part
            if parts:
                contact.bytes_backoff.recover()
            else:
                contact.bytes_backoff.fail(Fault.DOWN, f"{who} no longer holds it")
        except Lie as lie:
            _drop(contact, f"{who} sent {str(lie) or 'bytes that the operator did not sign'}")
        except grpc.RpcError as failure:
            error = error_of(failure, who)
            fault = Fault.LATE if isinstance(error, Overloaded) else Fault.DOWN
            contact.bytes_backoff.fail(fault, str(error))
        except Stalled as stall:
            contact.bytes_backoff.fail(Fault.STALLED, str(stall))
        except ValueError:  # This is how gRPC refuses a call on a closed channel.
            contact.bytes_backoff.fail(Fault.DOWN, f"the connection to {who} was closed")
        finally:
            if parts:
                contact.speed.block.add((time.monotonic() - started) / parts)
            self._put_back(contact, ticket, failed=contact.bytes_backoff.failed_at >= started)

    def _put_back(self, contact: Contact, ticket: object, *, failed: bool) -> None:
        with self._choosing:
            contact.maintainer.users.discard(ticket)
            if failed and not contact.maintainer.users:
                contact.maintainer.hang_up()  # It may come back at another address.
            linked = (each for each in self._table.contacts.values() if each.maintainer.link)
            idle = sorted((each for each in linked if not each.maintainer.users), key=_turnaround_s)
            for slow in idle[_IDLE_LINKS:]:
                slow.maintainer.hang_up()


def _turnaround_s(contact: Contact) -> float:
    return (contact.speed.block.value or contact.speed.connect_s) * (
        len(contact.maintainer.users) + 1
    )


def _has_come_back(contact: Contact, since: float) -> bool:
    return contact.maintainer.link is not None and contact.bytes_backoff.failed_at < since


def _hang_up_if_lost(connection: Connection) -> None:
    """Peers are dialled all at once, whereas downloads would find them silent one by one."""
    if connection.link and connection.link.is_lost and not connection.users:
        connection.hang_up()


def _any_dial_ended(contacts: list[Contact]) -> bool:
    return not all(contact.maintainer.dialling for contact in contacts)


def _drop(contact: Contact, why: str) -> None:
    if not contact.is_banned(Service.MAINTAINER):
        log.warning("%s; dropped it", why)
    contact.bytes_backoff.fail(Fault.STALLED, why)
    contact.ban(Service.MAINTAINER)
