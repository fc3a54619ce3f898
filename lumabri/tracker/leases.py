"""The tracker's whole state: each peer's latest offer, for as long as its heartbeats last."""

import itertools
import logging
import math
import secrets
import threading
from collections import Counter, deque
from dataclasses import dataclass, field, replace
from functools import cached_property

from lumabri import limits
from lumabri.bitset import Bitset
from lumabri.rpc.status import Overloaded
from lumabri.tracker.holdings import Offer
from lumabri.tracker.wire import offer_to_wire
from lumabri.trust.identity import short
from lumabri.trust.version import Version
from lumabri.v1 import tracker_pb2

log = logging.getLogger(__name__)


@dataclass
class Lease:
    """One that offers nothing is a peer that left. It lasts, to keep its old nonces spent."""

    key: bytes
    source: str
    offer: Offer
    stamp_s: float
    expires_s: float
    offer_bytes: int = 0  # as it was sent
    site: bytes = b""
    _listed: dict[tuple[str, bool], bytes] = field(default_factory=dict)

    def listed(self, name: str, relayed: bool) -> bytes:
        """What others need to know of one model here: what is held, not what was assigned.

        It is a serialised `LocateReply` with this peer alone, so joining several lists them all.
        """
        if (name, relayed) not in self._listed:
            files = (
                replace(h, claimed=Bitset()) for h in self.offer.files if h.version.name == name
            )
            experts = (h for h in self.offer.experts if h.version.name == name)
            experts = (replace(holding, claimed=Bitset(), allowed=Bitset()) for holding in experts)
            offer = replace(self.offer, files=tuple(files), experts=tuple(experts))
            peer = tracker_pb2.Peer(
                key=self.key, offer=offer_to_wire(offer), relayed=relayed, site=self.site
            )
            self._listed[name, relayed] = tracker_pb2.LocateReply(peers=[peer]).SerializeToString()
        return self._listed[name, relayed]

    @cached_property
    def versions(self) -> set[Version]:
        return {holding.version for holding in self.offer.holdings}

    @property
    def names(self) -> set[str]:
        return {version.name for version in self.versions}


@dataclass
class _Model:
    """The peers under one name, oldest first, and a number that changes when they do."""

    leases: dict[bytes, Lease] = field(default_factory=dict)
    revision: int = 0


class Leases:
    """Any thread may call any method. Times are on the monotonic clock."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._leases: dict[bytes, Lease] = {}
        self._sources: dict[str, dict[bytes, Lease]] = {}
        self._models: dict[str, _Model] = {}
        self._versions: Counter[Version] = Counter()
        # A random start keeps a restarted tracker from repeating a revision.
        self._revision = 1 + secrets.randbits(62)
        # For each of the latest revisions, the peer that changed and the models that it touched.
        self._changes: deque[tuple[bytes, set[str]]] = deque(maxlen=limits.MAX_PEERS)
        self._last_lapsed_stamp_s = -math.inf

    def __len__(self) -> int:
        return len(self._leases)

    def get(self, key: bytes) -> Lease | None:
        return self._leases.get(key)

    def versions(self) -> list[Version]:
        with self._lock:
            return list(self._versions)

    def revision(self, name: str) -> int:
        model = self._models.get(name)
        return model.revision if model else self._revision

    def holders(self, name: str) -> list[Lease]:
        with self._lock:
            return list(self._models[name].leases.values()) if name in self._models else []

    def changes(self, name: str, since: int) -> dict[bytes, Lease | None] | None:
        """A model's peers that changed after a revision, with `None` for those that are gone.

        There is no answer if the revision is too old, or is not one of ours.
        """
        with self._lock:
            if not 0 <= (count := self._revision - since) <= len(self._changes):
                return None
            recent = reversed(list(itertools.islice(reversed(self._changes), count)))
            leases = self._models.get(name, _Model()).leases
            return {key: leases.get(key) for key, names in recent if name in names}

    def take(self, lease: Lease) -> bool:
        """Start or renew a lease. False if its stamp may have been spent."""
        with self._lock:
            old = self._leases.get(lease.key)
            if lease.stamp_s <= (old.stamp_s if old else self._last_lapsed_stamp_s):
                return False
            if old and (old.source, old.offer) == (lease.source, lease.offer):
                old.stamp_s, old.expires_s = lease.stamp_s, max(old.expires_s, lease.expires_s)
                return True
            self._check_room(lease, old)
            self._replace(lease.key, lease)
        if bool(lease.versions) != bool(old and old.versions):
            news = f"joined from {lease.source}" if lease.versions else "left"
            log.info("peer %s %s", short(lease.key), news)
        return True

    def touch(self, key: bytes) -> None:
        """Note that the way to a peer has changed."""
        with self._lock:
            if lease := self._leases.get(key):
                self._revise(key, lease.names)

    def extend(self, extra_s: float) -> None:
        with self._lock:
            for lease in self._leases.values():
                lease.expires_s += extra_s

    def expire(self, now_s: float) -> set[bytes]:
        """End the leases that have run out, and return their keys."""
        with self._lock:
            lapsed = [lease for lease in self._leases.values() if lease.expires_s <= now_s]
            for lease in lapsed:
                self._last_lapsed_stamp_s = max(self._last_lapsed_stamp_s, lease.stamp_s)
                self._replace(lease.key, None)
        for lease in lapsed:
            if lease.versions:
                log.info("peer %s went silent, and its lease expired", short(lease.key))
        return {lease.key for lease in lapsed}

    def _check_room(self, lease: Lease, old: Lease | None) -> None:
        neighbours = [n for n in self._sources.get(lease.source, {}).values() if n is not old]
        nearby = lease.versions.union(*(neighbour.versions for neighbour in neighbours))
        unseen = sum(version not in self._versions for version in lease.versions)
        offer_bytes = sum(each.offer_bytes for each in (lease, *neighbours))
        for count, limit, things in (
            (len(neighbours) + 1, limits.MAX_PEERS_PER_SOURCE, "peers from one address"),
            (len(nearby), limits.MAX_MODELS_PER_SOURCE, "model versions from one address"),
            (offer_bytes, limits.MAX_OFFER_BYTES_PER_SOURCE, "bytes of offers from one address"),
            (len(self._leases) + (old is None), limits.MAX_PEERS, "peers"),
            (len(self._versions) + unseen, limits.MAX_MODELS, "model versions"),
        ):
            if count > limit:
                raise Overloaded(f"a tracker takes {limit} {things}; stop one, or use another")

    def _replace(self, key: bytes, new: Lease | None) -> None:
        old = self._leases.get(key)
        had, kept = (lease.names if lease else set() for lease in (old, new))
        # Counted first, so that a version which is still held keeps its place in the order.
        self._versions.update(new.versions if new else ())
        if old:
            del self._sources[old.source][key]
            if not self._sources[old.source]:
                del self._sources[old.source]
            for version in old.versions:
                self._versions[version] -= 1
                if not self._versions[version]:
                    del self._versions[version]
            for name in had - kept:
                del self._models[name].leases[key]
                if not self._models[name].leases:
                    del self._models[name]
        if new:
            self._leases[key] = self._sources.setdefault(new.source, {})[key] = new
            for name in kept:
                self._models.setdefault(name, _Model()).leases[key] = new
        else:
            del self._leases[key]
        self._revise(key, had | kept)

    def _revise(self, key: bytes, names: set[str]) -> None:
        self._revision += 1
        self._changes.append((key, names))
        for name in names & self._models.keys():
            self._models[name].revision = self._revision
