"""How far a chatter trusts each peer: who may see the conversation, and whose word is checked."""

import enum

from lumabri.errors import BadInput
from lumabri.rpc.invitation import parse_trackers
from lumabri.swarm.peers.directory import Directory
from lumabri.swarm.peers.listing import Peer
from lumabri.trust.keys import read_publics
from lumabri.trust.version import Version


class Standing(enum.Enum):
    VOUCHED = "vouched for, so its results are only sampled"
    MEMBER = "may compute, and all its results are checked"
    STRANGER = "a stranger, which LUMABRI_TRUSTED_PEERS=anyone would let compute"
    UNLISTED = "not in LUMABRI_TRUSTED_PEERS"

    @property
    def may_compute(self) -> bool:
        return self in (Standing.VOUCHED, Standing.MEMBER)


class Standings:
    """The standing of each peer of one model. Any thread may ask, and nothing is dialled."""

    def __init__(self, directory: Directory, version: Version) -> None:
        settings = directory.settings
        self._anyone = (settings.trusted_peers or "").lower() == "anyone"
        self._private = bool(settings.token)
        self._invited = {tracker.pin for tracker in parse_trackers(settings.tracker)}
        self._listed: set[bytes] | None = None
        if settings.trusted_peers and not self._anyone:
            if not settings.encrypt:
                raise BadInput(
                    "a trusted peer's key is proved only by TLS; unset LUMABRI_ENCRYPT=0"
                )
            self._listed = set(read_publics(settings.trusted_peers, "LUMABRI_TRUSTED_PEERS"))
            if not self._listed:
                raise BadInput(
                    "LUMABRI_TRUSTED_PEERS lists no peer; add what `lumabri peer-key` prints"
                )

    def of(self, peer: Peer) -> Standing:
        if self._listed is not None:
            return Standing.VOUCHED if peer.key in self._listed else Standing.UNLISTED
        if peer.key in self._invited:
            return Standing.VOUCHED
        return Standing.MEMBER if self._private or self._anyone else Standing.STRANGER
