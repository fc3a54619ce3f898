"""Checks claims about experts: one call repeats all that a peer said of one layer."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from lumabri.engine.seams import ExpertCall, Sums
from lumabri.errors import BadInput, LumabriError
from lumabri.swarm.calls.demands import ExpertDemand
from lumabri.swarm.calls.shares import ShareAnswer, add_up
from lumabri.swarm.calls.verification import ExpertClaim
from lumabri.swarm.checks.checkers import Checkers
from lumabri.swarm.checks.second_opinion import NoChecker, SecondOpinion
from lumabri.swarm.peers.claims import Finding, Scrutiny, Unsettled
from lumabri.swarm.spans.routing import RoutePlanner
from lumabri.tracker.holdings import Service

_ROWS_PER_CALL = 512
_CALLS_IN_FLIGHT = 8


class _Repeat(NamedTuple):
    """Some claims of one peer about one layer, on their way to be computed again."""

    claims: list[ExpertClaim]
    calls: list[ExpertCall]  # There is one for each claim.
    sums: Callable[[], Sums]  # They are of all the calls, end to end.
    answers: list[
        ShareAnswer[ExpertDemand]
    ]  # These are the parts of the sums that came from peers.


class ExpertChecks:
    def __init__(self, routing: RoutePlanner, checkers: Checkers) -> None:
        self._routing, self._checkers = routing, checkers
        self._width = routing.pack.experts.shape.width

    def check(self, claims: Sequence[ExpertClaim]) -> None:
        """Layers go in order, so a peer that lies in all costs a fetch in the first alone."""
        due, repeats = deque(self._groups(claims)), deque[_Repeat]()
        while due or repeats:
            while due and len(repeats) < _CALLS_IN_FLIGHT:
                if group := _still_open(due.popleft()):
                    repeats.append(self._start(group))
            if repeats:
                due.appendleft(self._finish(repeats.popleft()))

    def judge(self, claim: ExpertClaim) -> None:
        """Compute a claim here, from signed weights, and ban its peer if it is wrong."""
        try:
            is_right = claim.agrees_with(
                self._routing.own.experts.start(claim.demand.as_call()[1])()
            )
        except BadInput:  # It has sums for a call that has none.
            is_right = False
        claim.finding = Finding.RIGHT if is_right else Finding.WRONG
        if not is_right:
            self._checkers.convict(claim.contact)

    def _groups(self, claims: Sequence[ExpertClaim]) -> Iterator[list[ExpertClaim]]:
        most_rows = min(_ROWS_PER_CALL, self._routing.executors.codec.max_rows)
        alike = defaultdict(list)
        for claim in sorted(claims, key=lambda claim: claim.demand.whole.layer):
            alike[claim.demand.whole.layer, claim.contact, claim.scrutiny].append(claim)
        for same in alike.values():
            group, rows = list[ExpertClaim](), 0
            for claim in same:
                if group and rows + claim.rows > most_rows:
                    yield group
                    group, rows = [], 0
                group.append(claim)
                rows += claim.rows
            yield group

    def _start(self, claims: list[ExpertClaim]) -> _Repeat:
        first, calls = claims[0], [claim.demand.as_call()[1] for claim in claims]
        fields = zip(*((call.rows, call.experts, call.gates) for call in calls), strict=True)
        answers: list[ShareAnswer[ExpertDemand]] = []
        opinion = SecondOpinion(
            first.contact, first.scrutiny, self._routing, self._checkers, answers.append
        )
        merged = ExpertCall(calls[0].layer, *map(np.concatenate, fields))
        return _Repeat(claims, calls, opinion.start(merged), answers)

    def _finish(self, repeat: _Repeat) -> list[ExpertClaim]:
        """Returns the claims that have to be repeated once more."""
        claims = repeat.claims
        if not _still_open(claims):
            return []
        try:
            self._compare(repeat, repeat.sums())
        except NoChecker:
            for claim in claims:
                claim.finding = Finding.SKIPPED
        except BadInput:  # One of the calls has no sums, and only its own run can show which.
            for claim in claims:
                self.judge(claim)
        except LumabriError as error:
            if claims[0].scrutiny is Scrutiny.FULL and _still_open(claims):
                raise
            for claim in _still_open(claims):
                claim.error = error
        return claims

    def _compare(self, repeat: _Repeat, sums: Sums) -> None:
        disputed, row = [], 0
        for claim, call in zip(repeat.claims, repeat.calls, strict=True):
            rows = slice(row, row + claim.rows)
            if claim.agrees_with(sums[rows]):
                claim.finding = Finding.RIGHT
            else:
                disputed.append((claim, call, rows))
            row = rows.stop
        for claim, call, rows in disputed[:1]:  # The rest fall with the liar, or are repeated.
            try:
                self.judge(claim)
                for answer in repeat.answers:
                    self._judge_checker(answer, call, rows, len(sums))
            except LumabriError as error:
                raise Unsettled(claim.contact, error) from None

    def _judge_checker(
        self, answer: ShareAnswer[ExpertDemand], call: ExpertCall, rows: slice, row_count: int
    ) -> None:
        """Judge what it said of `call`, which is those `rows` of all that it was repeating."""
        demand = ExpertDemand(call, ExpertDemand.of(call).parts & answer.share.demand.parts)
        if demand.parts:
            sums = add_up([(answer.rows, answer.result)], row_count, self._width)[rows]
            share = answer.share._replace(demand=demand)
            said = answer._replace(share=share, result=sums[demand.as_call()[0]])
            self.judge(ExpertClaim.of(said, Scrutiny.FULL))


def _still_open(claims: list[ExpertClaim]) -> list[ExpertClaim]:
    """A liar's word is worth no check."""
    for claim in claims:
        if claim.is_open and claim.contact.is_banned(Service.EXECUTOR):
            claim.finding = Finding.WRONG
    return [claim for claim in claims if claim.is_open]
