"""What an executor measures of itself at its start, for the tracker to place it by."""

import math
import time
from contextlib import suppress

import numpy as np

from lumabri.engine.pack import Pack
from lumabri.errors import Unavailable
from lumabri.kernels import Matrix
from lumabri.kernels.tiles import BLOCK, matrix_bytes
from lumabri.rpc.address import Scope, scope
from lumabri.rpc.dialer import connect
from lumabri.rpc.invitation import parse_trackers
from lumabri.settings import Settings

NEAR_S = 0.001
"""A wired LAN has a shorter round trip than this. Wi-Fi and a VPN have a longer one."""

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


def tracker_round_trip_s(settings: Settings) -> float:
    """To the first tracker that answers. A TCP handshake shows the path, and not its load."""
    for invitation in parse_trackers(settings.tracker) if settings.tracker else ():
        with suppress(Unavailable):
            connection, address = connect(invitation.address)
            connection.close()
            if scope(address.host) is Scope.MACHINE:
                return 0
            times_s: list[float] = []
            while len(times_s) < _SAMPLES:
                began = time.perf_counter()
                with connect(address)[0]:
                    times_s.append(time.perf_counter() - began)
            return min(times_s)
    return math.inf
