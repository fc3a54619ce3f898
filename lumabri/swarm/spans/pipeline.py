"""Moves tracks through a row of stages. Peers all work at once, and while this machine does."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from lumabri.engine.seams import Carry, Feed
from lumabri.limits import MAX_SPAN_FEEDS
from lumabri.swarm.peers.costs import charge
from lumabri.swarm.spans.local_stage import LocalStage
from lumabri.swarm.spans.plan import Route
from lumabri.swarm.spans.remote_stage import Lost, RemoteStage
from lumabri.swarm.spans.span_call import Answer, SpanCall
from lumabri.swarm.spans.stage import Stage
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


_Positions = dict[Track, range]


class Pipeline:
    """It owns its stages. One thread at a time uses it."""

    def __init__(self, stages: Sequence[Stage], tally: Tally, *, forwards: bool = False) -> None:
        """With `forwards`, a holder sends its output straight to the next if that is quicker."""
        self.stages: list[Stage] = []
        self._tally, self._forwards = tally, forwards
        self._calls: dict[RemoteStage, deque[tuple[SpanCall, _Positions]]] = {}  # Oldest first.
        self._accounted_until = 0.0
        self.replace(stages)

    @property
    def route(self) -> Route:
        return tuple(stage.leg for stage in self.stages)

    @property
    def remote_stages(self) -> list[RemoteStage]:
        return list(self._calls)

    def replace(self, stages: Sequence[Stage]) -> None:
        """Every track must then `follow` the new stages."""
        for stale in set(self.stages).difference(stages):
            self._withdraw_calls(stale)
            stale.close()
        self.stages = list(stages)
        remote = (stage for stage in stages if isinstance(stage, RemoteStage))
        self._calls = {stage: self._calls.get(stage, deque()) for stage in remote}

    def close(self) -> None:
        self.replace([])

    def step(
        self, tracks: Sequence[Track], wake: Callable[[], None]
    ) -> tuple[Stage, list[Stretch]] | None:
        """End one call, and say what it did. Returns None if there is only waiting to do.

        If a call fails here, its tracks get the error. If a peer fails, this raises `Lost`; the
        tapes keep the progress made, so go on with other stages.
        """
        self._drop_stale_calls()
        for stage in self._calls:
            is_free = self._rows_in_flight(stage) < PIPELINE_ROWS
            if is_free and (positions := self._due(stage, tracks)):
                self._send(stage, positions, wake)
        for stage, calls in self._calls.items():
            if calls and (answer := self._poll(calls[0][0])):
                return stage, _record(stage, calls.popleft()[1], answer)
        for stage in self._calls:
            stage.flush()
        for here in reversed(self.stages):
            if isinstance(here, LocalStage) and (positions := self._due(here, tracks)):
                return here, _record(here, positions, self._run_here(here, positions))
        return None

    def _rows_in_flight(self, stage: RemoteStage) -> int:
        return sum(call.rows for call, _ in self._calls[stage])

    def _withdraw_calls(self, stage: Stage) -> None:
        """The calls that they would have been forwarded to go with them."""
        for call, _ in self._calls[stage] if isinstance(stage, RemoteStage) else ():
            call.withdraw()

    def _drop_stale_calls(self) -> None:
        for calls in self._calls.values():
            for call, positions in [each for each in calls if each[0].is_stale]:
                call.ask_to_skip()
                calls.remove((call, positions))

    def _due(self, stage: Stage, tracks: Sequence[Track]) -> _Positions:
        """What the stage has yet to see, as far as that fits in one call."""
        entry, room, positions = stage.leg.layers.start, self._room(stage), _Positions()
        for track in (track for track in tracks if not track.error):
            due = range(track.states[stage].length, track.tapes[entry].end)[:room]
            # A stage that is behind catches up only when a new row needs it.
            if due and track.awaits(stage) and len(positions) < MAX_SPAN_FEEDS:
                positions[track] = due
                room -= len(due)
        return positions

    def _room(self, stage: Stage) -> int:
        is_pipelined = len(self._calls) > 1 and not any(each.streams for each in self.stages)
        return min(stage.max_rows, PIPELINE_ROWS) if is_pipelined else stage.max_rows

    def _send(self, first: RemoteStage, positions: _Positions, wake: Callable[[], None]) -> None:
        """Call a holder, and with it each one after it that the rows can be forwarded to."""
        chain = [
            SpanCall(stage, _feeds(stage, positions)) for stage in self._chain(first, positions)
        ]
        for call, onward in pairwise(chain):
            call.forward_to(onward)
        for call in chain:
            call.send(None if call.source else _inputs(first, positions), wake)
            self._calls[call.stage].append((call, positions))
        rows_sent = len(chain) * chain[0].rows
        self._tally.add(round_trips=1, forwards=len(chain) - 1, rows_sent=rows_sent)

    def _chain(self, first: RemoteStage, positions: _Positions) -> list[RemoteStage]:
        chain, rows = [first], sum(map(len, positions.values()))
        for stage in self.stages[self.stages.index(first) + 1 :] if self._forwards else ():
            if not (isinstance(stage, RemoteStage) and _are_new_and_next(stage, positions)):
                break
            if not stage.takes_from(chain[-1], rows, self._rows_in_flight(stage)):
                break
            chain.append(stage)
        return chain

    def _poll(self, call: SpanCall) -> Answer | None:
        try:
            answer = call.poll()
        except Lost as lost:
            self._charge(call, Answer())  # The wait is charged even if the peer then fails.
            if lost.leg == call.stage.leg:  # Its other calls would only report the same failure.
                self._withdraw_calls(call.stage)
            raise
        if answer:
            self._charge(call, answer)
        return answer

    def _charge(self, call: SpanCall, answer: Answer) -> None:
        """Time in which calls overlapped, or in which this machine worked, is not charged again."""
        blocked_at = max(self._accounted_until, call.sent_at)
        timings = [answer.timing] if answer.timing else []
        charge(self._tally, timings, blocked_at if call.source else call.sent_at, blocked_at)
        self._accounted_until = time.monotonic()

    def _run_here(self, stage: LocalStage, positions: _Positions) -> Answer:
        try:
            feeds = [Feed(*feed) for feed in _feeds(stage, positions)]
            return Answer(stage.run(_inputs(stage, positions), feeds), list(positions.values()))
        except Exception as error:
            for track in positions:
                track.error = error
            return Answer()
        finally:
            self._accounted_until = time.monotonic()


def _are_new_and_next(stage: Stage, positions: _Positions) -> bool:
    """Whether the stage needs these rows next, and its tape does not have them yet.

    Only rows that go onto a tape are checked, and a holder is judged by the rows on its tape. So
    forwarding a replay would let one holder's lie be blamed on the next.
    """
    entry = stage.leg.layers.start
    return all(
        t.tapes[entry].end <= t.states[stage].length == due.start for t, due in positions.items()
    )


def _feeds(stage: Stage, positions: _Positions) -> list[tuple[Any, int]]:
    return [(track.states[stage], len(due)) for track, due in positions.items()]


def _inputs(stage: Stage, positions: _Positions) -> Carry:
    entry = stage.leg.layers.start
    return end_to_end([t.tapes[entry].read(due.start, due.stop) for t, due in positions.items()])


def _record(stage: Stage, positions: _Positions, answer: Answer) -> list[Stretch]:
    entry, exit, row, stretches = stage.leg.layers.start, stage.leg.layers.stop, 0, []
    for number, (track, due) in enumerate(positions.items()):
        fresh = None
        if answer.carry and (wanted := answer.wanted[number]) and not track.error:
            if (end := track.tapes[exit].end) < wanted.stop:
                rows = part(answer.carry, row + end - due.start, row + len(wanted))
                track.tapes[exit] = track.tapes[exit].extended(rows)
                fresh = Tape(end, end).extended(rows) if stage.leg.remote else None
            if not stage.leg.remote:
                track.tapes[entry] = track.tapes[entry].since(due.stop)
        stretches.append(Stretch(track, due, fresh))
        row += len(due)
    return stretches
