"""A private swarm's token, which never leaves the machine.

A caller sends a proof instead: an HMAC of the callee's key, which no other callee accepts.
"""

import hmac
from collections.abc import Callable
from typing import Any

import grpc

from lumabri.settings import Settings

PROOF_HEADER = "lumabri-proof"


def audience(settings: Settings, key: bytes) -> bytes:
    """What a proof or a registration is bound to. Without TLS, no callee can prove a key."""
    return key if settings.encrypt else bytes(32)


def token_proof(settings: Settings, key: bytes) -> str | None:
    """What the peer with `key` asks of callers, if the swarm is private."""
    if not settings.token:
        return None
    return _seal(settings.token, b"lumabri.v1 token\0" + audience(settings, key)).hex()


def membership_proof(settings: Settings, key: bytes) -> bytes:
    """What shows that the peer with `key` has the token. It is empty in an open swarm.

    It differs from `token_proof`, which any peer that is called gets to see.
    """
    return _seal(settings.token, b"lumabri.v1 member\0" + key) if settings.token else b""


def _seal(token: str, message: bytes) -> bytes:
    return hmac.digest(token.encode(errors="surrogateescape"), message, "sha256")


class Prover(
    grpc.UnaryUnaryClientInterceptor,
    grpc.UnaryStreamClientInterceptor,
    grpc.StreamUnaryClientInterceptor,
    grpc.StreamStreamClientInterceptor,
):
    """Adds a proof to every call on a channel."""

    def __init__(self, proof: str) -> None:
        self._header = (PROOF_HEADER, proof)

    def _prove(self, continuation: Callable[..., Any], details: Any, request: Any) -> Any:
        metadata = (*(details.metadata or ()), self._header)
        return continuation(details._replace(metadata=metadata), request)

    intercept_unary_unary = intercept_unary_stream = _prove  # type: ignore[assignment]
    intercept_stream_unary = intercept_stream_stream = _prove  # type: ignore[assignment]
