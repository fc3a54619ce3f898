"""What the kernel has counted on this process's TCP connections. All of it is specific to Linux.

gRPC shows only whole messages, and keeps its sockets to itself. So they are found among the
process's descriptors, by the address at their far end. On another system, none is found.
"""

import functools
import ipaddress
import socket
import struct
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from lumabri.machine import countable_descriptors
from lumabri.rpc.address import Address

# The fields of `Counters`, where `struct tcp_info` has them in linux/tcp.h.
_TCP_INFO = struct.Struct("=68xI48xQQ8xI4xI")
# Unlike `getpeername`, this option also names the far end of a connection that is being made.
_SO_PEERNAME = 28
_SO_MAX_PACING_RATE = 47
_SOCKADDR_BYTES: dict[int, int] = {socket.AF_INET: 16, socket.AF_INET6: 28}
_IPV4_IN_IPV6 = bytes(10) + b"\xff\xff"
# A process with thousands of connections lists them less often, to keep to this share of a core.
_LISTING_SHARE = 0.01
_MIN_LISTING_AGE_S = 0.25


class Counters(NamedTuple):
    round_trip_us: int = 0
    acknowledged_bytes: int = 0  # The handshake counts as one, so it is 0 until that is over.
    received_bytes: int = 0
    unsent_bytes: int = 0
    received_packets: int = (
        0  # Those with data, even if they wait for an earlier one that was lost.
    )


def counters(address: Address, *, fresh: bool = False) -> dict[int, Counters]:
    """The connections to an IP address and port, by descriptor.

    Unless `fresh`, one that was made a moment ago may be missing.
    """
    wanted, found = _packed(address), {}
    for descriptor in _listing.descriptors(wanted, fresh):
        with suppress(OSError), _borrowed(descriptor) as connection:
            if _far_end(connection) == wanted:
                found[descriptor] = _read(connection)
    return found


def is_connected(address: Address) -> bool:
    """Whether the far end has accepted a connection. It may yet have to say anything."""
    return any(each.acknowledged_bytes for each in counters(address, fresh=True).values())


def cut(address: Address) -> None:
    """Break the connections to an address. Their owners see that, and close them."""
    wanted = _packed(address)
    for descriptor in counters(address):
        # A copy cannot become another connection between the test and the shutdown.
        with suppress(OSError), _borrowed(descriptor) as original, original.dup() as connection:
            if _far_end(connection) == wanted:
                connection.shutdown(socket.SHUT_RDWR)


def pace(address: Address, bytes_per_s: int) -> None:
    """Have the kernel send to an address no faster than this, from now on."""
    wanted, rate = _packed(address), min(max(bytes_per_s, 1), 2**31 - 1)
    for descriptor in counters(address) or counters(address, fresh=True):
        with suppress(OSError), _borrowed(descriptor) as original, original.dup() as connection:
            if _far_end(connection) == wanted:
                connection.setsockopt(socket.SOL_SOCKET, _SO_MAX_PACING_RATE, rate)


@functools.cache
def are_counted() -> bool:
    """Sandboxes that only imitate Linux leave the counters at zero."""
    with suppress(OSError), socket.create_server(("127.0.0.1", 0)) as listener:
        address = Address(*listener.getsockname())
        with socket.create_connection(address):
            return is_connected(address)
    return False


class _Listing:
    """The process's sockets by their far ends, as they were a moment ago."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._descriptors: dict[bytes, list[int]] = {}
        self._expires_at = 0.0

    def descriptors(self, far_end: bytes, fresh: bool) -> list[int]:
        with self._lock:
            if fresh or time.monotonic() > self._expires_at:
                started_s = time.thread_time()
                with suppress(OSError):  # With no descriptor to spare, the old list must do.
                    self._descriptors = _list_sockets()
                lasts_s = (time.thread_time() - started_s) / _LISTING_SHARE
                self._expires_at = time.monotonic() + max(lasts_s, _MIN_LISTING_AGE_S)
            return self._descriptors.get(far_end, [])


_listing = _Listing()


def _list_sockets() -> dict[bytes, list[int]]:
    """Try every slot in the table of descriptors.

    `os.listdir` would give up the GIL for each entry, and take seconds beside a busy thread.
    """
    found: dict[bytes, list[int]] = {}
    for descriptor in countable_descriptors():
        with suppress(OSError), _borrowed(descriptor) as connection:
            found.setdefault(_far_end(connection), []).append(descriptor)
    return found


@contextmanager
def _borrowed(descriptor: int) -> Iterator[socket.socket]:
    """Somebody else's socket, left as it is. Any other kind of descriptor raises `OSError`."""
    # Without this flag, Python would change the socket's mode if a default timeout were set.
    connection = socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK, fileno=descriptor)
    try:
        yield connection
    finally:
        connection.detach()


def _read(connection: socket.socket) -> Counters:
    info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
    return Counters(*_TCP_INFO.unpack(info.ljust(_TCP_INFO.size, b"\0")))


def _far_end(connection: socket.socket) -> bytes:
    """The port and then the IPv6 address, as `_packed` gives them. Empty for other families."""
    family = connection.getsockopt(socket.SOL_SOCKET, socket.SO_DOMAIN)
    if family not in _SOCKADDR_BYTES:
        return b""
    name = connection.getsockopt(socket.SOL_SOCKET, _SO_PEERNAME, _SOCKADDR_BYTES[family])
    return name[2:4] + (_IPV4_IN_IPV6 + name[4:8] if family == socket.AF_INET else name[8:24])


@functools.lru_cache(maxsize=4096)
def _packed(address: Address) -> bytes:
    # The kernel takes a connection to the wildcard address as one to this machine.
    ip = ipaddress.ip_address({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address.host, address.host))
    return address.port.to_bytes(2) + (_IPV4_IN_IPV6 if ip.version == 4 else b"") + ip.packed
