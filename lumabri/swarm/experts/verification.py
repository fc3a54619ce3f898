"""The interceptor that repeats a share of calls on other peers, and settles a mismatch here."""

import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import grpc
import numpy as np
from numpy.typing import NDArray

from lumabri.engine.seams import ExpertCall, Experts, Sums
from lumabri.errors import LumabriError
from lumabri.rpc.expert_wire import Codec
from lumabri.swarm.experts.exec_channel import Duplicate, PendingExec, Share, addressee
from lumabri.swarm.peers.audits import Audits
from lumabri.telemetry import Tally

SKEWED_PERCENT = 2.0
"""The least share of calls checked, for a peer whose known-answer digest was waived."""

TOLERANCE = 0.02
"""How far such a peer's sums may be off, as a share of the largest in their row."""

_ATTEMPTS = 3  # an auditor that fails is set aside, so each attempt goes to others
_SECRET = secrets.SystemRandom()  # a peer that could predict the audits could lie between them


class Suspects(Protocol):
    def auditors(self, call: ExpertCall, peer: str) -> Sequence[Share]:
        """Shares that add up to all of `call`, on other peers; or none at all."""

    def is_skewed(self, peer: str) -> bool: ...

    def ban(self, peer: str) -> str:
        """Never use the peer again. Returns the sentence that tells the user."""


@dataclass
class Verification(grpc.UnaryUnaryClientInterceptor):
    """Goes nearest the channel, where it sees each ride, a hedge's included."""

    percent: float
    patience_s: float  # for an auditor, beyond four times what it should need
    replicas: Suspects
    referee: Experts  # computes here, from signed weights
    audits: Audits
    codec: Codec
    tally: Tally

    def intercept_unary_unary(
        self, continuation: Callable[..., Any], client_call_details: Any, request: Any
    ) -> Any:
        ride = continuation(client_call_details, request)
        peer = addressee(client_call_details.metadata)
        least = SKEWED_PERCENT if self.replicas.is_skewed(peer) else 0
        if _SECRET.random() * 100 < max(self.percent, least):
            repeat = partial(Duplicate, continuation, client_call_details.method, codec=self.codec)
            self.audits.start(ride, partial(self._audit, peer, ride, repeat))
        return ride

    def _audit(self, peer: str, ride: PendingExec, repeat: Callable[..., Duplicate]) -> None:
        call = self.codec.decode_call(ride.request)
        if not (opinion := self._second_opinion(peer, call, repeat)):
            return self.tally.add(audits_skipped=1)

        first, (second, duplicate) = self.codec.decode_sums(ride.result()), opinion
        peers = (peer, *(share.peer for share in duplicate.shares))
        if not agree(first, second, exactly=not any(map(self.replicas.is_skewed, peers))):
            self.audits.dispute()
            self._judge(peer, call, first)
            for share, part in zip(duplicate.shares, duplicate.rides, strict=True):
                self._judge(share.peer, share.call, self.codec.decode_sums(part.result()))
        return self.tally.add(audits=1)

    def _second_opinion(
        self, peer: str, call: ExpertCall, repeat: Callable[..., Duplicate]
    ) -> tuple[Sums, Duplicate] | None:
        for _ in range(_ATTEMPTS):
            if not (shares := self.replicas.auditors(call, peer)):
                break
            duplicate = repeat(shares)
            timeout_s = self.patience_s + 4 * max(share.expected_s for share in shares)
            try:
                return duplicate.sums(len(call.rows), timeout_s), duplicate
            except (LumabriError, TimeoutError) as error:
                duplicate.cancel(late=isinstance(error, TimeoutError))
        return None

    def _judge(self, peer: str, call: ExpertCall, claimed: Sums) -> None:
        truth = self.referee.start(call)()
        if not agree(claimed, truth, exactly=not self.replicas.is_skewed(peer)):
            self.audits.taint(self.replicas.ban(peer))


def agree(claimed: NDArray[Any], truth: NDArray[Any], *, exactly: bool) -> bool:
    """Whether two [rows, width] results are equal, or else within `TOLERANCE`."""
    if exactly:
        return claimed.tobytes() == truth.tobytes()
    wide = truth.astype(np.float64)
    return bool((abs(claimed - wide) <= TOLERANCE * abs(wide).max(axis=1, keepdims=True)).all())
