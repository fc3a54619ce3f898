"""Which peers may compute for this chatter: those that the user trusts, less those caught lying."""

import logging

from lumabri.errors import BadInput
from lumabri.settings import Settings
from lumabri.trust.keys import read_public_file, read_publics

_log = logging.getLogger(__name__)

_HEADER = "# Peers that gave a wrong result (format 1). Delete a line to lift its ban.\n"


class Permits:
    """`key in permits` says whether a peer may be sent activations."""

    def __init__(self, settings: Settings) -> None:
        listed = (
            None if (settings.trusted_peers or "").lower() == "anyone" else settings.trusted_peers
        )
        if listed and not settings.encrypt:
            raise BadInput("a trusted peer's key is proved only by TLS; unset LUMABRI_ENCRYPT=0")
        self.bans_path = settings.home / "banned_peers"
        self.banned = set(read_public_file(self.bans_path) if self.bans_path.exists() else ())
        self.trusted = _trusted(listed) if listed else None

    def __contains__(self, key: bytes) -> bool:
        return key not in self.banned and (self.trusted is None or key in self.trusted)

    def ban(self, key: bytes) -> None:
        """For this run and later ones."""
        if key in self.banned:
            return
        self.banned.add(key)
        try:
            with self.bans_path.open("a+b") as file:
                # The leading newline keeps the key off a last line that an editor left open.
                file.write(("\n" if file.tell() else _HEADER).encode() + key.hex().encode() + b"\n")
        except OSError as error:
            _log.warning("the ban ends with this run: %s: %s", self.bans_path, error.strerror)


def _trusted(spec: str) -> set[bytes]:
    if not (keys := set(read_publics(spec, "LUMABRI_TRUSTED_PEERS"))):
        raise BadInput("LUMABRI_TRUSTED_PEERS lists no peer; add what `lumabri peer-key` prints")
    return keys
