"""The one table of a model's peers. Bytes, experts and spans all find theirs here."""

import itertools
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress

from lumabri.bitset import Bitset
from lumabri.engine.seams import between_layers
from lumabri.errors import LumabriError
from lumabri.limits import MAX_DEPARTED_PEERS
from lumabri.swarm.peers.contact import Contact
from lumabri.swarm.peers.directory import Directory
from lumabri.swarm.peers.listing import Peer
from lumabri.swarm.peers.standing import Standings
from lumabri.tracker.holdings import Service
from lumabri.trust.version import Version

_LOOK_S = 0.1  # Rests end with no notice, so a wait also looks this often.


class PeerTable:
    """Any thread may use it. Its mappings are replaced, never changed in place.

    It has no thread of its own: whoever is about to choose a peer calls `refresh`.
    """

    def __init__(self, directory: Directory, version: Version) -> None:
        self.directory, self.version = directory, version
        self.bans = directory.bans
        self.contacts: dict[str, Contact] = {}  # These are by id, the longest unlisted first.
        self.closed = False
        self.generation = 0  # It grows when holdings change, and when a peer becomes ready.
        self._standings = Standings(directory, version)
        self._listed: Sequence[Peer] = ()
        self._by_layer: dict[int, list[tuple[Contact, Bitset]]] = {}
        self._slices_by_layer: dict[int, list[tuple[Contact, Bitset]]] = {}
        self._numbers = itertools.count(1)
        self._refreshing = threading.Lock()
        self._changed = threading.Event()

    def offers(self, layer: int) -> Sequence[tuple[Contact, Bitset]]:
        """The peers that offer experts of a layer, whatever their status, each with its set."""
        return self._by_layer.get(layer, ())

    def slice_offers(self, layer: int) -> Sequence[tuple[Contact, Bitset]]:
        """Likewise for the slices of a layer's dense matrices."""
        return self._slices_by_layer.get(layer, ())

    def refresh(self) -> None:
        """Take in what the trackers last said. Only the first call waits for them."""
        listed = self._listed
        with suppress(LumabriError):
            listed = self.directory.peers(self.version.name)
        with self._refreshing:
            if listed is not self._listed:
                self._relist(listed)
                self._listed = listed

    def drop_silent(self) -> None:
        """Withdraw the offers of executors that are neither listed nor answering.

        One that still answers is kept, since its tracker may just have restarted.
        """
        with self._refreshing:
            unlisted = [c for c in self.contacts.values() if c.holding and not c.is_listed]
            silent = [contact for contact in unlisted if not contact.status.is_alive]
            for contact in silent:
                contact.offer(None, None)
                contact.executor.hang_up()
            if silent:
                self._index()

    def connect(self, contact: Contact, service: Service) -> None:
        """Give the contact a link to that service, unless it has one."""
        connection = contact.connection(service)
        connection.link = connection.link or self.directory.connect(contact.listing, service)
        if self.closed or contact.is_banned(service):  # That may have happened meanwhile.
            connection.hang_up()

    def wait(self, attempt: Callable[[], object], patience_s: Callable[[], float]) -> bool:
        """The one way to wait for peers to appear or recover: repeat `attempt` until it succeeds.

        Returns false if the patience ran out first, or the table was closed.
        """
        began = time.monotonic()
        while not self.closed:
            changed = self._changed
            if attempt():
                return True
            if (left_s := began + patience_s() - time.monotonic()) <= 0:
                break
            changed.wait(min(left_s, _LOOK_S))
            between_layers.get()()
        return False

    def notify(self) -> None:
        """Say that something has changed, for the sake of those who `wait`."""
        changed, self._changed = self._changed, threading.Event()
        changed.set()

    def close(self) -> None:
        """Every call in flight fails."""
        self.closed = True
        for contact in self.contacts.values():
            contact.hang_up()
        self.notify()

    def _relist(self, listed: Sequence[Peer]) -> None:
        contacts, root, changed = dict(self.contacts), self.version.root, False
        for peer in listed:
            known = contacts.pop(peer.key.hex(), None)
            contact = contacts[peer.key.hex()] = known or self._admit(peer)
            if peer.endpoints != contact.listing.endpoints:
                contact.probe_soon()
            contact.listing, contact.standing = peer, self._standings.of(peer)
            changed |= contact.offer(
                next((files for files in peer.files if files.version.root == root), None),
                next((holding for holding in peer.experts if holding.version.root == root), None),
            )
        keys = {peer.key for peer in listed}
        for contact in contacts.values():
            contact.is_listed = contact.key in keys
            if not contact.is_listed:
                contact.files, contact.standing = None, self._standings.of(contact.listing)
        changed |= _forget_departed(contacts)
        self.contacts = contacts
        if changed:
            self._index()
        self.notify()

    def _admit(self, peer: Peer) -> Contact:
        return Contact(next(self._numbers), peer, self.bans)

    def _index(self) -> None:
        by_layer, slices_by_layer = defaultdict(list), defaultdict(list)
        for contact in self.contacts.values():
            for layer, experts in contact.experts.items():
                by_layer[layer].append((contact, experts))
            for layer, slices in contact.slices.items():
                slices_by_layer[layer].append((contact, slices))
        self._by_layer, self._slices_by_layer = by_layer, slices_by_layer
        self.generation += 1


def _forget_departed(contacts: dict[str, Contact]) -> bool:
    """Keys are free, so only this many unlisted peers are kept. Returns whether any went."""
    departed = [
        contact
        for contact in contacts.values()
        if not (contact.is_listed or contact.executor.in_use or contact.maintainer.in_use)
    ]
    departed.sort(key=lambda contact: contact.status.is_alive)
    for contact in departed[:-MAX_DEPARTED_PEERS]:
        contacts.pop(contact.id).hang_up()
    return len(departed) > MAX_DEPARTED_PEERS
