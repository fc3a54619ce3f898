"""The Layers seam, over a swarm: each layer runs where the route says, and peers are checked."""

import logging
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

from lumabri.engine.dense import multiplying_on
from lumabri.engine.seams import Carry, Feed, PendingPass, Review, State, between_layers
from lumabri.errors import BadInput, Unavailable
from lumabri.kernels import Floats
from lumabri.swarm.checks.checkers import Checkers
from lumabri.swarm.crew import Crew
from lumabri.swarm.passes import Pass
from lumabri.swarm.reviewer import Reviewer
from lumabri.swarm.spans.pipeline import Pipeline
from lumabri.swarm.spans.plan import HERE, Leg, Route
from lumabri.swarm.spans.remote_stage import Lied, Lost
from lumabri.swarm.spans.routing import RoutePlanner
from lumabri.swarm.spans.tape import row_count
from lumabri.swarm.spans.track import Track
from lumabri.swarm.state import SwarmState
from lumabri.telemetry import Tally

_log = logging.getLogger(__name__)

REPLAN_S = 1.0


class SwarmLayers:
    """The `crew` works for the head, and for layers that run `HERE`. `verify` is the setting."""

    def __init__(
        self, routing: RoutePlanner, crew: Crew, verify: float | None, tally: Tally
    ) -> None:
        self._routing, self._crew, self._tally = routing, crew, tally
        self._checkers = Checkers(routing, verify, tally)
        self._pipeline = Pipeline([], tally, forwards=True)
        self._states: dict[Track, SwarmState] = {}
        self._passes: list[Pass] = []
        self._busy_rows = 0  # A move would replay about this many.
        self._next_route: Route | None = None
        self._replan_at = 0.0
        route = routing.first_route()
        self._checkers.require(route)
        self._take(route)
        self._reviewer = Reviewer(routing, crew, self._checkers, self._states, verify, tally)

    @property
    def route(self) -> Route:
        return self._pipeline.route

    @property
    def peers(self) -> int:
        return len(self._pipeline.remote_stages)

    def open(self) -> SwarmState:
        track = Track(self._routing.layers)
        track.follow(self._pipeline.stages)
        return SwarmState(track, self._states)

    def prepare(self) -> bool:
        """A move waits for the passes in flight to end."""
        self._passes = [each for each in self._passes if not all(t.error for t in each.due)]
        peers = [stage.contact for stage in self._pipeline.remote_stages]
        is_unfit = any(contact.barred or contact.spans_backoff.resting for contact in peers)
        if is_unfit or time.monotonic() > self._replan_at:
            self._replan()
        if self._next_route and not self._passes:
            route, self._next_route = self._next_route, None
            with suppress(Unavailable):  # Its dense weights cannot be fetched just now.
                self._take(route)
        return not self._next_route

    def start(self, carry: Carry, feeds: Sequence[Feed], wake: Callable[[], None]) -> PendingPass:
        self._passes.append(started := Pass(carry, feeds))
        self._busy_rows = sum(track.length for track in started.due)
        self._reviewer.note_pass(wake)
        return partial(self._advance, started, wake)

    def run_head(
        self, head: Callable[[Carry], Floats], carry: Carry, firsts: Sequence[tuple[State, int]]
    ) -> Floats:
        last = self._routing.layers.stop
        leg, users = Leg(range(last, last + 1), HERE), dict[SwarmState, range]()
        for state, first in firsts:
            assert isinstance(state, SwarmState)
            users[state] = range(first, first + 1)
        try:
            with (
                self._crew.working(leg.layers, row_count(carry)) as workers,
                multiplying_on(workers.products),
            ):
                return head(carry)
        finally:
            self._reviewer.note_calls(leg, users)

    def review(self, state: State, *, hurry: bool) -> Review:
        assert isinstance(state, SwarmState)
        if hurry:
            self._reviewer.hurry(state, is_idle=not self._passes)
        return state.review()

    def recover(self, state: State) -> None:
        assert isinstance(state, SwarmState)
        state.recover()
        state.track.follow(self._pipeline.stages)

    def close(self) -> None:
        """Close the table of peers first, which ends the checks in flight."""
        self._reviewer.close()
        for state in list(self._states.values()):
            state.close()
        self._pipeline.close()

    # Passes

    def _advance(self, oldest: Pass, wake: Callable[[], None]) -> Carry | None:
        try:
            while not oldest.is_finished:
                if error := next((track.error for track in oldest.due if track.error), None):
                    raise error
                if not oldest.is_worth_finishing:
                    between_layers.get()()
                if not self._step(wake):
                    return None
        except Exception as error:
            for track in oldest.due:
                track.error = track.error or error
            self._end(oldest)
            raise
        self._end(oldest)
        return oldest.take_output(self._routing.pack.family)

    def _end(self, ended: Pass) -> None:
        self._passes = [each for each in self._passes if each is not ended]

    def _step(self, wake: Callable[[], None]) -> bool:
        """Returns false if there is only waiting to do."""
        tracks = list(dict.fromkeys(track for each in self._passes for track in each.due))
        try:
            if done := self._pipeline.step(tracks, wake):
                self._reviewer.note_work(*done)
        except Lost as lost:
            self._fail_over(lost, [track for track in tracks if not track.error])
            return True
        return done is not None

    # Routes

    def _replan(self) -> None:
        self._next_route = self._routing.better_route(self.route, self._busy_rows)
        self._crew.refresh(self._routing.estimator.last_calls)
        if self._next_route:
            try:
                self._checkers.require(self._next_route)
            except Unavailable:
                self._next_route = None
        if not self._next_route:
            self._checkers.require(self.route)
        self._replan_at = time.monotonic() + REPLAN_S

    def _fail_over(self, lost: Lost, tracks: list[Track]) -> None:
        if isinstance(lost, Lied):
            self._checkers.convict(lost.contact)
            if lost.leg not in self.route:  # What it forwarded has outlasted its place.
                return
        elif isinstance(lost.cause, BadInput) and (misled := self._reviewer.misled(tracks)):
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

    def _take(self, route: Route, without: Leg | None = None) -> None:
        """If fetching fails, the old route stands, and a lost leg of it will be lost again."""
        kept = [stage for stage in self._pipeline.stages if stage.leg != without]
        self._pipeline.replace(self._routing.stages(route, self._crew.working, self._tally, kept))
        for track in self._states:
            if not track.error:
                track.follow(self._pipeline.stages)
        self._next_route = None
        self._replan_at = time.monotonic() + REPLAN_S
