"""How far a chatter trusts each peer: who may see the conversation, and whose word is checked.

A standing belongs to a key. It holds for the peer because the handshake of every connection
proves that key, so nothing here rests on a tracker's word.
"""

import enum
import hmac
import logging
import threading

from lumabri.errors import BadInput, LumabriError
from lumabri.rpc.access import membership_proof
from lumabri.rpc.invitation import parse_trackers
from lumabri.settings import Settings
from lumabri.swarm.peers.directory import Directory
from lumabri.swarm.peers.listing import Peer
from lumabri.telemetry import Notice
from lumabri.trust.keys import ANYONE, read_publics
from lumabri.trust.roster import Roster, SavedRosters
from lumabri.trust.version import Version

log = logging.getLogger(__name__)


class Standing(enum.Enum):
    VOUCHED = "vouched for, so its results are only sampled"
    MEMBER = "may compute, and all its results are checked"
    STRANGER = "a stranger, which LUMABRI_TRUSTED_PEERS=anyone would let compute"
    UNLISTED = "not in LUMABRI_TRUSTED_PEERS"

    @property
    def may_compute(self) -> bool:
        return self in (Standing.VOUCHED, Standing.MEMBER)


class Standings:
    """The standing of each peer of one model, which changes when its origin's roster does.

    Any thread may ask, and often: signatures are checked only when the listing has changed.
    """

    def __init__(self, directory: Directory, version: Version) -> None:
        self._directory, self._version = directory, version
        self._settings = settings = directory.settings
        self._allows_strangers = (settings.trusted_peers or "").lower() == ANYONE
        self._users_list = None if self._allows_strangers else _read_users_list(settings)
        self._saved, self._cannot_save = SavedRosters(settings.home), Notice(log)
        self._lock = threading.Lock()
        self._listing: tuple[Peer, ...] | None = None
        self._examined: set[Roster] = set()
        self._inviters = {key for each in parse_trackers(settings.tracker) if (key := each.inviter)}
        self._rosters = {roster.origin: roster for roster in self._saved.read_all()}
        self._origins = self._inviters.union(filter(self._is_endorsed, self._rosters))
        self._vouched: set[bytes] = set()
        self._vouches_for_members = False

    def of(self, peer: Peer) -> Standing:
        if self._users_list is not None:
            return Standing.VOUCHED if peer.key in self._users_list else Standing.UNLISTED
        if self._settings.encrypt:
            is_member = self._proves_membership(peer.key, peer.membership)
            listing = self._directory.peers(self._version.name)
            with self._lock:
                if listing is not self._listing:
                    self._read_rosters(listing)
                    self._listing = listing
                if peer.key in self._vouched or (is_member and self._vouches_for_members):
                    return Standing.VOUCHED
            if is_member:
                return Standing.MEMBER
        return Standing.MEMBER if self._allows_strangers else Standing.STRANGER

    def _proves_membership(self, key: bytes, proof: bytes) -> bool:
        return bool(proof) and hmac.compare_digest(proof, membership_proof(self._settings, key))

    def _is_endorsed(self, origin: bytes) -> bool:
        return self._rosters[origin].is_endorsed_by(self._version.operator_key)

    def _read_rosters(self, listing: tuple[Peer, ...]) -> None:
        listed = {peer.roster for peer in listing if peer.roster}
        for roster in listed - self._examined:
            self._examine(roster)
        self._examined = listed
        heeded = self._heeded_rosters({peer.key for peer in listing})
        self._vouched = self._origins.union(*(roster.peers for roster in heeded))
        self._vouches_for_members = any(
            self._proves_membership(roster.origin, roster.all_members) for roster in heeded
        )

    def _heeded_rosters(self, listed_keys: set[bytes]) -> list[Roster]:
        """An origin may change its key, so the newest roster replaces those of the other keys.

        An inviter's stands beside it, unless that is a key of the same operator which has left.
        """
        known = [self._rosters[origin] for origin in self._origins & self._rosters.keys()]
        newest = max(known, key=lambda roster: (roster.serial, roster.origin), default=None)
        inviters = {
            key
            for key in self._inviters & self._rosters.keys()
            if key in listed_keys or not self._is_endorsed(key)
        }
        return [roster for roster in known if roster is newest or roster.origin in inviters]

    def _examine(self, roster: Roster) -> None:
        """Keep the roster if it is the newest of an origin that the inviter or operator names."""
        origin = roster.origin
        is_origin = origin in self._origins or roster.is_endorsed_by(self._version.operator_key)
        if not is_origin or not roster.is_genuine():
            return
        self._origins.add(origin)
        if origin not in self._rosters or roster.serial > self._rosters[origin].serial:
            self._rosters[origin] = roster
            try:
                self._saved.record(roster)
            except LumabriError as error:
                self._cannot_save.say(f"the origin's roster is kept for this run only: {error}")


def _read_users_list(settings: Settings) -> set[bytes] | None:
    """The keys of `LUMABRI_TRUSTED_PEERS`, or `None` if it is not set."""
    if (spec := settings.trusted_peers) is None:
        return None
    if not (keys := set(read_publics(spec, "LUMABRI_TRUSTED_PEERS") if spec else ())):
        raise BadInput(
            "LUMABRI_TRUSTED_PEERS lists no peer; add what `lumabri peer-key` prints on each, "
            "or remove the setting"
        )
    if not settings.encrypt:
        raise BadInput("a trusted peer's key is proved only by TLS; unset LUMABRI_ENCRYPT=0")
    return keys
