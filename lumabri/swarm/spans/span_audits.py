"""Replays a conversation's spans on other holders, and settles a mismatch here."""

import threading
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple

from lumabri.engine.pack import Pack
from lumabri.engine.seams import Carry, Experts
from lumabri.swarm.experts.verification import agree
from lumabri.swarm.peers.audits import Audits
from lumabri.swarm.peers.table import ReplicaTable
from lumabri.swarm.spans.local_stage import LocalStage
from lumabri.swarm.spans.pipeline import Piece, Stage, Track, advance
from lumabri.swarm.spans.plan import ALONE, Leg, plan
from lumabri.swarm.spans.span import Lost, Span
from lumabri.swarm.spans.survey import Survey
from lumabri.swarm.spans.tape import Tape, end_to_end, row_count
from lumabri.telemetry import Tally


@dataclass(frozen=True)
class Court:
    """What every audit needs. `referee` computes here, from signed weights."""

    pack: Pack
    table: ReplicaTable
    survey: Survey
    referee: Experts
    audits: Audits
    tally: Tally


class _Claim(NamedTuple):
    """A holder's word on what positions `first` to the end of `inputs` become."""

    inputs: Tape
    first: int
    outputs: list[Carry]


class Shadow:
    """Follows one conversation through one span, on other holders and in the background.

    Claims that pile up are checked in one call, so a slow or distant auditor keeps up.
    """

    def __init__(self, leg: Leg, court: Court) -> None:
        self._leg, self._court = leg, court
        self._claims: deque[_Claim | None] = deque()  # None closes it
        self._queue_lock, self._work_lock = threading.Lock(), threading.Lock()
        self._stages: Sequence[Stage] = ()
        self._track = Track({})

    def submit(self, piece: Piece) -> None:
        end = piece.first + row_count(piece.carry)
        inputs = piece.track.tapes[self._leg.layers.start].cut(end)
        self._enqueue(_Claim(inputs, piece.first, [piece.carry]))

    def close(self) -> None:
        """After the claims so far."""
        self._enqueue(None)

    def _enqueue(self, claim: _Claim | None) -> None:
        with self._queue_lock:
            idle = not self._claims
            last = None if idle else self._claims[-1]
            if claim and last and last.inputs.end == claim.first:
                self._claims[-1] = _Claim(claim.inputs, last.first, last.outputs + claim.outputs)
            else:
                self._claims.append(claim)
        if idle:
            given: Future[None] = Future()
            given.set_result(None)
            self._court.audits.start(given, self._drain)

    def _drain(self) -> None:
        with self._work_lock:
            with self._queue_lock:
                claims, self._claims = self._claims, deque()
            for claim in claims:
                if claim:
                    self._audit(claim)
                else:
                    self._dismiss()

    def _audit(self, claim: _Claim) -> None:
        court, layers = self._court, self._leg.layers
        suspect = court.table.replicas[self._leg.place]
        while not (suspect.barred or court.table.closed) and (self._stages or self._appoint()):
            try:
                second = _replay(self._stages, self._track, claim, layers)
            except Lost:
                self._dismiss()
            else:
                if not _same(end_to_end(claim.outputs), second):
                    court.audits.dispute()
                    try:
                        self._judge(claim)
                    finally:
                        self._dismiss()
                return court.tally.add(audits=1)
        return court.tally.add(audits_skipped=1)

    def _appoint(self) -> bool:
        court = self._court
        route = plan(court.survey.peers_only(avoid={self._leg.place}), self._leg.layers)
        self._stages = [Span(leg, court.pack, court.table, court.survey) for leg in route or ()]
        return bool(self._stages)

    def _dismiss(self) -> None:
        self._track.close()
        self._track = Track({})
        for stage in self._stages:
            stage.close()
        self._stages = ()

    def _judge(self, claim: _Claim) -> None:
        """Of several auditors in a row, only the first that strays had the right input."""
        court, legs = self._court, [stage.leg for stage in self._stages]
        referees = [
            LocalStage(Leg(leg.layers, ALONE), court.pack, court.referee, court.survey, Tally())
            for leg in legs
        ]
        with closing(Track({})) as truth:
            outputs = _replay(referees, truth, claim, self._leg.layers)
            liars = [leg for leg in legs if not _same(*_exits(leg, truth, self._track))][:1]
        for referee in referees:
            referee.close()
        if not _same(end_to_end(claim.outputs), outputs):
            liars.append(self._leg)
        for leg in liars:
            court.audits.taint(court.table.ban(leg.place))


def _replay(stages: Sequence[Stage], track: Track, claim: _Claim, layers: range) -> Carry:
    """What `stages` make of the claim's positions."""
    track.rewind(claim.first)
    track.tapes |= {layers.start: claim.inputs, layers.stop: Tape(claim.first, claim.first)}
    for _ in advance(stages, [track], Tally()):
        pass
    return track.tapes[layers.stop].read(claim.first, claim.inputs.end)


def _exits(leg: Leg, *tracks: Track) -> list[Carry]:
    tapes = (track.tapes[leg.layers.stop] for track in tracks)
    return [tape.read(tape.first, tape.end) for tape in tapes]


def _same(one: Carry, other: Carry) -> bool:
    return all(agree(one[name], other[name], exactly=True) for name in one)
