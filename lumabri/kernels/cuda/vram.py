"""Places for weights in the GPU's memory."""

from lumabri.kernels.cuda.card import Card, DeviceError
from lumabri.kernels.tiles import Bytes

_SLAB_BYTES = 256 << 20  # the driver rounds each allocation up to 2 MiB


class Vram:
    """Up to `size_bytes`, which are allocated in slabs as they are needed.

    Weights of one size fill a slab exactly. Where sizes differ widely, ask for one large slab.
    """

    def __init__(self, card: Card, size_bytes: int, slab_bytes: int = _SLAB_BYTES) -> None:
        self._card, self._size_bytes, self._slab_bytes = card, size_bytes, slab_bytes
        self._slabs: list[int] = []
        self._unallocated_bytes = size_bytes
        self._untaken = range(0)  # the end of the last slab
        self._vacant: dict[int, list[int]] = {}  # the places that were given back, by size

    def fits(self, size_bytes: int) -> bool:
        room_bytes = max(len(self._untaken), self._unallocated_bytes)
        return size_bytes <= room_bytes or bool(self._vacant.get(size_bytes))

    def add(self, weights: Bytes) -> int:
        """Copy weights that fit in, and return their address. After a failure, nothing fits."""
        try:
            address = self._place(weights.nbytes)
            self._card.upload(weights, address)
            self._card.wait()
        except DeviceError:
            self._leave_no_room()
            raise
        return address

    def remove(self, address: int, size_bytes: int) -> None:
        self._vacant.setdefault(size_bytes, []).append(address)

    def clear(self) -> None:
        """Free everything, and start again."""
        self.close()
        self._unallocated_bytes = self._size_bytes

    def close(self) -> None:
        self._leave_no_room()
        while self._slabs:
            self._card.free(self._slabs.pop())

    def _leave_no_room(self) -> None:
        self._vacant, self._untaken, self._unallocated_bytes = {}, range(0), 0

    def _place(self, size_bytes: int) -> int:
        if vacant := self._vacant.get(size_bytes):
            return vacant.pop()
        if size_bytes > len(self._untaken):
            self._grow(size_bytes)
        address, self._untaken = self._untaken.start, self._untaken[size_bytes:]
        return address

    def _grow(self, size_bytes: int) -> None:
        whole_bytes = -(-self._slab_bytes // size_bytes) * size_bytes
        slab_bytes = min(whole_bytes, self._unallocated_bytes, self._card.spare_bytes())
        if slab_bytes < size_bytes:
            raise DeviceError(
                f"the {self._card.name}'s memory is full; close other programs that use it, "
                "and restart"
            )
        self._slabs.append(slab := self._card.allocate(slab_bytes))
        self._untaken = range(slab, slab + slab_bytes)
        self._unallocated_bytes -= slab_bytes
