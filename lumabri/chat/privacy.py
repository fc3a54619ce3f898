"""What encryption cannot hide: a peer that computes can read the conversation."""

import logging
from typing import TYPE_CHECKING

from lumabri.telemetry import Notice

if TYPE_CHECKING:
    from lumabri.swarm.connect import Swarm

log = logging.getLogger(__name__)

_VOUCHED = "The origin and vouched peers can read this conversation when they compute for you."
_MEMBERS = (
    "Other members of this swarm can read this conversation when they compute for you. "
    "--experts local keeps it on this machine."
)


class PrivacyNotice:
    """Says once who can read a conversation, and again if that comes to be more people."""

    def __init__(self, uses_peers: bool) -> None:
        self._uses_peers = uses_peers
        self._standings: set[str] = set()
        self._notice = Notice(log)

    def update(self, swarm: "Swarm | None") -> None:
        if swarm is None or not self._uses_peers:
            return
        self._standings |= {peer.standing for peer in swarm.view().peers if "compute" in peer.roles}
        if "member" in self._standings:
            self._notice.say(_MEMBERS)
        elif "vouched" in self._standings:
            self._notice.say(_VOUCHED)
