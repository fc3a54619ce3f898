"""Running rows that are already known through some stages, and waiting for the result."""

from collections.abc import Sequence
from contextlib import closing, suppress
from queue import Empty, SimpleQueue
from typing import NamedTuple

from lumabri.swarm.spans.pipeline import Pipeline
from lumabri.swarm.spans.stage import Stage
from lumabri.swarm.spans.tape import Tape
from lumabri.swarm.spans.track import Track
from lumabri.telemetry import Tally

_LOOK_S = 0.25


class Replay(NamedTuple):
    """The track has seen a prefix of `inputs`. Outputs are wanted from position `first` on."""

    track: Track
    inputs: Tape
    first: int


def replay(pipeline: Pipeline, replays: Sequence[Replay]) -> list[Tape]:
    """Raises `Lost` if a peer fails, and the error itself if a stage here does."""
    entry, exit = pipeline.route[0].layers.start, pipeline.route[-1].layers.stop
    for track, inputs, first in replays:
        track.rewind(first)
        track.tapes |= {entry: inputs, exit: Tape(first, first)}
    tracks, wakes = [each.track for each in replays], SimpleQueue[None]()
    while any(track.finished < inputs.end for track, inputs, _ in replays):
        if not pipeline.step(tracks, lambda: wakes.put(None)):
            with suppress(Empty):
                wakes.get(timeout=_LOOK_S)
        if error := next((track.error for track in tracks if track.error), None):
            raise error
    return [track.tapes[exit] for track in tracks]


def replay_once(stage: Stage, inputs: Tape) -> Tape:
    """What a new stage makes of every position. The stage is closed afterwards."""
    with closing(Pipeline([stage], Tally())) as pipeline, closing(Track(stage.leg.layers)) as track:
        track.follow(pipeline.stages)
        return replay(pipeline, [Replay(track, inputs, 0)])[0]
