"""An origin's roster, kept in step with what `lumabri vouch` has written."""

import logging
from collections.abc import Sequence

from lumabri.errors import LumabriError
from lumabri.rpc.access import membership_proof
from lumabri.settings import Settings
from lumabri.telemetry import Notice
from lumabri.trust.identity import load_identity
from lumabri.trust.keys import SecretKey
from lumabri.trust.roster import Roster, SavedRosters
from lumabri.trust.vouched import Vouched

log = logging.getLogger(__name__)


class RosterSigner:
    """`operators` are the operator's keys that this machine has, which sign for the origin."""

    def __init__(self, settings: Settings, operators: Sequence[SecretKey]) -> None:
        self._settings, self._operators = settings, operators
        self._identity = load_identity(settings)
        self._illegible = Notice(log)
        self._sign(Vouched.load(settings.home))

    def current(self) -> Roster:
        """Read the operator's list again. While it is illegible, the roster stays as it was."""
        try:
            if (vouched := Vouched.load(self._settings.home)) != self._vouched:
                self._sign(vouched)
            self._illegible.clear()
        except LumabriError as error:
            self._illegible.say(f"vouching for the same peers as before: {error}")
        return self._roster

    def _sign(self, vouched: Vouched) -> None:
        proof = membership_proof(self._settings, self._identity.public)
        self._roster = SavedRosters(self._settings.home).sign_next(
            self._identity, vouched.peers, proof if vouched.all_members else b"", self._operators
        )
        self._vouched = vouched
        if self._roster.all_members:
            log.info("vouching for every member of this swarm")
        elif vouched.all_members:
            log.warning("an open swarm has no members, so `lumabri vouch --all` does not apply")
        else:
            log.info("vouching for %d other peer(s)", len(vouched.peers))
