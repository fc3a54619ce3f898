"""The Layers seam, over a swarm: each layer runs where the route says, and peers are checked."""

import logging
import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from lumabri.engine.seams import (
    Carry,
    Experts,
    Feed,
    PendingPass,
    Review,
    State,
    between_layers,
)
from lumabri.errors import BadInput, Unavailable
from lumabri.swarm.checks.checker import Check, Checker
from lumabri.swarm.checks.checkers import Checkers
from lumabri.swarm.checks.span_checks import SpanClaim
from lumabri.swarm.experts.remote_experts import RemoteExperts
from lumabri.swarm.peers.claims import Claim, Scrutiny, scrutiny_of
from lumabri.swarm.spans.pipeline import Pipeline, Stretch
from lumabri.swarm.spans.plan import Leg, Route
from lumabri.swarm.spans.remote_stage import Lost, RemoteStage
from lumabri.swarm.spans.routing import RoutePlanner
from lumabri.swarm.spans.tape import end_to_end, part
from lumabri.swarm.spans.track import Track
from lumabri.swarm.state import SwarmState
from lumabri.telemetry import Tally

_log = logging.getLogger(__name__)

REPLAN_S = 1.0

_Pass = dict[Track, range]


def _is_worth_finishing(track: Track, due: range) -> bool:
    """A peer's windows and recurrences cannot take rows back, so leaving a pass costs a replay.

    That is no loss if the pass is all that the track has, or if a replay is under way already.
    """
    is_replaying = any(state.length < due.start for state in track.states.values())
    return track.length > len(due) and not is_replaying


class SwarmLayers:
    """Layers that run `HERE` use `experts`. `verify` is the setting."""

    def __init__(
        self, routing: RoutePlanner, experts: Experts, verify: float | None, tally: Tally
    ) -> None:
        self._routing, self._experts, self._verify, self._tally = routing, experts, verify, tally
        self._checkers = Checkers(routing, verify, tally)
        self._pipeline = Pipeline([], tally)
        self._states: dict[Track, SwarmState] = {}
        self._passes: list[_Pass] = []
        self._busy_rows = 0  # A move would replay about this many.
        self._held_since: float | None = None
        self._next_route: Route | None = None
        self._replan_at = 0.0
        route = routing.first_route()
        self._checkers.require(route)
        self._take(route)
        self._checker = Checker(routing, self._checkers, tally)

    @property
    def route(self) -> Route:
        return self._pipeline.route

    def open(self) -> SwarmState:
        track = Track(self._routing.layers)
        track.follow(self._pipeline.stages)
        return SwarmState(track, self._states)

    def prepare(self) -> bool:
        """Each peer on the route is worth one pass in flight. A move waits for them to end."""
        self._passes = [each for each in self._passes if not all(track.error for track in each)]
        peers = [stage.contact for stage in self._pipeline.stages if isinstance(stage, RemoteStage)]
        is_unfit = any(contact.barred or contact.spans_backoff.resting for contact in peers)
        if is_unfit or time.monotonic() > self._replan_at:
            self._replan()
        if self._next_route and not self._passes:
            route, self._next_route = self._next_route, None
            with suppress(Unavailable):  # Its dense weights cannot be fetched just now.
                self._take(route)
        return not self._next_route and len(self._passes) < max(1, len(peers))

    def start(self, carry: Carry, feeds: Sequence[Feed], wake: Callable[[], None]) -> PendingPass:
        positions, row = _Pass(), 0
        for state, rows in feeds:
            assert isinstance(state, SwarmState)
            positions[state.track] = state.track.feed(part(carry, row, row + rows))
            row += rows
        self._passes.append(positions)
        self._busy_rows = sum(track.length for track in positions)
        self._checker.on_news = wake
        self._count_hold(is_held=False)
        return partial(self._advance, positions, wake)

    def review(self, state: State, *, hurry: bool) -> Review:
        assert isinstance(state, SwarmState)
        if hurry:
            checks = state.open_checks
            for check in checks[:1]:
                self._checker.hurry(check)
            self._count_hold(is_held=bool(checks) and not self._passes)
        return state.review()

    def recover(self, state: State) -> None:
        assert isinstance(state, SwarmState)
        state.recover()
        state.track.follow(self._pipeline.stages)

    def close(self) -> None:
        """Close the table of peers first, which ends the checks in flight."""
        self._checker.close()
        for state in list(self._states.values()):
            state.close()
        self._pipeline.close()

    # Passes

    def _advance(self, positions: _Pass, wake: Callable[[], None]) -> Carry | None:
        try:
            while any(track.finished < due.stop for track, due in positions.items()):
                if error := next((track.error for track in positions if track.error), None):
                    raise error
                if not any(_is_worth_finishing(*feed) for feed in positions.items()):
                    between_layers.get()()
                if not self._step(wake):
                    return None
        except Exception as error:
            for track in positions:
                track.error = track.error or error
            self._end(positions)
            raise
        self._end(positions)
        return end_to_end([track.take_output(due) for track, due in positions.items()])

    def _end(self, positions: _Pass) -> None:
        self._passes = [each for each in self._passes if each is not positions]

    def _step(self, wake: Callable[[], None]) -> bool:
        """Returns false if there is only waiting to do."""
        tracks = list(dict.fromkeys(track for each in self._passes for track in each))
        try:
            if not (done := self._pipeline.step(tracks, wake)):
                return False
        except Lost as lost:
            self._fail_over(lost, [track for track in tracks if not track.error])
            return True
        stage, stretches = done
        if isinstance(stage, RemoteStage):
            self._note_span(stage, stretches)
        elif isinstance(self._experts, RemoteExperts):
            self._note_experts(stage.leg, self._experts, stretches)
        return True

    # Claims

    def _note_span(self, stage: RemoteStage, stretches: list[Stretch]) -> None:
        for track, _, fresh in stretches:
            if not fresh:
                continue
            state, rows = self._states[track], fresh.end - fresh.first
            scrutiny = scrutiny_of(stage.contact, self._verify, state.lot)
            if scrutiny is not Scrutiny.FULL:
                state.trust(stage.contact, fresh.first)
            if scrutiny is Scrutiny.NONE:
                self._tally.add(rows_unchecked=rows)
                continue
            claim = SpanClaim(
                contact=stage.contact,
                scrutiny=scrutiny,
                rows=rows,
                stage=stage,
                branch=state.branch,
                inputs=track.tapes[stage.leg.layers.start].cut(fresh.end),
                outputs=fresh,
            )
            self._submit([claim], stage.leg, {state: range(fresh.first, fresh.end)})

    def _note_experts(self, leg: Leg, experts: RemoteExperts, stretches: list[Stretch]) -> None:
        claims, trusted = experts.verification.take()
        users = {self._states[track]: positions for track, positions, _ in stretches}
        for state, positions in users.items():
            for contact in trusted:
                state.trust(contact, positions.start)
        for scrutiny in {claim.scrutiny for claim in claims}:
            self._submit([claim for claim in claims if claim.scrutiny is scrutiny], leg, users)

    def _submit(self, claims: list[Claim], leg: Leg, users: dict[SwarmState, range]) -> None:
        check = Check(claims, is_sample=claims[0].scrutiny is Scrutiny.SAMPLE)
        for state, positions in users.items():
            state.depend_on(check, positions.start)
        self._checker.submit(check, leg, sum(map(len, users.values())))

    def _count_hold(self, *, is_held: bool) -> None:
        """Count the time in which nothing is computed, because replies wait for their checks."""
        now = time.monotonic()
        if self._held_since:
            self._tally.add(audit_wait_s=now - self._held_since)
        self._held_since = now if is_held else None

    # Routes

    def _replan(self) -> None:
        self._next_route = self._routing.better_route(self.route, self._busy_rows)
        if self._next_route:
            try:
                self._checkers.require(self._next_route)
            except Unavailable:
                self._next_route = None
        if not self._next_route:
            self._checkers.require(self.route)
        self._replan_at = time.monotonic() + REPLAN_S

    def _fail_over(self, lost: Lost, tracks: list[Track]) -> None:
        if isinstance(lost.cause, BadInput) and (misled := self._misled(tracks)):
            for track in misled:  # The peer was right to reject what a liar had made of these.
                track.error = lost.cause
            return
        layers, began = lost.leg.layers, time.monotonic()
        if not (lost.contact.barred or self._routing.table.closed):
            lost.blame()
            self._tally.add(failovers=1)
            _log.warning("%s; moving layers %d-%d", lost, layers[0], layers[-1])
        route = self._routing.route_around(lost, self.route)
        self._tally.add(round_trip_s=time.monotonic() - began)  # This is any wait for a peer.
        self._take(route, without=lost.leg)
        self._checkers.require(route)

    def _misled(self, tracks: list[Track]) -> list[Track]:
        """Wait for the checks of these tracks, and return those that rest on a lie."""
        states = [self._states[track] for track in tracks]

        def are_checked() -> bool:
            checks = [check for state in states for check in state.open_checks]
            for check in checks:
                self._checker.hurry(check)
            return not checks

        self._routing.table.wait(are_checked, lambda: math.inf)
        return [state.track for state in states if state.review().refuted]

    def _take(self, route: Route, without: Leg | None = None) -> None:
        """If fetching fails, the old route stands, and a lost leg of it will be lost again."""
        kept = [stage for stage in self._pipeline.stages if stage.leg != without]
        self._pipeline.replace(self._routing.stages(route, self._experts, self._tally, kept))
        for track in self._states:
            if not track.error:
                track.follow(self._pipeline.stages)
        self._next_route = None
        self._replan_at = time.monotonic() + REPLAN_S
