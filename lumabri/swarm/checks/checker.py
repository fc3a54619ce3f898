"""The thread that gathers claims into batches, and has them checked behind the decoding.

Results do not depend on the batch, so one pass over the weights repeats many positions. That is
what makes checking everything cheap.
"""

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from lumabri.engine.seams import Products, between_layers
from lumabri.errors import LumabriError, Unavailable
from lumabri.routine import Routine
from lumabri.swarm.calls.verification import ExpertClaim, ProductClaim
from lumabri.swarm.checks.checkers import Checkers
from lumabri.swarm.checks.expert_checks import ExpertChecks
from lumabri.swarm.checks.product_checks import ProductChecks
from lumabri.swarm.checks.span_checks import SpanChecks, SpanClaim
from lumabri.swarm.peers.claims import Claim, Finding, Unsettled
from lumabri.swarm.peers.contact import Contact
from lumabri.swarm.spans.plan import Leg
from lumabri.swarm.spans.routing import RoutePlanner
from lumabri.telemetry import Tally

_log = logging.getLogger(__name__)

# Each pair is a number of positions, and the wait after which a batch of that size is due.
_BATCHES = ((64, 0.0), (32, 3.0), (0, 20.0))
_TIDY_S = 1.0


@dataclass(eq=False)
class Check:
    """The claims behind one call to one stage, all of which are samples or none."""

    claims: list[Claim]
    is_sample: bool
    is_urgent: bool = False
    users: int = 0  # These states rest on it. With none it was a wrong guess, and is not made.
    # The checker sets these, `is_done` last.
    liar: Contact | None = None
    error: LumabriError | None = None
    is_done: bool = False

    @property
    def has_passed(self) -> bool:
        return self.is_done and not self.liar and not self.error


class Checker:
    """It calls `on_news`, from its own thread, when some checks are done."""

    def __init__(
        self, routing: RoutePlanner, products: Products, checkers: Checkers, tally: Tally
    ) -> None:
        """`products` are this machine's own."""
        self.on_news: Callable[[], None] = lambda: None
        self._tally = tally
        self._experts = ExpertChecks(routing, checkers)
        self._products = ProductChecks(products, checkers)
        self._spans = SpanChecks(routing, checkers, self._experts)
        self._lock = threading.Lock()  # It guards the three fields below.
        self._waiting: list[Check] = []
        self._positions: Counter[Leg] = Counter()
        self._oldest_at = 0.0
        self._routine = Routine("checker")
        self._routine.start(self._step, at_end=self._spans.close)

    def submit(self, check: Check, leg: Leg, positions: int) -> None:
        with self._lock:
            if not self._waiting:
                self._oldest_at = time.monotonic()
            self._waiting.append(check)
            self._positions[leg] += positions
            is_due = self._due_in_s() <= 0
        if is_due:
            self._routine.wake()

    def hurry(self, check: Check) -> None:
        """Raises the error that ended this thread, if one did, since nobody else would tell."""
        self._routine.check()
        if not check.is_urgent:
            check.is_urgent = True
            self._routine.wake()

    def close(self) -> None:
        """Close the table of peers first, which ends the calls that this would wait for."""
        self._routine.stop(wait=True)
        self.on_news = lambda: None  # Otherwise a cycle would keep the weights mapped.

    def _due_in_s(self) -> float:
        if any(check.is_urgent for check in self._waiting):
            return 0
        positions = max(self._positions.values(), default=-1)
        waits_s = (wait_s for least, wait_s in _BATCHES if positions >= least)
        return self._oldest_at + min(waits_s, default=float("inf")) - time.monotonic()

    def _step(self) -> float:
        closed = self._spans.closed()  # Every claim about these has been submitted by now.
        with self._lock:
            batch, due_in_s = [check for check in self._waiting if check.users], self._due_in_s()
            if batch and due_in_s > 0:
                return min(due_in_s, _TIDY_S)
            self._waiting, self._positions = [], Counter()
        if batch:
            self._check([claim for check in batch for claim in check.claims])
            for check in batch:
                self._conclude(check)
            self.on_news()
        self._spans.forget(closed)
        return min(due_in_s, _TIDY_S)

    def _check(self, claims: list[Claim]) -> None:
        def check_in() -> None:
            if self._routine.stopped:
                raise Unavailable("the model is closed; connect again")

        before = between_layers.set(check_in)
        try:
            self._products.check([claim for claim in claims if isinstance(claim, ProductClaim)])
            self._experts.check([claim for claim in claims if isinstance(claim, ExpertClaim)])
            self._spans.check([claim for claim in claims if isinstance(claim, SpanClaim)])
        except Exception as cause:
            # Whatever it is, no claim may pass unchecked or stay open. And once a full check has
            # met an outage, each later one would wait as long to fail in the same way.
            if not isinstance(cause, LumabriError | OSError | MemoryError):
                _log.exception("a check met a bug")
            self._spans.close()
            error = Unavailable(f"a check could not be finished: {cause}")
            for claim in (claim for claim in claims if claim.is_open):
                claim.error = cause if isinstance(cause, LumabriError) else error
        finally:
            between_layers.reset(before)

    def _conclude(self, check: Check) -> None:
        for claim in check.claims:
            # A sample that failed without meeting a disagreement has merely not been made.
            is_unmade = check.is_sample and claim.error and not isinstance(claim.error, Unsettled)
            if claim.finding is Finding.SKIPPED or is_unmade:
                self._tally.add(audits_skipped=1, rows_unchecked=claim.rows)
            elif claim.finding is Finding.RIGHT:
                self._tally.add(audits=1, rows_checked=claim.rows)
            elif claim.finding is Finding.WRONG:
                check.liar = claim.contact
            else:
                check.error = claim.error or Unavailable("a check was left unfinished")
        check.claims, check.is_done = [], True
