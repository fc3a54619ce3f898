"""What a node needs from each thing that it does for the swarm."""

from collections.abc import Callable, Sequence
from typing import Protocol

import grpc

from lumabri.bitset import Bitset
from lumabri.tracker.holdings import Holding, Service

FILE_RAM_SHARE = 1 / 32
"""The part of a server's RAM that is for blocks on their way to clients. The rest computes."""


class Role(Protocol):
    """A maintainer or an executor, which may be a donor. A node has at most one of each.

    The node calls `attach`, then `start`, and at last `close`. In between, its heartbeats call
    the rest from their own threads, so those must return at once.
    """

    @property
    def service(self) -> Service: ...

    def attach(self, server: grpc.Server) -> None:
        """Add the servicer. Its handlers may raise `LumabriError`, which becomes a status."""

    def start(self, changed: Callable[[], None]) -> None:
        """Begin any background work, and call `changed` whenever `holdings` has news."""

    def holdings(self) -> Sequence[Holding]:
        """What to offer now. A donor that holds nothing yet still says how much room it has."""

    def assign(self, root: bytes, share: Bitset, slices: Bitset) -> None:
        """Take a donor's `Assignment`, as tracker.proto has it. Each heartbeat repeats it."""

    def ready(self) -> bool:
        """Whether it serves all that it was asked to. Raising `LumabriError` stops the node."""

    def close(self) -> None: ...
