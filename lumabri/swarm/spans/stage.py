"""A stage runs one leg of a route, here or on a peer."""

from typing import Protocol

from lumabri.engine.seams import State
from lumabri.swarm.spans.plan import Leg


class Stage(Protocol):
    """A state's length counts all that it has been fed, even if a peer has yet to answer."""

    leg: Leg
    max_rows: int
    streams: bool  # Whether it reads its experts from disk again for each call.

    def open(self) -> State: ...

    def answered(self, state: State) -> int:
        """How many of the state's positions have had their output."""

    def close(self) -> None: ...
