"""Fixed-point sums in as few bits as they need. expert.proto describes the format."""

import numpy as np
from numpy.typing import NDArray

from lumabri.kernels.library import ffi, native, pointer

_SPARE_BYTES = 16


def pack_sums(sums: NDArray[np.int64]) -> bytes | None:
    """Returns None if one is too large for the format, which ends at 2^55."""
    source = pointer(np.ascontiguousarray(sums, np.int64), "int64_t[]")
    packed = pointer(np.empty(8 * sums.size + _SPARE_BYTES, np.uint8))
    size = native.lib.lk_pack_sums(source, sums.size, packed)
    return ffi.buffer(packed, size)[:] if size else None


def unpack_sums(packed: bytes, shape: tuple[int, ...]) -> NDArray[np.int64] | None:
    """Returns None unless these bytes, which may be anything, are exactly so many sums."""
    sums = np.empty(shape, np.int64)
    fits = native.lib.lk_unpack_sums(packed, len(packed), sums.size, pointer(sums, "int64_t[]"))
    return sums if fits else None
