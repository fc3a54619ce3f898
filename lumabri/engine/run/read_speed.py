"""How fast this machine reads weights, before it has run any."""

import math
import time

import numpy as np

from lumabri.engine.pack import Pack
from lumabri.kernels import Matrix
from lumabri.kernels.tiles import BLOCK, matrix_bytes

_SAMPLES = 5  # The best counts, so that a busy moment does not.
_MOST_TRIAL_BYTES = 48_000_000  # This is more than most processors' caches hold.
_FILLING = 0x3C  # Whether as a code or as part of a scale, this byte makes an ordinary number.


def read_speed_bytes_s(pack: Pack, ram_bytes: int) -> int:
    """How fast the kernels read weights of the experts' format for one row, with their threads."""
    format, cols = pack.experts.shape.formats[0], pack.experts.shape.width
    size_bytes = min(_MOST_TRIAL_BYTES, ram_bytes // 4, sum(pack.store.sizes.values()))
    rows = BLOCK * max(size_bytes // matrix_bytes(format, BLOCK, cols), 1)
    weights = np.full(matrix_bytes(format, rows, cols), _FILLING, np.uint8)
    matrix, row = Matrix(format, rows, cols, weights), np.ones((1, cols), np.float32)
    best_s = math.inf
    for _ in range(_SAMPLES):
        began = time.perf_counter()
        matrix(row)
        best_s = min(best_s, time.perf_counter() - began)
    return math.ceil(weights.nbytes / best_s)
