"""Turns the work of peers into checks, and notes which positions of which states rest on them."""

import math
import time
from collections.abc import Callable, Mapping

from lumabri.swarm.checks.checker import Check, Checker
from lumabri.swarm.checks.checkers import Checkers
from lumabri.swarm.checks.span_checks import SpanClaim
from lumabri.swarm.crew import Crew
from lumabri.swarm.peers.claims import Claim, Scrutiny, scrutiny_of
from lumabri.swarm.spans.pipeline import Stretch
from lumabri.swarm.spans.plan import Leg
from lumabri.swarm.spans.remote_stage import RemoteStage
from lumabri.swarm.spans.routing import RoutePlanner
from lumabri.swarm.spans.stage import Stage
from lumabri.swarm.spans.track import Track
from lumabri.swarm.state import SwarmState
from lumabri.telemetry import Tally


class Reviewer:
    """For the thread that runs the passes. `verify` is the setting."""

    def __init__(
        self,
        routing: RoutePlanner,
        crew: Crew,
        checkers: Checkers,
        states: Mapping[Track, SwarmState],
        verify: float | None,
        tally: Tally,
    ) -> None:
        self._table, self._states, self._verify, self._tally = routing.table, states, verify, tally
        self._checker = Checker(routing, crew.own_products, checkers, tally)
        self._verification = crew.verification
        self._held_since: float | None = None

    def note_pass(self, wake: Callable[[], None]) -> None:
        self._checker.on_news = wake
        self._count_hold(is_held=False)

    def note_work(self, stage: Stage, stretches: list[Stretch]) -> None:
        """A call to a stage has ended."""
        if isinstance(stage, RemoteStage):
            self._note_span(stage, stretches)
        else:
            users = {self._states[track]: positions for track, positions, _ in stretches}
            self.note_calls(stage.leg, users)

    def note_calls(self, leg: Leg, users: dict[SwarmState, range]) -> None:
        """These positions rest on all that peers have answered since this was last called."""
        claims, trusted = self._verification.take()
        for state, positions in users.items():
            for contact in trusted:
                state.trust(contact, positions.start)
        for scrutiny in {claim.scrutiny for claim in claims}:
            self._submit([claim for claim in claims if claim.scrutiny is scrutiny], leg, users)

    def hurry(self, state: SwarmState, *, is_idle: bool) -> None:
        checks = state.open_checks
        for check in checks[:1]:
            self._checker.hurry(check)
        self._count_hold(is_held=bool(checks) and is_idle)

    def misled(self, tracks: list[Track]) -> list[Track]:
        """Wait for the checks of these tracks, and return those that rest on a lie."""
        states = [self._states[track] for track in tracks]

        def are_checked() -> bool:
            checks = [check for state in states for check in state.open_checks]
            for check in checks:
                self._checker.hurry(check)
            return not checks

        self._table.wait(are_checked, lambda: math.inf)
        return [state.track for state in states if state.review().refuted]

    def close(self) -> None:
        self._checker.close()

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
