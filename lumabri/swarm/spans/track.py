"""One conversation's progress along the stages of a route.

A track has a tape of the rows that enter each stage, and a stage is fed whatever its tape has
beyond what it has seen. That one rule is decoding, pipelined prefill, and also the replay that
rebuilds a state which was lost, forgotten or moved.

The tape before a peer keeps every row, for failover and for checking. The tape before a stage that
runs here drops its rows once they are used. If they are needed again, the stage before makes them
again; and if there is none, the track's length falls, so that its owner feeds them again.
"""

from collections.abc import Sequence

from lumabri.engine.seams import Carry, State
from lumabri.swarm.spans.stage import Stage
from lumabri.swarm.spans.tape import Tape


class Track:
    def __init__(self, layers: range) -> None:
        self._entry, self._exit = layers.start, layers.stop
        self.tapes = {self._entry: Tape(), self._exit: Tape()}  # These are by the layer entered.
        self.states: dict[Stage, State] = {}
        self.epoch = 0  # This counts how often its owner has taken rows back.
        self.error: Exception | None = None  # After one, it can only be forked or closed.

    @property
    def length(self) -> int:
        return self.tapes[self._entry].end

    @property
    def finished(self) -> int:
        """How many positions have left the last stage."""
        return self.tapes[self._exit].end

    def awaits(self, stage: Stage) -> bool:
        """Whether the newest row has yet to get past the stage."""
        later = (tape for layer, tape in self.tapes.items() if layer >= stage.leg.layers.stop)
        return all(tape.end < self.length for tape in later)

    def feed(self, carry: Carry) -> range:
        """Add rows at the entry, and return their positions."""
        first = self.length
        self.tapes[self._entry] = self.tapes[self._entry].extended(carry)
        return range(first, self.length)

    def take_output(self, positions: range) -> Carry:
        """The rows that have left the last stage, which are kept no longer."""
        tape = self.tapes[self._exit]
        self.tapes[self._exit] = tape.since(positions.stop)
        return tape.read(positions.start, positions.stop)

    def follow(self, stages: Sequence[Stage]) -> None:
        """Keep what these stages can use, and begin what they lack."""
        for stale in self.states.keys() - stages:
            self.states.pop(stale).close()
        self.states = {stage: self.states.get(stage) or stage.open() for stage in stages}
        boundaries = (*(stage.leg.layers.start for stage in stages), self._exit)
        self.tapes = {layer: self.tapes.get(layer, Tape()) for layer in boundaries}
        self.rewind(self.length)

    def rewind(self, length: int) -> None:
        """The length falls further only if a stage here forgets rows that nobody else has."""
        while True:
            self.tapes = {layer: tape.cut(length) for layer, tape in self.tapes.items()}
            for state in self.states.values():
                state.rewind(length)
            self._reconcile()
            if self.length >= length:
                return
            length = self.length

    def fork(self, length: int) -> "Track":
        twin = Track(range(self._entry, self._exit))
        twin.tapes = dict(self.tapes)
        twin.states = {stage: state.fork(length) for stage, state in self.states.items()}
        twin.rewind(min(length, self.finished))
        return twin

    def close(self) -> None:
        self.tapes = dict.fromkeys(self.tapes, Tape())
        self.error = self.error or RuntimeError("the conversation is closed")
        while self.states:
            self.states.popitem()[1].close()

    def _reconcile(self) -> None:
        """From the last stage back, see that each will be given the rows that it needs next."""
        for stage, state in reversed(self.states.items()):
            layers = stage.leg.layers
            if stage.answered(state) > self.tapes[layers.stop].end:
                state.rewind(self.tapes[layers.stop].end)
            if state.length < self.tapes[layers.start].first:
                self.tapes[layers.start] = Tape(state.length, state.length)
