"""One pass over a swarm: which positions of which tracks it waits for."""

from collections.abc import Sequence

import numpy as np

from lumabri.engine.family import Family
from lumabri.engine.seams import Carry, Feed
from lumabri.swarm.spans.tape import end_to_end, part
from lumabri.swarm.spans.track import Track
from lumabri.swarm.state import SwarmState


class Pass:
    """Making one puts its rows on their tracks."""

    def __init__(self, carry: Carry, feeds: Sequence[Feed]) -> None:
        self._fed: dict[Track, tuple[range, int]] = {}  # Each has its positions and its epoch.
        row = 0
        for state, rows in feeds:
            assert isinstance(state, SwarmState)
            track = state.track
            self._fed[track] = track.feed(part(carry, row, row + rows)), track.epoch
            row += rows

    @property
    def due(self) -> dict[Track, range]:
        """The positions that no rewind has withdrawn."""
        return {track: due for track, (due, epoch) in self._fed.items() if track.epoch == epoch}

    @property
    def is_finished(self) -> bool:
        return all(track.finished >= due.stop for track, due in self.due.items())

    @property
    def is_worth_finishing(self) -> bool:
        """A peer's windows and recurrences cannot take rows back, so leaving costs a replay.

        That is no loss if the pass is all that a track has, or if a replay is under way already.
        """
        return any(
            track.length > len(due) and all(s.length >= due.start for s in track.states.values())
            for track, due in self.due.items()
        )

    def take_output(self, family: Family) -> Carry:
        """Withdrawn rows are zeros."""
        due, shapes = self.due, family.carry(family.num_hidden_layers)

        def zeros(rows: int) -> Carry:
            return {name: np.zeros((rows, *shape), kind) for name, (kind, shape) in shapes.items()}

        return end_to_end(
            [
                track.take_output(positions) if track in due else zeros(len(positions))
                for track, (positions, _) in self._fed.items()
            ]
        )
