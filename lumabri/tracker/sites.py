"""Tags that tell which peers share an address, without telling the address."""

import hmac

from lumabri.rpc.address import Address, Scope, scope
from lumabri.rpc.sources import source_of
from lumabri.trust.keys import SecretKey

SITE_BYTES = 16


class Sites:
    def __init__(self, identity: SecretKey) -> None:
        # Only the tracker can make this signature, and it is the same after a restart.
        self._secret = identity.sign("site secret", b"")

    def of(self, peer_key: bytes, origin: Address) -> bytes:
        """Each peer on the tracker's own machine counts as a site of its own."""
        is_local = scope(origin.host) is Scope.MACHINE
        place = b"key " + peer_key if is_local else b"source " + source_of(origin).encode()
        return hmac.digest(self._secret, place, "sha256")[:SITE_BYTES]
