"""What a reply's job needs of a grammar: which tokens may come next."""

from collections.abc import Iterable
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from lumabri.errors import BadInput

TokenIds = NDArray[np.intp]


class DeadEnd(BadInput):
    """The reply has come to a place where its grammar allows no token."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"the reply cannot go on within its schema ({cause}); simplify the schema")


class Matcher(Protocol):
    """One reply's place in its grammar."""

    def allowed(self) -> TokenIds:
        """In ascending order, and never none: that raises `DeadEnd`."""

    def advance(self, token: int) -> None:
        """After a token that was not allowed, the matcher is at a dead end."""


class Constraint(Protocol):
    def follow(self, reply_ids: Iterable[int]) -> Matcher:
        """A new matcher, which has advanced over the beginning of a reply."""
