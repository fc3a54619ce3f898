"""What an executor signs when it forwards a carry, so that a lie about it can be pinned on one."""

import hashlib
from collections.abc import Mapping

from lumabri.trust.keys import SecretKey, is_signed
from lumabri.v1.span_pb2 import Provenance

SECRET_BYTES = 16

_PURPOSE = "handover"


def ticket_of(secret: bytes) -> bytes:
    return hashlib.sha256(secret).digest()


def digest_of(carry: Mapping[str, bytes]) -> bytes:
    digest = hashlib.sha256()
    for name in sorted(carry):
        digest.update(hashlib.sha256(name.encode()).digest() + hashlib.sha256(carry[name]).digest())
    return digest.digest()


def sign_handover(identity: SecretKey, secret: bytes, carry: Mapping[str, bytes]) -> bytes:
    return identity.sign(_PURPOSE, ticket_of(secret) + digest_of(carry))


def is_genuine(source: Provenance) -> bool:
    return is_signed(source.peer_key, _PURPOSE, source.ticket + source.digest, source.signature)
