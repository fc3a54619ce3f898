"""The Layers seam, over a swarm: each layer runs on a span's holder or here, as the route says."""

import logging
import secrets
import time
from collections.abc import Sequence
from contextlib import suppress

from lumabri.engine.pack import Pack
from lumabri.engine.seams import Carry, Experts, Feed
from lumabri.errors import Unavailable
from lumabri.machine import spare_ram_bytes
from lumabri.settings import Settings
from lumabri.swarm.experts.remote_experts import REPAIR_S
from lumabri.swarm.peers.audits import Audits
from lumabri.swarm.peers.costs import await_audits
from lumabri.swarm.peers.replica import Status
from lumabri.swarm.peers.table import ReplicaTable
from lumabri.swarm.spans.local_stage import LocalStage
from lumabri.swarm.spans.pipeline import Piece, Stage, Track, advance
from lumabri.swarm.spans.plan import ALONE, Leg, Route, fetch_s, fits, plan, worth_moving
from lumabri.swarm.spans.span import Lost, Span
from lumabri.swarm.spans.span_audits import Court, Shadow
from lumabri.swarm.spans.survey import Survey
from lumabri.swarm.spans.tape import Tape, end_to_end, part
from lumabri.telemetry import Tally

_log = logging.getLogger(__name__)

REVIEW_S = 1.0

_SECRET = secrets.SystemRandom()  # a holder that could predict the audits could lie between them


class RoutedState(Track):
    """A `State`. Whether it is audited is drawn once, and no peer can tell."""

    def __init__(self, audit_percent: float) -> None:
        super().__init__({0: Tape()})
        self.audited = _SECRET.random() * 100 < audit_percent
        self._audit_percent = audit_percent
        self._shadows: dict[Stage, Shadow] = {}

    @property
    def length(self) -> int:
        return self.tapes[0].end

    def fork(self, length: int) -> "RoutedState":
        twin = RoutedState(self._audit_percent)
        twin.tapes = {layer: tape.cut(length) for layer, tape in self.tapes.items()}
        twin.states = {stage: state.fork(length) for stage, state in self.states.items()}
        return twin

    def audit(self, piece: Piece, court: Court) -> None:
        if piece.stage not in self._shadows:
            self._shadows[piece.stage] = Shadow(piece.stage.leg, court)
        self._shadows[piece.stage].submit(piece)

    def follow(self, stages: Sequence[Stage]) -> None:
        super().follow(stages)
        for stale in self._shadows.keys() - stages:
            self._shadows.pop(stale).close()

    def close(self) -> None:
        super().close()
        while self._shadows:
            self._shadows.popitem()[1].close()


class RoutedLayers:
    """Layers that run here use `experts`, whose `mode` is that of `--experts`.

    `local` settles failed audits.
    """

    def __init__(
        self,
        pack: Pack,
        table: ReplicaTable,
        experts: Experts,
        local: Experts,
        settings: Settings,
        tally: Tally,
        *,
        mode: str,
        always: bool,
    ) -> None:
        self._pack, self._table, self._tally = pack, table, tally
        self._local, self._experts = local, experts
        self._audit_percent, self._audits = settings.verify, Audits()
        self._survey = Survey(pack, table, mode, spare_ram_bytes(settings), always=always)
        self._court = Court(pack, table, self._survey, local, self._audits, tally)
        self._layers = range(pack.layer_count)
        self._stages: list[Stage] = []
        # Planning before a distant holder has answered would fetch dense weights for nothing.
        table.wait(lambda: table.is_measured() or (not always and self._has_peer()), REPAIR_S)
        self._take(self._plan(self._layers))
        if always and not any(leg.remote for leg in self.route):
            _log.warning("no peer runs whole layers yet, so they run here until one does")

    @property
    def route(self) -> Route:
        return tuple(stage.leg for stage in self._stages)

    def open(self) -> RoutedState:
        return RoutedState(self._audit_percent)

    def run(self, carry: Carry, feeds: Sequence[Feed]) -> Carry:
        self._audits.halt_if_disputed()
        states, row, exit = [], 0, self._layers.stop
        for state, rows in feeds:
            assert isinstance(state, RoutedState)
            state.tapes[exit] = Tape(state.length, state.length)
            state.tapes[0] = state.tapes[0].extended(part(carry, row, row + rows))
            states.append(state)
            row += rows
        barred = (leg.remote and self._table.replicas[leg.place].barred for leg in self.route)
        if time.monotonic() > self._review_at or any(barred):
            self._review(sum(state.length - rows for state, rows in feeds))
        while lost := self._attempt(states):
            self._fail_over(lost)
        if self._audit_percent == 100:  # then no unchecked result is ever used
            await_audits(self._tally, self._audits)
        tapes = [state.tapes.pop(exit) for state in states]
        return end_to_end([tape.read(tape.first, tape.end) for tape in tapes])

    def confirm(self) -> None:
        try:
            self._audits.confirm()
        finally:
            self._experts.confirm()

    def close(self) -> None:
        """Close the table first, which ends the audits in flight."""
        for stage in self._stages:
            stage.close()
        self._audits.close()

    def _has_peer(self) -> bool:
        return any(replica.status is Status.READY for replica in self._table.replicas.values())

    def _attempt(self, states: Sequence[RoutedState]) -> Lost | None:
        try:
            for piece in advance(self._stages, states, self._tally):
                state = piece.track
                if piece.stage.leg.remote and isinstance(state, RoutedState) and state.audited:
                    state.audit(piece, self._court)
        except Lost as lost:
            return lost
        return None

    def _fail_over(self, lost: Lost) -> None:
        """Only the lost leg is planned again, so the other holders keep their states."""
        self._audits.halt_if_disputed()  # the holder may have been cut off for lying
        self._tally.add(failovers=1)
        layers = lost.leg.layers
        _log.warning("%s; moving layers %d-%d", lost, layers[0], layers[-1])
        rest = tuple(leg for leg in self.route if leg != lost.leg)
        began = time.monotonic()
        route = rest + self._plan(layers, rest, lost.leg.place if lost.cut_off else None)
        self._tally.add(round_trip_s=time.monotonic() - began)  # any wait for a holder
        self._take(route, lost.leg)

    def _review(self, rows: int) -> None:
        self._review_at = time.monotonic() + REVIEW_S
        terrain = self._survey.terrain(self.route)
        best = plan(terrain, self._layers)
        if best and best != self.route and worth_moving(terrain, self.route, best, rows):
            with suppress(Unavailable):  # dense weights that cannot be fetched just now
                self._take(best)

    def _plan(self, layers: range, rest: Route = (), cut_off: str | None = None) -> Route:
        """Dense weights that do not fit here are worth a wait for any holder to turn up.

        A holder that was `cut_off` is worth as long as it would take to fetch its layers.
        """
        began = time.monotonic()
        while True:
            terrain = self._survey.terrain(rest)
            route = plan(terrain, layers, rest)
            assert route  # any layer can run here
            awaited = self._survey.awaited(terrain, route)
            if awaited and not fits(terrain, rest + route):
                patience_s = REPAIR_S
            else:
                patience_s = min(fetch_s(terrain, route), REPAIR_S) if cut_off in awaited else 0
            if time.monotonic() - began >= patience_s:
                return route
            time.sleep(0.1)

    def _take(self, route: Route, lost: Leg | None = None) -> None:
        """If fetching fails, the old route stands, and a lost leg of it will be lost again."""
        kept = {stage.leg: stage for stage in self._stages if stage.leg != lost}
        local_first = sorted(route, key=lambda leg: leg.remote)
        stages = [kept.get(leg) or self._stage(leg) for leg in local_first]
        stages.sort(key=lambda stage: stage.leg.layers.start)
        for stage in set(self._stages).difference(stages):
            stage.close()
        self._stages, self._review_at = stages, time.monotonic() + REVIEW_S

    def _stage(self, leg: Leg) -> Stage:
        if leg.remote:
            return Span(leg, self._pack, self._table, self._survey)
        experts = self._local if leg.place == ALONE else self._experts
        return LocalStage(leg, self._pack, experts, self._survey, self._tally)
