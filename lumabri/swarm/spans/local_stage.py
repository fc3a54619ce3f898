"""A stage on the chatter itself. Making one is what fetches its layers' dense weights."""

import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

from lumabri.engine.pack import Pack
from lumabri.engine.run.layers import LocalLayers, Workers
from lumabri.engine.seams import Carry, Feed, State
from lumabri.swarm.spans.estimator import Estimator
from lumabri.swarm.spans.plan import Leg
from lumabri.swarm.spans.tape import row_count
from lumabri.telemetry import Tally

Staffing = Callable[[range, int], AbstractContextManager[Workers]]
"""Gives the workers for one pass of so many rows through some layers, and sees it end."""


class LocalStage:
    """`own` are this machine's workers. `tally` is the one to which waits for peers are charged."""

    max_rows = 1024  # This is as much as a pass has, so only a replay is cut.
    streams = False

    def __init__(
        self,
        leg: Leg,
        pack: Pack,
        own: Workers,
        staff: Staffing,
        estimator: Estimator,
        tally: Tally,
    ) -> None:
        self.leg = leg
        self._pack, self._staff, self._estimator, self._tally = pack, staff, estimator, tally
        self._layers = LocalLayers(pack, own.experts, leg.layers)

    def open(self) -> State:
        return self._layers.open()

    def answered(self, state: State) -> int:
        return state.length

    def close(self) -> None:
        for layer in self.leg.layers:
            self._pack.store.release(self._pack.dense_extent(layer))

    def run(self, carry: Carry, feeds: Sequence[Feed]) -> Carry:
        began_s = self._own_clock_s()
        with self._staff(self.leg.layers, row_count(carry)) as workers:
            carry = self._layers.run_or_undo(carry, feeds, workers)
        if row_count(carry) == 1:
            self._estimator.record(self.leg, self._own_clock_s() - began_s)
        return carry

    def _own_clock_s(self) -> float:
        """It stands still during waits for peers."""
        return time.monotonic() - self._tally.read().waited_s
