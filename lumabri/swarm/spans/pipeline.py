"""Moves conversations through a row of stages, each of which runs some layers somewhere.

A conversation keeps a tape of the rows that enter each stage, and a stage is fed whatever its tape
has beyond what it has seen. That one rule is decoding, pipelined prefill, and also the replay that
rebuilds a state which was lost, forgotten or moved.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

from lumabri.engine.seams import Carry, Feed, State, between_layers
from lumabri.limits import MAX_SPAN_FEEDS
from lumabri.swarm.peers.costs import Timing, charge
from lumabri.swarm.spans.plan import Leg
from lumabri.swarm.spans.tape import Tape, end_to_end, part
from lumabri.telemetry import Tally

PIPELINE_ROWS = 64
"""The rows in a call when several holders can work at once. Fewer would reread more weights."""


class Outcome(NamedTuple):
    carry: Carry | None  # None if it had forgotten something; its states' lengths say what is left
    timing: Timing | None = None  # of a peer


class Stage(Protocol):
    """Like `Layers`, but a call can be left to run. One thread at a time uses it."""

    leg: Leg
    max_rows: int
    streams: bool  # whether it reads its experts from disk again for each call

    def open(self) -> State: ...

    def start(self, carry: Carry, feeds: Sequence[Feed]) -> Callable[[], Outcome]:
        """Set the call going, and return the function that waits for it, which may be dropped."""

    def close(self) -> None: ...


class Track:
    """One conversation's progress along the stages."""

    def __init__(self, tapes: dict[int, Tape]) -> None:
        self.tapes = tapes  # by the layer that the rows enter
        self.states: dict[Stage, State] = {}

    def follow(self, stages: Sequence[Stage]) -> None:
        """Keep what these stages can use, and begin what they lack."""
        if list(self.states) == list(stages):
            return
        for stale in self.states.keys() - stages:
            self.states.pop(stale).close()
        self.states = {stage: self.states.get(stage) or stage.open() for stage in stages}
        boundaries = (stages[0].leg.layers.start, *(stage.leg.layers.stop for stage in stages))
        self.tapes = {layer: self.tapes.get(layer, Tape()) for layer in boundaries}

    def rewind(self, length: int) -> None:
        """Always exact, since a stage that has to forget more is fed the difference again."""
        self.tapes = {layer: tape.cut(length) for layer, tape in self.tapes.items()}
        for state in self.states.values():
            state.rewind(length)

    def close(self) -> None:
        self.tapes = dict.fromkeys(self.tapes, Tape())
        while self.states:
            self.states.popitem()[1].close()


class Piece(NamedTuple):
    """What a stage made of a conversation's positions from `first` on."""

    stage: Stage
    track: Track
    first: int
    carry: Carry


Positions = dict[Track, range]


class _Call(NamedTuple):
    stage: Stage
    positions: Positions
    wait: Callable[[], Outcome]


def advance(stages: Sequence[Stage], tracks: Sequence[Track], tally: Tally) -> Iterator[Piece]:
    """Feed the stages, all at once, until each track's last tape has caught up with its first.

    The tapes keep the progress made. So after a peer fails, call it again with other stages.
    """
    for track in tracks:
        track.follow(stages)
    holders = sum(stage.leg.remote for stage in stages)
    pipelined = holders > 1 and not any(stage.streams for stage in stages)
    # Peers are set going first, and waited for last, so that they work while this machine does.
    stages = sorted(stages, key=lambda stage: stage.leg.remote)
    while True:
        work = {stage: due for stage in stages if (due := _due(stage, tracks, pipelined))}
        if not work:
            return
        between_layers.get()()
        yield from _round(work, tally)


def _due(stage: Stage, tracks: Sequence[Track], pipelined: bool) -> Positions:
    """What the stage has yet to see, as far as it fits in one call."""
    layers = stage.leg.layers
    positions: Positions = {}
    room = min(stage.max_rows, PIPELINE_ROWS) if pipelined else stage.max_rows
    for track in tracks:
        state = track.states[stage]
        # After a move, the next stage may need rows that this one made long ago.
        state.rewind(track.tapes[layers.stop].end)
        due = range(state.length, track.tapes[layers.start].end)[:room]
        if due and len(positions) < MAX_SPAN_FEEDS:
            positions[track] = due
            room -= len(due)
    return positions


def _round(work: dict[Stage, Positions], tally: Tally) -> Iterator[Piece]:
    """One call to each stage. The wait for a peer is charged even if the peer then fails."""
    sent_at = blocked_at = time.monotonic()
    calls = [_start(stage, positions) for stage, positions in work.items()]
    timings, rows_sent = [], 0
    try:
        for call in calls:
            if call.stage.leg.remote:
                rows_sent += sum(map(len, call.positions.values()))
            carry, timing = call.wait()
            if timing:
                timings.append(timing)
            else:
                blocked_at = time.monotonic()
            if carry:
                yield from _record(call, carry)
    finally:
        if rows_sent:
            charge(tally, rows_sent, timings, sent_at, blocked_at)


def _start(stage: Stage, positions: Positions) -> _Call:
    entry = stage.leg.layers.start
    rows = [track.tapes[entry].read(due.start, due.stop) for track, due in positions.items()]
    feeds = [Feed(track.states[stage], len(due)) for track, due in positions.items()]
    return _Call(stage, positions, stage.start(end_to_end(rows), feeds))


def _record(call: _Call, carry: Carry) -> Iterator[Piece]:
    exit, row = call.stage.leg.layers.stop, 0
    for track, due in call.positions.items():
        tape = track.tapes[exit]
        if tape.end < due.stop:  # otherwise it was a replay, only for the sake of the state
            fresh = part(carry, row + tape.end - due.start, row + len(due))
            track.tapes[exit] = tape.extended(fresh)
            yield Piece(call.stage, track, tape.end, fresh)
        row += len(due)
