"""The cryptography of pairing, which pairing.proto lays out. No message reveals the code."""

import hmac
from typing import Self

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305
from spake2 import SPAKE2_A, SPAKE2_B, SPAKEError
from spake2.ed25519_basic import NotOnCurve

from lumabri.rpc.status import Denied

_JOINER = b"lumabri.v1 pairing\0"
_MESSAGE_BYTES = 33
_NONCE = bytes(12)  # Each key seals one message.


class Handshake:
    """One side of one attempt. Send `message`, and `finish` with that of the other side."""

    def __init__(self, side: SPAKE2_A | SPAKE2_B) -> None:
        self._side = side
        self.message: bytes = side.start()

    @classmethod
    def of_joiner(cls, digits: str, server_key: bytes) -> Self:
        return cls(SPAKE2_A(digits.encode(), idA=_JOINER, idB=server_key))

    @classmethod
    def of_server(cls, digits: str, server_key: bytes) -> Self:
        return cls(SPAKE2_B(digits.encode(), idA=_JOINER, idB=server_key))

    def finish(self, message: bytes) -> "SharedSecret":
        """The two sides get the same secret only if they began with the same code and key."""
        try:
            if len(message) == _MESSAGE_BYTES:
                return SharedSecret(self._side.finish(message))
        except (SPAKEError, NotOnCurve, ValueError):
            pass
        raise Denied("that is no SPAKE2 message from the other side; see pairing.proto")


class SharedSecret:
    def __init__(self, secret: bytes) -> None:
        self.confirmation = hmac.digest(secret, b"confirmation", "sha256")
        self._cipher = ChaCha20Poly1305(hmac.digest(secret, b"invitation", "sha256"))

    def is_confirmed_by(self, confirmation: bytes) -> bool:
        return hmac.compare_digest(confirmation, self.confirmation)

    def seal(self, line: str) -> bytes:
        return self._cipher.encrypt(_NONCE, line.encode(), None)

    def unseal(self, sealed: bytes) -> str | None:
        """`None` if the other side did not know the code."""
        try:
            return self._cipher.decrypt(_NONCE, sealed, None).decode(errors="replace")
        except InvalidTag:
            return None
