"""A stage runs one leg of a route, here or on a peer."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from lumabri.engine.seams import Carry, Feed, State
from lumabri.swarm.peers.costs import Timing
from lumabri.swarm.spans.plan import Leg


class StageOutput(NamedTuple):
    carry: Carry | None  # It is None if the stage had forgotten something, as its states now say.
    timing: Timing | None = None  # Only a peer has this.


class Stage(Protocol):
    """It takes one call at a time. A state's length grows when its call has ended."""

    leg: Leg
    max_rows: int
    streams: bool  # Whether it reads its experts from disk again for each call.

    def open(self) -> State: ...

    def start(
        self, carry: Carry, feeds: Sequence[Feed], wake: Callable[[], None]
    ) -> Callable[[], StageOutput | None]:
        """Set a call going. The function returns None until it has ended, and never waits."""

    def close(self) -> None: ...
