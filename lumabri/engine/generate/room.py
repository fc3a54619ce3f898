"""How a budget of memory holds a reply back, or sets it aside, without changing a bit of it."""

import math
from dataclasses import dataclass


@dataclass(eq=False)
class Room:
    """A job takes no turn while it has more than `allowed` tokens.

    With none allowed, it gives up its state, which it computes again once it may go on. The
    budget writes `allowed`, and the scheduler writes `filled`.
    """

    allowed: float = math.inf
    filled: int = 0  # The job's state holds so many positions.
