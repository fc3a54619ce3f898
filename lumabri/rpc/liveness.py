"""Tells a peer on a thin link from one that has frozen.

gRPC's keepalive cannot: it waits for the answer to a ping, which queues behind the data. Here any
byte from the peer is a sign of life, and pings serve only to draw bytes from an idle one.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from lumabri.limits import MAX_PING_S, MAX_UNACKNOWLEDGED_S
from lumabri.routine import Routine
from lumabri.rpc import sockets
from lumabri.rpc.address import Address
from lumabri.rpc.sockets import Counters

IDLE_PING_S = 20.0

SWEEP_S = 0.5
# A longer gap between sweeps means that this process was not running, which is no peer's fault.
MAX_GAP_S = 3 * SWEEP_S
# Pings, their answers and pulses stay below this rate.
_PAYLOAD_BYTES_PER_S = 400
# TCP doubles its pause each time that a full queue drops the same packet again.
_ROUND_TRIPS_ALLOWED, _MAX_ALLOWANCE_S = 16, 12.0


def keepalive_options(patience_s: float) -> tuple[tuple[str, int], ...]:
    """Have a channel ping a quiet peer in good time, and leave the verdict to a `Watch`."""
    # Where the kernel counts nothing, a late answer to a ping is all that there is to go by.
    answer_s = MAX_PING_S if sockets.are_counted() else patience_s * 5 / 8
    return ping_options(min(patience_s * 3 / 8, IDLE_PING_S), answer_s)


def ping_options(after_s: float, answer_s: float) -> tuple[tuple[str, int], ...]:
    """Ping when nothing has come for `after_s`, and hang up if the answer takes `answer_s`."""
    return (
        ("grpc.keepalive_time_ms", int(after_s * 1000)),
        ("grpc.keepalive_permit_without_calls", 1),
        ("grpc.http2.max_pings_without_data", 0),
        ("grpc.http2.ping_timeout_ms", int(answer_s * 1000)),
        # gRPC resizes its windows during a transfer, and that answer queues like a ping's.
        ("grpc.http2.settings_timeout", MAX_PING_S * 1000),
        # This becomes the socket's TCP_USER_TIMEOUT, which notices a machine that has vanished.
        ("grpc.keepalive_timeout_ms", MAX_UNACKNOWLEDGED_S * 1000),
    )


class Traffic(NamedTuple):
    """What happened between two readings of a `Meter`."""

    heard: bool  # The far end sent something, if only a ping.
    receiving: bool  # It sent payload.
    sending: bool  # It took some of a backlog.
    round_trip_s: float


class Meter:
    """Reads all of this process's connections to one address together."""

    def __init__(self, address: Address) -> None:
        self._address = address
        self._last: dict[int, Counters] = {}
        self._read_at = time.monotonic()

    def read(self) -> Traffic | None:
        """There is nothing to say while there is no connection."""
        before, self._last = self._last, sockets.counters(self._address)
        earlier, self._read_at = self._read_at, time.monotonic()
        pairs = [
            (before.get(descriptor, Counters()), new) for descriptor, new in self._last.items()
        ]
        if not pairs:
            return None
        payload_bytes = _PAYLOAD_BYTES_PER_S * max(self._read_at - earlier, SWEEP_S)
        return Traffic(
            heard=any(0 < new.received_packets != old.received_packets for old, new in pairs),
            receiving=any(
                new.received_bytes - old.received_bytes > payload_bytes for old, new in pairs
            ),
            # A frozen peer's kernel still acknowledges small calls, so those prove nothing.
            sending=any(
                old.unsent_bytes and new.acknowledged_bytes > old.acknowledged_bytes
                for old, new in pairs
            ),
            round_trip_s=max(new.round_trip_us for _, new in pairs) / 1e6,
        )


class Watch:
    """Cuts the connections to an address once it has been silent for `patience_s`.

    gRPC then fails their calls with UNAVAILABLE, and connects again for the next call.
    """

    def __init__(self, address: Address, patience_s: float) -> None:
        self.address, self._patience_s = address, patience_s
        self.has_cut = False
        self._has_opened = self._is_gone = self._is_mute = False
        self._meter = Meter(address)
        self._moved_at = self._checked_at = time.monotonic()
        self._silent_s = 0.0
        self._watching = sockets.are_counted()
        if self._watching:
            _sweeper.add(self)

    @property
    def moved_at(self) -> float:
        now = time.monotonic()
        was_paused = self._watching and now - self._checked_at > MAX_GAP_S
        return now if was_paused else self._moved_at

    @property
    def is_lost(self) -> bool:
        """Whether its connection has ended, or nothing has come since the last was cut."""
        return self._is_gone or self._is_mute

    def note_payload(self) -> None:
        self._moved_at = time.monotonic()

    @contextmanager
    def allowing(self, extra_s: float) -> Iterator[None]:
        """Be more patient while the link opens."""
        self._patience_s += extra_s
        try:
            yield
        finally:
            self._silent_s, self._has_opened = 0.0, True
            self._patience_s -= extra_s

    def close(self) -> None:
        self._watching = False
        _sweeper.remove(self)

    def check(self) -> None:
        traffic = self._meter.read()
        now = time.monotonic()
        gap_s = now - self._checked_at
        if gap_s > MAX_GAP_S or (traffic and (traffic.receiving or traffic.sending)):
            self._moved_at = now
        self._checked_at = now
        # A reading can miss a new connection, so the first one that has none is confirmed.
        is_gone = self._has_opened and traffic is None
        self._is_gone = is_gone and (self._is_gone or not sockets.is_connected(self.address))
        self._is_mute &= not (traffic and traffic.heard)
        if traffic is None or traffic.heard or traffic.sending:
            self._silent_s = 0.0
            return
        self._silent_s += gap_s if gap_s <= MAX_GAP_S else SWEEP_S
        allowance_s = min(_ROUND_TRIPS_ALLOWED * traffic.round_trip_s, _MAX_ALLOWANCE_S)
        if self._silent_s >= self._patience_s + allowance_s:
            self._silent_s = 0.0
            self.has_cut = self._is_mute = True
            sockets.cut(self.address)


class _Sweeper:
    """One thread checks every watch in the process, and ends with the last of them."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._watches: set[Watch] = set()
        self._routine = Routine("liveness")

    def add(self, watch: Watch) -> None:
        with self._lock:
            if not self._watches:
                self._routine = Routine("liveness")
                self._routine.start(self._sweep)
            self._watches.add(watch)

    def remove(self, watch: Watch) -> None:
        with self._lock:
            self._watches.discard(watch)
            if not self._watches:
                self._routine.stop()

    def _sweep(self) -> float:
        with self._lock:
            watches = list(self._watches)
        for watch in watches:
            watch.check()
        return SWEEP_S


_sweeper = _Sweeper()
