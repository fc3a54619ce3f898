"""Checks claims about spans, by following each conversation on other stages."""

from collections import defaultdict
from collections.abc import Sequence, Set
from dataclasses import dataclass, field
from typing import NamedTuple

from lumabri.errors import BadInput, LumabriError
from lumabri.swarm.checks.checkers import INDEPENDENT, VOUCHED, Checkers, rank_checker
from lumabri.swarm.checks.disputes import Dispute, agree
from lumabri.swarm.checks.expert_checks import ExpertChecks
from lumabri.swarm.checks.second_opinion import NoChecker, SecondOpinion
from lumabri.swarm.peers.backoff import Fault
from lumabri.swarm.peers.claims import Claim, Finding, Scrutiny, Unsettled
from lumabri.swarm.peers.contact import Contact
from lumabri.swarm.peers.standing import Standing
from lumabri.swarm.spans.pipeline import Pipeline
from lumabri.swarm.spans.plan import ALONE, HERE, Estimates, Place, Route, plan
from lumabri.swarm.spans.remote_stage import Lost, RemoteStage
from lumabri.swarm.spans.replay import Replay, replay
from lumabri.swarm.spans.routing import RoutePlanner
from lumabri.swarm.spans.tape import Tape
from lumabri.swarm.spans.track import Track
from lumabri.tracker.holdings import Service

_FETCHED = INDEPENDENT + 1  # This ranks a route that needs dense weights here.
_MAX_ATTEMPTS = 8


@dataclass(eq=False)
class Branch:
    """Stands for one state of the chatter's. Its forks have the same `root`."""

    root: object = field(default_factory=object)
    is_closed: bool = False


@dataclass(eq=False, kw_only=True)
class SpanClaim(Claim):
    """`stage` turns `inputs`, which start at the first position, into `outputs` at the end."""

    stage: RemoteStage
    branch: Branch
    inputs: Tape
    outputs: Tape


class _Run(NamedTuple):
    """Consecutive claims about one branch, as one."""

    claims: list[SpanClaim]
    inputs: Tape
    outputs: Tape


class _Follower:
    """The stages that repeat the work of one span, and how far they have seen each branch."""

    def __init__(self, pipeline: Pipeline, rank: int, layers: range) -> None:
        self.route, self.rank = pipeline.route, rank
        self._pipeline, self._layers = pipeline, layers
        self._seen: dict[Branch, tuple[Track, Tape]] = {}

    def repeat(self, runs: Sequence[_Run]) -> list[Tape]:
        replays = [Replay(self._track(run), run.inputs, run.outputs.first) for run in runs]
        return replay(self._pipeline, replays)

    @property
    def closed_branches(self) -> list[Branch]:
        return [branch for branch in self._seen if branch.is_closed]

    def forget(self, branches: Set[object]) -> None:
        for branch in [branch for branch in self._seen if branch in branches]:
            self._seen.pop(branch)[0].close()

    def close(self) -> None:
        while self._seen:
            self._seen.popitem()[1][0].close()
        self._pipeline.close()

    def _track(self, run: _Run) -> Track:
        """One that has seen as much of the run's inputs as any with its root has."""
        branch = run.claims[0].branch
        if branch in self._seen:
            track, seen = self._seen[branch]
            track.rewind(seen.agrees_until(run.inputs))
        else:
            track = Track(self._layers)
            kin = (pair for other, pair in self._seen.items() if other.root is branch.root)
            shared = {source: seen.agrees_until(run.inputs) for source, seen in kin}
            if source := max(shared, key=shared.__getitem__, default=None):
                track = source.fork(min(shared[source], run.outputs.first))
            track.follow(self._pipeline.stages)
        self._seen[branch] = track, run.inputs
        return track


class SpanChecks:
    def __init__(
        self, routing: RoutePlanner, checkers: Checkers, expert_checks: ExpertChecks
    ) -> None:
        self._routing, self._checkers, self._expert_checks = routing, checkers, expert_checks
        self._followers: dict[RemoteStage, _Follower] = {}

    def check(self, claims: Sequence[SpanClaim]) -> None:
        alike = defaultdict(list)
        for claim in sorted(claims, key=lambda claim: claim.stage.leg.layers.start):
            alike[claim.stage, claim.scrutiny].append(claim)
        for (stage, scrutiny), same in alike.items():
            try:
                self._check_span(stage, scrutiny, _runs(same))
            except NoChecker:
                _find(same, Finding.SKIPPED)
            except LumabriError as error:
                self._dismiss(stage)
                if scrutiny is Scrutiny.FULL:
                    raise
                for claim in (claim for claim in same if claim.is_open):
                    claim.error = error

    def closed(self) -> set[object]:
        """The stages and branches that are followed here, and that the chatter has let go of."""
        branches = (branch for each in self._followers.values() for branch in each.closed_branches)
        return {*branches, *(stage for stage in self._followers if stage.is_closed)}

    def forget(self, closed: Set[object]) -> None:
        for stage, follower in list(self._followers.items()):
            follower.forget(closed)
            if stage in closed:
                self._dismiss(stage)

    def close(self) -> None:
        for stage in list(self._followers):
            self._dismiss(stage)

    def _check_span(self, stage: RemoteStage, scrutiny: Scrutiny, runs: list[_Run]) -> None:
        claimant, claims = stage.contact, [claim for run in runs for claim in run.claims]
        attempts = 0
        while runs := [run for run in runs if run.claims[0].is_open]:
            if claimant.is_banned(Service.EXECUTOR):
                return _find(claims, Finding.WRONG)
            if attempts == _MAX_ATTEMPTS:
                raise Unsettled(claimant, "one checker after another failed")
            follower = self._follower(stage, scrutiny)
            try:
                attempts += not self._compare(stage, follower, _one_for_each_branch(runs))
            except Lost as lost:
                attempts += 1
                self._dismiss(stage)
                lost.blame()
                if lost.contact is claimant:
                    return _disown(claimant, claims)
                _doubt_upstream(lost, follower.route, self._routing)
            except BadInput:  # It has outputs for rows that have none.
                self._dismiss(stage)
                return _disown(claimant, claims)
        return None

    def _compare(self, stage: RemoteStage, follower: _Follower, runs: list[_Run]) -> bool:
        """Returns whether they all agreed. Of those that did not, the first is settled."""
        disputed = []
        for run, outputs in zip(runs, follower.repeat(runs), strict=True):
            if agree(run.outputs, outputs):
                _find(run.claims, Finding.RIGHT)
            else:
                disputed.append(run)
        for claims, inputs, outputs in disputed[:1]:
            self._dismiss(stage)
            parts = self._routing, self._checkers, self._expert_checks
            if Dispute(claims[0], stage.leg, outputs, *parts).settle(inputs, follower.route):
                _find(claims, Finding.RIGHT)
        return not disputed

    def _follower(self, stage: RemoteStage, scrutiny: Scrutiny) -> _Follower:
        """The one in use, unless a better kind of checker has turned up."""
        current, routing, layers = self._followers.get(stage), self._routing, stage.leg.layers
        rank, route = self._plan(stage, scrutiny)
        if current and current.rank <= rank:
            return current
        if rank == _FETCHED and scrutiny is Scrutiny.SAMPLE:
            raise NoChecker
        if rank == _FETCHED:
            self._checkers.await_one(
                lambda: self._expected(stage), lambda: self._plan(stage, scrutiny)[0] < _FETCHED
            )
            rank, route = self._plan(stage, scrutiny)
        here = (layer for leg in route if leg.place == HERE for layer in leg.layers)
        self._checkers.fetch(map(routing.pack.dense_extent, here), stage.contact)
        self._dismiss(stage)
        opinion = SecondOpinion(stage.contact, scrutiny, routing, self._checkers)
        pipeline = Pipeline(
            routing.stages(route, routing.relying_on(opinion), opinion.tally), opinion.tally
        )
        self._followers[stage] = _Follower(pipeline, rank, layers)
        return self._followers[stage]

    def _plan(self, stage: RemoteStage, scrutiny: Scrutiny) -> tuple[int, Route]:
        """The quickest route among the best kind of checkers that has one."""
        estimator, layers = self._routing.estimator, stage.leg.layers
        places = {ALONE: estimator.alone(estimator.layers_on_disk())}
        estimates = Estimates(places, [0] * layers.stop, 0)
        for rank in (VOUCHED, INDEPENDENT):
            for contact in self._routing.table.contacts.values():
                is_fit = rank_checker(contact, stage.contact, scrutiny) == rank
                if is_fit and contact.status.takes_calls and (span := estimator.span(contact)):
                    places[contact.id] = span
            if route := plan(estimates, layers):
                return rank, route
        places[HERE] = Place(dict.fromkeys(layers, 1000.0))  # It is so slow as to be used least.
        return _FETCHED, plan(estimates, layers) or ()

    def _expected(self, stage: RemoteStage) -> list[Contact]:
        """The checkers of some of the span's layers that cannot be used now, but soon may be."""
        return [
            contact
            for contact in self._routing.table.contacts.values()
            if rank_checker(contact, stage.contact, Scrutiny.FULL) is not None
            if contact.is_expected
            and any(layer in contact.whole_layers for layer in stage.leg.layers)
            if not contact.status.takes_calls or contact.spans_backoff.resting
            if contact.spans_backoff.fault in (None, Fault.INTERRUPTED)
        ]

    def _dismiss(self, stage: RemoteStage) -> None:
        if follower := self._followers.pop(stage, None):
            follower.close()


def _runs(claims: Sequence[SpanClaim]) -> list[_Run]:
    """Rows that the next claim replaces were a rejected draft, so nothing rests on them.

    Any deeper return starts a new run, since tokens may rest on what was said the first time.
    """
    runs, last = list[_Run](), dict[Branch, int]()
    for claim in claims:
        new, place = claim.outputs, last.get(claim.branch)
        if place is None or not _continues(runs[place].claims[-1].outputs, new):
            last[claim.branch] = len(runs)
            runs.append(_Run([claim], claim.inputs, new))
        else:
            outputs = runs[place].outputs.cut(new.first).extended(new.read(new.first, new.end))
            runs[place] = _Run([*runs[place].claims, claim], claim.inputs, outputs)
    return runs


def _continues(last: Tape, new: Tape) -> bool:
    return last.first < new.first <= last.end


def _one_for_each_branch(runs: list[_Run]) -> list[_Run]:
    return list({run.claims[0].branch: run for run in reversed(runs)}.values())[::-1]


def _find(claims: Sequence[SpanClaim], finding: Finding) -> None:
    for claim in claims:
        if claim.is_open:
            claim.finding = finding


def _disown(claimant: Contact, claims: Sequence[SpanClaim]) -> None:
    """Nothing is proved against the peer, so it is not banned, but its word is not used."""
    claimant.spans_backoff.fail(Fault.REFUSED, f"{claimant.name} did not stand by its work")
    _find(claims, Finding.WRONG)


def _doubt_upstream(lost: Lost, route: Route, routing: RoutePlanner) -> None:
    """A checker that rejects its rows may have been given nonsense by the checker before it."""
    for leg in route if isinstance(lost.cause, BadInput) else ():
        contact = routing.table.contacts.get(leg.place)
        is_before = leg.layers.stop <= lost.leg.layers.start
        if contact and is_before and contact.standing is not Standing.VOUCHED:
            contact.spans_backoff.fail(Fault.REFUSED, str(lost))
