"""A compute donor's second role, as a maintainer of the weights that it holds."""

from collections.abc import Callable

import grpc

from lumabri.bitset import Bitset
from lumabri.peer.files.maintainer import Maintainer
from lumabri.peer.shared_mirror import SharedMirror
from lumabri.settings import Settings
from lumabri.tracker.holdings import FileHolding, Service


class MirrorSharing:
    """The `Role` that serves a compute donor's `current` mirror, which stays the donor's."""

    service = Service.MAINTAINER

    def __init__(self, current: Callable[[], SharedMirror], settings: Settings) -> None:
        self._current, self._settings = current, settings

    def attach(self, server: grpc.Server) -> None:
        Maintainer(self._current, self._settings).attach(server)

    def start(self, changed: Callable[[], None]) -> None:
        """The donor reports the changes."""

    def holdings(self) -> list[FileHolding]:
        holding = self._current().holding()
        return [holding] if holding.held or holding.coming else []

    def assign(self, root: bytes, share: Bitset, slices: Bitset) -> None:
        """It follows the donor's share of experts."""

    def ready(self) -> bool:
        return True

    def close(self) -> None:
        """The donor closes the mirror."""
