"""Running expert calls again, without the peer that is being checked."""

from collections.abc import Callable
from functools import partial

from lumabri.bitset import Bitset
from lumabri.engine.seams import ExpertCall, Sums
from lumabri.swarm.calls.demands import ExpertDemand
from lumabri.swarm.calls.dispatch import Caller, Dispatch
from lumabri.swarm.calls.exec_channel import ExecChannel
from lumabri.swarm.calls.shares import ShareAnswer, add_up, deal, start_in_pieces
from lumabri.swarm.checks.checkers import VOUCHED, Checkers, rank_checker
from lumabri.swarm.peers.claims import Scrutiny
from lumabri.swarm.peers.contact import Contact, Status
from lumabri.swarm.spans.routing import RoutePlanner
from lumabri.telemetry import Tally


class NoChecker(Exception):
    """Nobody is at hand to repeat a sample, which is worth neither a wait nor a download."""


class SecondOpinion:
    """An `Experts`. It tells `witness` of each answer that a peer gives."""

    def __init__(
        self,
        claimant: Contact,
        scrutiny: Scrutiny,
        routing: RoutePlanner,
        checkers: Checkers,
        witness: Callable[[ShareAnswer[ExpertDemand]], None] = lambda answer: None,
    ) -> None:
        self.tally = Tally()  # The reply does not wait for these calls, so they are counted apart.
        self._claimant, self._scrutiny, self._witness = claimant, scrutiny, witness
        self._routing, self._checkers, self._table = routing, checkers, routing.table
        self._layout, self._executors = routing.pack.experts, routing.executors

    def start(self, call: ExpertCall) -> Callable[[], Sums]:
        return start_in_pieces(call, self._executors.codec.max_rows, self._start)

    def close(self) -> None:
        """It owns nothing."""

    def _start(self, demand: ExpertDemand) -> Callable[[], Sums]:
        executors, divider, layer = self._executors, self._routing.divider, demand.whole.layer
        _, unvouched = deal(divider, demand, partial(self._rank, worst=VOUCHED))
        here = Bitset(e for e in unvouched if divider.own.has(self._layout.extent(layer, e)))
        caller = Caller(self._rank, ExecChannel(executors).future, executors, divider, self.tally)
        dispatch = Dispatch(demand, caller)
        dispatch.deal(demand.parts - here)
        return partial(self._finish, dispatch, here)

    def _rank(self, contact: Contact, worst: int | None = None) -> int | None:
        rank = rank_checker(contact, self._claimant, self._scrutiny)
        if rank is None or not contact.status.takes_calls or (worst is not None and rank > worst):
            return None
        return 2 * rank + (contact.status is Status.LATE)

    def _finish(self, dispatch: Dispatch[ExpertDemand], here: Bitset) -> Sums:
        call = dispatch.demand.whole
        dispatch.gather()
        if dispatch.missing:
            self._make_up(dispatch)
        parts = [(answer.rows, answer.result) for answer in dispatch.answers]
        if here := here | dispatch.missing:
            rows, own = ExpertDemand(call, here).as_call()
            parts.append((rows, self._routing.own.experts.start(own)()))
        for answer in dispatch.answers:
            self._witness(answer)
        return add_up(parts, len(call.rows), self._layout.shape.width)

    def _make_up(self, dispatch: Dispatch[ExpertDemand]) -> None:
        """Wait for a checker that is about to come, and then fetch whatever is still missing."""
        if self._scrutiny is Scrutiny.SAMPLE:
            raise NoChecker
        layer = dispatch.demand.whole.layer

        def expected() -> list[Contact]:
            return [
                contact
                for contact, held in self._table.offers(layer)
                if held & dispatch.missing and contact not in dispatch.rejections
                if contact.is_expected
                and rank_checker(contact, self._claimant, self._scrutiny) is not None
            ]

        def attempt() -> bool:
            if any(contact.is_ready for contact in expected()):
                dispatch.retry()
                dispatch.gather()
            return not dispatch.missing

        self._checkers.await_one(expected, attempt)
        extents = (self._layout.extent(layer, expert) for expert in dispatch.missing)
        self._checkers.fetch(extents, self._claimant)
