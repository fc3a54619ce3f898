"""Moves tracks through a row of stages. Peers all work at once, and while this machine does."""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from lumabri.engine.seams import Feed
from lumabri.limits import MAX_SPAN_FEEDS
from lumabri.swarm.peers.costs import charge
from lumabri.swarm.spans.plan import Route
from lumabri.swarm.spans.remote_stage import Lost
from lumabri.swarm.spans.stage import Stage, StageOutput
from lumabri.swarm.spans.tape import Tape, end_to_end, part
from lumabri.swarm.spans.track import Track
from lumabri.telemetry import Tally

PIPELINE_ROWS = 64
"""The rows in a call when several peers can work at once. Fewer would reread more weights."""


class Stretch(NamedTuple):
    """What one call did for one track."""

    track: Track
    positions: range
    fresh: Tape | None  # These rows went on. There are none in a replay for the state's sake.


class _Call(NamedTuple):
    positions: dict[Track, range]
    output: Callable[[], StageOutput | None]
    sent_at: float


class Pipeline:
    """It owns its stages. One thread at a time uses it."""

    def __init__(self, stages: Sequence[Stage], tally: Tally) -> None:
        self.stages = list(stages)
        self._tally = tally
        self._calls: dict[Stage, _Call] = {}  # These are in flight to peers.
        self._accounted_until = 0.0

    @property
    def route(self) -> Route:
        return tuple(stage.leg for stage in self.stages)

    def replace(self, stages: Sequence[Stage]) -> None:
        """Every track must then `follow` the new stages."""
        for stale in set(self.stages).difference(stages):
            self._calls.pop(stale, None)
            stale.close()
        self.stages = list(stages)

    def close(self) -> None:
        self.replace([])

    def step(
        self, tracks: Sequence[Track], wake: Callable[[], None]
    ) -> tuple[Stage, list[Stretch]] | None:
        """End one call, and say what it did. Returns None if there is only waiting to do.

        If a call fails here, its tracks get the error. If a peer fails, this raises `Lost`; the
        tapes keep the progress made, so go on with other stages.
        """
        for stage in self.stages:
            is_free = stage.leg.remote and stage not in self._calls
            if is_free and (call := self._start(stage, tracks, wake)):
                self._calls[stage] = call
        for stage, call in self._calls.items():
            if output := self._poll(stage, call):
                return stage, _record(stage, call, output)
        for stage in reversed(self.stages):
            if not stage.leg.remote and (call := self._start(stage, tracks, wake)):
                return stage, _record(stage, call, self._run_here(call))
        return None

    def _start(
        self, stage: Stage, tracks: Sequence[Track], wake: Callable[[], None]
    ) -> _Call | None:
        """Feed the stage what it has yet to see, as far as that fits in one call."""
        entry, room, positions = stage.leg.layers.start, self._room(stage), dict[Track, range]()
        for track in (track for track in tracks if not track.error):
            due = range(track.states[stage].length, track.tapes[entry].end)[:room]
            # A stage that is behind catches up only when a new row needs it. So no call outlives
            # its track's passes, and a rewind never meets one in flight.
            if due and track.awaits(stage) and len(positions) < MAX_SPAN_FEEDS:
                positions[track] = due
                room -= len(due)
        if not positions:
            return None
        rows = [track.tapes[entry].read(due.start, due.stop) for track, due in positions.items()]
        feeds = [Feed(track.states[stage], len(due)) for track, due in positions.items()]
        sent_at = time.monotonic()
        return _Call(positions, stage.start(end_to_end(rows), feeds, wake), sent_at)

    def _room(self, stage: Stage) -> int:
        peers = sum(each.leg.remote for each in self.stages)
        is_pipelined = peers > 1 and not any(each.streams for each in self.stages)
        return min(stage.max_rows, PIPELINE_ROWS) if is_pipelined else stage.max_rows

    def _poll(self, stage: Stage, call: _Call) -> StageOutput | None:
        try:
            output = call.output()
        except Lost:
            self._end(stage, StageOutput(None))  # The wait is charged even if the peer then fails.
            raise
        if output:
            self._end(stage, output)
        return output

    def _end(self, stage: Stage, output: StageOutput) -> None:
        """Time in which calls overlapped, or in which this machine worked, is not charged again."""
        call, timings = self._calls.pop(stage), [output.timing] if output.timing else []
        rows, blocked_at = sum(map(len, call.positions.values())), self._accounted_until
        charge(self._tally, rows, timings, call.sent_at, max(blocked_at, call.sent_at))
        self._accounted_until = time.monotonic()

    def _run_here(self, call: _Call) -> StageOutput:
        try:
            return call.output() or StageOutput(None)
        except Exception as error:
            for track in call.positions:
                track.error = error
            return StageOutput(None)
        finally:
            self._accounted_until = time.monotonic()


def _record(stage: Stage, call: _Call, output: StageOutput) -> list[Stretch]:
    entry, exit, row, stretches = stage.leg.layers.start, stage.leg.layers.stop, 0, []
    for track, due in call.positions.items():
        fresh = None
        if output.carry and not track.error:
            if (end := track.tapes[exit].end) < due.stop:
                rows = part(output.carry, row + end - due.start, row + len(due))
                track.tapes[exit] = track.tapes[exit].extended(rows)
                fresh = Tape(end, end).extended(rows) if stage.leg.remote else None
            if not stage.leg.remote:
                track.tapes[entry] = track.tapes[entry].since(due.stop)
        stretches.append(Stretch(track, due, fresh))
        row += len(due)
    return stretches
