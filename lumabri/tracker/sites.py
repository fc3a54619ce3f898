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

    def of(self, origin: Address) -> bytes:
        """All of loopback is one site, since a tunnel would let anyone arrive there many times."""
        place = "loopback" if scope(origin.host) is Scope.MACHINE else source_of(origin)
        return hmac.digest(self._secret, place.encode(), "sha256")[:SITE_BYTES]
