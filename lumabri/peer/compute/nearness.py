"""How near an executor is to its tracker, which places it by that."""

import math
import time
from contextlib import suppress

from lumabri.errors import Unavailable
from lumabri.rpc.address import Scope, scope
from lumabri.rpc.dialer import connect
from lumabri.rpc.invitation import parse_trackers
from lumabri.settings import Settings

NEAR_S = 0.001
"""A wired LAN has a shorter round trip than this. Wi-Fi and a VPN have a longer one."""

_SAMPLES = 5  # The best counts, so that a busy moment does not.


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
