"""Registrations that cannot be forged, replayed, or taken to another tracker."""

import hmac
import secrets
import time

from lumabri.rpc.status import Denied
from lumabri.trust.keys import SecretKey, is_signed
from lumabri.v1.tracker_pb2 import RegisterRequest

NONCE_BYTES = 32

_PURPOSE = "register"
_STAMP_BYTES = 8


def sign(identity: SecretKey, nonce: bytes, tracker_key: bytes, offer: bytes) -> RegisterRequest:
    """The tracker chooses the nonce, so its length is fixed here, whatever the tracker sent."""
    nonce = nonce[:NONCE_BYTES].ljust(NONCE_BYTES, b"\0")
    signature = identity.sign(_PURPOSE, nonce + tracker_key + offer)
    return RegisterRequest(peer_key=identity.public, nonce=nonce, offer=offer, signature=signature)


class Registrar:
    """Issues and checks nonces and relay tickets, and stores nothing for a stranger.

    A nonce is the time of its issue, sealed to one peer. A lease records the stamp that it was
    taken with, and only a later one renews it.
    """

    def __init__(self, tracker_key: bytes) -> None:
        self._tracker_key = tracker_key
        self._secret = secrets.token_bytes(32)
        self._started_ns = time.monotonic_ns()

    def nonce(self, peer_key: bytes) -> bytes:
        stamp = (time.monotonic_ns() - self._started_ns).to_bytes(_STAMP_BYTES)
        return stamp + self._seal(b"nonce", stamp + peer_key)

    def check(self, request: RegisterRequest) -> float | None:
        """When its nonce was issued, on the monotonic clock; `None` if we did not issue it."""
        stamp, seal = request.nonce[:_STAMP_BYTES], request.nonce[_STAMP_BYTES:]
        if not hmac.compare_digest(seal, self._seal(b"nonce", stamp + request.peer_key)):
            return None
        signed = request.nonce + self._tracker_key + request.offer
        if not is_signed(request.peer_key, _PURPOSE, signed, request.signature):
            raise Denied("the registration is not signed by the key that it names")
        return (self._started_ns + int.from_bytes(stamp)) / 1e9

    def ticket(self, peer_key: bytes) -> bytes:
        return self._seal(b"relay", peer_key)

    def alias(self, source: str) -> int:
        """Tells sources apart for a peer, without telling it their addresses."""
        return int.from_bytes(self._seal(b"alias", source.encode())[:2])

    def _seal(self, purpose: bytes, message: bytes) -> bytes:
        return hmac.digest(self._secret, purpose + message, "sha256")[: NONCE_BYTES - _STAMP_BYTES]
