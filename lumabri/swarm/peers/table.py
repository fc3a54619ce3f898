"""The table of a model's executors, kept fresh in the background.

No call ever waits for a tracker or a handshake: a peer is used only after a probe has connected
to it, compared fingerprints and timed it.
"""

import itertools
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress

from lumabri.engine.fingerprint import fingerprint_of
from lumabri.engine.pack import Pack
from lumabri.errors import LumabriError
from lumabri.limits import MAX_DEPARTED_PEERS
from lumabri.rpc.expert_wire import Codec
from lumabri.settings import Settings
from lumabri.swarm.experts.choice import shortlist
from lumabri.swarm.peers.directory import Directory
from lumabri.swarm.peers.listing import Peer
from lumabri.swarm.peers.permits import Permits
from lumabri.swarm.peers.replica import Replica, Status, Terms

_TICK_S = 0.1
_SURVEY_S = 1.0
_PROBES_AT_ONCE = 16
_CONNECTED_PER_EXPERT = 4
_CONNECTED_PER_SPAN = 2
_QUIET_S = 10.0  # a chatter that has made no call for so long stops measuring healthy peers
_AILING = (Status.LATE, Status.STALLED, Status.DOWN, Status.REFUSED)
_ANSWERING = (Status.READY, Status.LATE, Status.STALLED)


class _Replicas(dict[str, Replica]):
    """By key, in hex. A call or an audit may outlast its peer's entry, and then gets a blank."""

    def __init__(self, terms: Terms) -> None:
        self._terms = terms

    def __missing__(self, peer: str) -> Replica:
        blank = Replica(0, Peer(bytes.fromhex(peer), (), (), ()), self._terms)
        blank.name, blank.status = "a peer that left", Status.DOWN
        blank.skewed = self._terms.allow_skew  # it may have been, which is no ground for a ban
        return blank


class ReplicaTable:
    """Any thread may read it. Its mappings are replaced, never changed in place."""

    def __init__(self, directory: Directory, name: str, pack: Pack, settings: Settings) -> None:
        shape = pack.experts.shape
        codec = Codec(shape.width, shape.row_bytes)
        self.terms = Terms(pack.experts, codec, fingerprint_of(pack), settings.allow_codegen_skew)
        self.permits = Permits(settings)
        self.replicas = _Replicas(self.terms)  # one that has left holds nothing
        self.numbers: dict[bytes, int] = {}  # of executors and others, the longest unlisted first
        self.listed: Sequence[Peer] = ()
        self.used_at = time.monotonic()
        self._by_layer: dict[int, list[tuple[Replica, int]]] = {}
        self.root = pack.store.root
        self._directory, self._name = directory, name
        self._new_numbers = itertools.count(1)
        self._listed_keys: set[bytes] = set()
        self._wanted: list[Replica] = []
        self._probing: set[Replica] = set()
        self._changed = threading.Condition()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._keep_fresh, name="replicas", daemon=True)

    @property
    def closed(self) -> bool:
        return self._closed.is_set()

    def start(self, *, probing: bool = True, spans: bool = False) -> None:
        """Begin to learn of peers. Without `probing`, none is ever dialled."""
        self._wants_spans = spans
        self._probes_at_once = _PROBES_AT_ONCE if probing else 0
        self._survey()
        self._thread.start()

    def holders(self, layer: int) -> Sequence[tuple[Replica, int]]:
        """The peers that offer experts of a layer, whatever their status, each with its set."""
        return self._by_layer.get(layer, ())

    def covered(self, layer: int, statuses: Collection[Status], avoid: Collection[str] = ()) -> int:
        """The set of a layer's experts that peers of these statuses hold."""
        experts = 0
        for replica, held in self.holders(layer):
            if replica.status in statuses and replica.id not in avoid:
                experts |= held
        return experts

    def wait(self, condition: Callable[[], object], timeout_s: float) -> bool:
        """Wait until `condition` holds. Returns false if it did not, or the table was closed."""
        with self._changed:
            met = self._changed.wait_for(lambda: self._closed.is_set() or condition(), timeout_s)
        return bool(met) and not self._closed.is_set()

    def is_measured(self) -> bool:
        """Whether every peer that is worth a connection has been tried."""
        return all(replica.status is not Status.NEW for replica in self._wanted)

    def ban(self, peer: str) -> str:
        """Never use the peer again. Returns the sentence that tells the user."""
        replica = self.replicas[peer]
        replica.status = Status.BANNED
        replica.disconnect()
        self.permits.ban(replica.listing.key)
        return (
            f"{replica.name} (key {peer}) gave a wrong result, and is now banned in "
            f"{self.permits.bans_path}; the reply was discarded, so send the message again"
        )

    def close(self) -> None:
        self._closed.set()
        if self._thread.is_alive():
            self._thread.join()
        for replica in self.replicas.values():
            replica.disconnect()
        self._notify()

    def _keep_fresh(self) -> None:
        surveyed_at = time.monotonic()
        while True:
            self._start_probes()
            if self._closed.wait(_TICK_S):
                return
            if time.monotonic() - surveyed_at >= _SURVEY_S or self._listing() is not self.listed:
                self._survey()
                surveyed_at = time.monotonic()

    def _listing(self) -> Sequence[Peer]:
        with suppress(LumabriError):
            return self._directory.peers(self._name)
        return self.listed

    def _survey(self) -> None:
        self._relist(self._listing())
        self._wanted = self._shortlist()
        self._notify()

    def _relist(self, listed: Sequence[Peer]) -> None:
        changed, numbers, replicas = False, dict(self.numbers), _Replicas(self.terms)
        replicas.update(self.replicas)
        for peer in listed if listed is not self.listed else ():
            number = numbers[peer.key] = numbers.pop(peer.key, 0) or next(self._new_numbers)
            holding = next((h for h in peer.experts if h.version.root == self.root), None)
            if holding and peer.key.hex() not in replicas:
                replicas[peer.key.hex()] = self._admit(number, peer)
            if replica := replicas.get(peer.key.hex()):
                changed |= replica.relist(peer, holding)
        self._listed_keys = {peer.key for peer in listed}
        changed |= self._forget(numbers, replicas)
        self.numbers, self.replicas, self.listed = numbers, replicas, listed

        # A peer that still answers is kept, listed or not: its tracker may have restarted.
        for replica in replicas.values():
            if replica.status not in _ANSWERING and replica.listing.key not in self._listed_keys:
                changed |= replica.relist(replica.listing, None)
                replica.disconnect()

        if changed:
            by_layer = defaultdict(list)
            for replica in replicas.values():
                for layer, experts in replica.by_layer.items():
                    by_layer[layer].append((replica, experts))
            self._by_layer = by_layer

    def _forget(self, numbers: dict[bytes, int], replicas: _Replicas) -> bool:
        """Keys are free, so only so many unlisted peers are kept. Returns whether any went."""
        busy = {r.listing.key for r in replicas.values() if r.spans or r in self._probing}
        answering = {r.listing.key for r in replicas.values() if r.status in _ANSWERING}
        departed = [key for key in numbers if key not in self._listed_keys and key not in busy]
        surplus = sorted(departed, key=answering.__contains__)[:-MAX_DEPARTED_PEERS]
        for key in surplus:
            del numbers[key]
            if replica := replicas.pop(key.hex(), None):
                replica.disconnect()
        return bool(surplus)

    def _admit(self, number: int, peer: Peer) -> Replica:
        replica = Replica(number, peer, self.terms)
        if peer.key not in self.permits:
            replica.status = Status.BANNED if peer.key in self.permits.banned else Status.UNTRUSTED
        return replica

    def _shortlist(self) -> list[Replica]:
        """The peers worth a connection.

        They are the quickest few for each expert, the longest spans if wanted, and one more to try.
        """
        usable = [r for r in self.replicas.values() if r.held and not r.barred]
        ailing = [r for r in usable if r.status in _AILING]
        healthy = sorted(
            set(usable).difference(ailing),
            key=lambda r: (r.status is Status.NEW, r.pace.predict_s(self.terms.layout.top_k)),
        )
        best = shortlist(((replica, replica.held) for replica in healthy), _CONNECTED_PER_EXPERT)
        spans = [
            (r, h.whole_layers.bits) for r in healthy if self._wants_spans and (h := r.holding)
        ]
        spans.sort(key=lambda span: -span[1].bit_count())
        best += [r for r in shortlist(spans, _CONNECTED_PER_SPAN) if r not in best]
        surplus = sorted(set(healthy).difference(best), key=lambda replica: replica.probe_at)
        for replica in set(surplus) - self._probing:
            replica.spare()
        for replica in best:
            if replica.status is Status.SPARE:
                replica.probe_at = 0
        return best + sorted(ailing, key=lambda replica: replica.probe_at) + surplus[:1]

    def _start_probes(self) -> None:
        now = time.monotonic()
        quiet = now - self.used_at > _QUIET_S
        for replica in self._wanted:
            healthy = replica.status in (Status.READY, Status.SPARE)
            resting = quiet and healthy and replica.listing.key in self._listed_keys
            due = replica.probe_at <= now and not resting and not replica.barred
            if due and replica not in self._probing and len(self._probing) < self._probes_at_once:
                self._probing.add(replica)
                # A daemon, so that dialling a frozen peer does not hold up the program's exit.
                threading.Thread(target=self._probe, args=[replica], daemon=True).start()

    def _probe(self, replica: Replica) -> None:
        try:
            replica.probe(self._directory)
        finally:
            if self._closed.is_set() or replica.barred:
                replica.disconnect()
            self._probing.discard(replica)
            self._notify()

    def _notify(self) -> None:
        with self._changed:
            self._changed.notify_all()
