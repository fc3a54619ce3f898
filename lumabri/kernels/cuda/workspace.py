"""The memory of the call in progress."""

import numpy as np

from lumabri.kernels.cuda.card import Card
from lumabri.kernels.tiles import Bytes

_ALIGNMENT = 256
_STEP_BYTES = 1 << 20  # in which it grows


def aligned(size_bytes: int, multiple: int = _ALIGNMENT) -> int:
    return -(-size_bytes // multiple) * multiple


class Workspace:
    """Memory at `address` on the card, and a twin in `pinned` RAM. Both grow as calls need."""

    def __init__(self, card: Card) -> None:
        self.card = card
        self.address, self._size_bytes = 0, 0
        self.pinned: Bytes = np.empty(0, np.uint8)

    def reserve(self, pinned_bytes: int, size_bytes: int) -> None:
        """The card must be done with what was there."""
        if pinned_bytes > self.pinned.nbytes:
            self._unpin()
            self.pinned = self.card.pin(aligned(pinned_bytes, _STEP_BYTES))
        if size_bytes > self._size_bytes:
            self._free()
            size_bytes = aligned(size_bytes, _STEP_BYTES)
            self.address, self._size_bytes = self.card.allocate(size_bytes), size_bytes

    def upload(self, table: Bytes, rows: Bytes) -> None:
        """In one copy. The table goes to the start, and the rows to the next `aligned` offset."""
        start = aligned(table.nbytes)
        self.pinned[: table.nbytes] = table
        self.pinned[start : start + rows.nbytes] = rows.reshape(-1)
        self.card.upload(self.pinned[: start + rows.nbytes], self.address)

    def close(self) -> None:
        self.card.wait()
        self._free()
        self._unpin()

    def _free(self) -> None:
        address, self.address, self._size_bytes = self.address, 0, 0
        if address:
            self.card.free(address)

    def _unpin(self) -> None:
        pinned, self.pinned = self.pinned, np.empty(0, np.uint8)
        if pinned.nbytes:
            self.card.unpin(pinned)
