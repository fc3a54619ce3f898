"""The interceptor that turns each answer which is used into a claim, for the checker to repeat."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import grpc
import numpy as np

from lumabri.engine.seams import Sums
from lumabri.kernels import Floats
from lumabri.swarm.calls.demands import ExpertDemand, ProductDemand
from lumabri.swarm.calls.exec_channel import PendingAnswers
from lumabri.swarm.calls.shares import ShareAnswer
from lumabri.swarm.peers.claims import Claim, Scrutiny, draw_lot, scrutiny_of
from lumabri.swarm.peers.contact import Contact
from lumabri.telemetry import Tally

TOLERANCE = 0.02
"""How far a skewed peer's sums may be off, as a share of the largest in their row."""


@dataclass(eq=False, kw_only=True)
class ProductClaim(Claim):
    demand: ProductDemand
    digest: bytes

    @staticmethod
    def of(answer: ShareAnswer[ProductDemand], scrutiny: Scrutiny) -> "ProductClaim":
        (contact, demand, *_), rows = answer.share, len(answer.result)
        return ProductClaim(
            contact=contact,
            scrutiny=scrutiny,
            rows=rows,
            demand=demand,
            digest=_digest(answer.result),
        )

    def agrees_with(self, outputs: Floats) -> bool:
        return self.digest == _digest(outputs)


@dataclass(eq=False, kw_only=True)
class ExpertClaim(Claim):
    demand: ExpertDemand
    # A digest of the sums is enough, and far smaller, unless they are allowed to be a little off.
    result: bytes | Sums

    @staticmethod
    def of(answer: ShareAnswer[ExpertDemand], scrutiny: Scrutiny) -> "ExpertClaim":
        (contact, demand, *_), sums = answer.share, answer.result
        result = sums.copy() if contact.skewed else _digest(sums)
        return ExpertClaim(
            contact=contact, scrutiny=scrutiny, rows=len(sums), demand=demand, result=result
        )

    def agrees_with(self, sums: Sums) -> bool:
        if isinstance(self.result, bytes):
            return self.result == _digest(sums)
        wide = sums.astype(np.float64)
        largest = abs(wide).max(axis=1, keepdims=True)
        return bool((abs(self.result - wide) <= TOLERANCE * largest).all())


class Verification(grpc.UnaryUnaryClientInterceptor):
    """It goes furthest from the channel, where it sees only the answers that won their race."""

    def __init__(self, verify: float | None, tally: Tally) -> None:
        self._verify, self._tally = verify, tally
        self._claims: list[Claim] = []
        self._trusted: set[Contact] = set()

    def intercept_unary_unary(
        self, continuation: Callable[..., Any], client_call_details: Any, request: Any
    ) -> Any:
        pending = continuation(client_call_details, request)
        return _Witnessed(pending, partial(self._note, draw_lot()))

    def take(self) -> tuple[list[Claim], set[Contact]]:
        """The claims since the last call, and the peers whose word was used without waiting."""
        taken = self._claims, self._trusted
        self._claims, self._trusted = [], set()
        return taken

    def _note(self, lot: float, answer: ShareAnswer[Any]) -> None:
        contact = answer.share.contact
        scrutiny = scrutiny_of(contact, self._verify, lot)
        if scrutiny is not Scrutiny.FULL:
            self._trusted.add(contact)
        if scrutiny is Scrutiny.NONE:
            self._tally.add(rows_unchecked=len(answer.result))
        elif isinstance(answer.share.demand, ProductDemand):
            self._claims.append(ProductClaim.of(answer, scrutiny))
        else:
            self._claims.append(ExpertClaim.of(answer, scrutiny))


class _Witnessed:
    def __init__(self, pending: PendingAnswers, note: Callable[[ShareAnswer[Any]], None]) -> None:
        self._pending, self._note, self.cancel = pending, note, pending.cancel

    def result(self, timeout: float) -> list[ShareAnswer[Any]]:
        answers = self._pending.result(timeout)
        for answer in answers:
            self._note(answer)
        return answers


def _digest(result: Sums | Floats) -> bytes:
    return hashlib.sha256(np.ascontiguousarray(result).data).digest()
