"""Fixed-point sums in as few bits as they need. expert.proto describes the format."""

import numpy as np
from numpy.typing import NDArray

from lumabri.kernels.library import ffi, native, pointer, require

_SPARE_BYTES = 16


def pack_sums(sums: NDArray[np.int64]) -> bytes | None:
    """Returns None if one is too large for the format, which ends at 2^55."""
    source = pointer(np.ascontiguousarray(sums, np.int64), "int64_t[]")
    packed = pointer(np.empty(8 * sums.size + _SPARE_BYTES, np.uint8))
    size = native.lib.lk_pack_sums(source, sums.size, packed)
    return ffi.buffer(packed, size)[:] if size else None


def are_packed_sums(packed: bytes, count: int) -> bool:
    """Whether these bytes, which may be anything, are exactly so many sums."""
    return bool(native.lib.lk_are_packed_sums(packed, len(packed), count))


def unpack_sums(packed: bytes) -> NDArray[np.int64]:
    """The bytes must have passed `are_packed_sums`."""
    sums = np.empty(int.from_bytes(packed[:4], "little"), np.int64)
    require(native.lib.lk_unpack_sums(packed, len(packed), len(sums), pointer(sums, "int64_t[]")))
    return sums
