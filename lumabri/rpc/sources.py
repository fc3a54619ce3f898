"""Who is calling, as limits count it."""

import ipaddress
import threading
import time
from collections import Counter, OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import unquote

import grpc

from lumabri.errors import Unavailable
from lumabri.rpc.address import Address
from lumabri.rpc.status import Overloaded


def caller(context: grpc.ServicerContext) -> Address:
    host, _, port = unquote(context.peer()).partition(":")[2].rpartition(":")
    if not port:  # gRPC forgets the address as soon as a call is cancelled.
        raise Unavailable("the call was cancelled")
    return Address.parse(host.strip("[]").partition("%")[0], int(port))


def source_of(address: Address) -> str:
    """One household: an IPv4 address or an IPv6 /64.

    Each connection from this machine counts alone: its owner may run as many peers as they like.
    """
    if address.host in ("127.0.0.1", "::1"):
        return str(address)
    if ":" in address.host:
        return str(ipaddress.IPv6Network((address.host, 64), strict=False))
    return address.host


class Quota:
    """How many of something each source may have at once."""

    def __init__(self, things: str, per_source: int) -> None:
        self._things, self._per_source = things, per_source
        self._lock = threading.Lock()
        self._taken: Counter[str] = Counter()

    @contextmanager
    def take(self, source: str) -> Iterator[None]:
        with self._lock:
            if self._taken[source] >= self._per_source:
                raise Overloaded(
                    f"one address may have {self._per_source} {self._things} open here; "
                    "close some first"
                )
            self._taken[source] += 1
        try:
            yield
        finally:
            with self._lock:
                self._taken[source] -= 1
                if not self._taken[source]:
                    del self._taken[source]


class RateLimit:
    """Holds each source to a rate, after a first second's worth."""

    def __init__(self, bytes_per_s: int) -> None:
        self._bytes_per_s = bytes_per_s
        self._lock = threading.Lock()
        self._paid_s: OrderedDict[str, float] = OrderedDict()  # least recently used first

    def wait(self, source: str, size_bytes: int) -> None:
        with self._lock:
            now_s = time.monotonic()
            paid_s = max(self._paid_s.pop(source, 0), now_s) + size_bytes / self._bytes_per_s
            while self._paid_s and next(iter(self._paid_s.values())) < now_s:
                self._paid_s.popitem(last=False)
            self._paid_s[source] = paid_s
        if paid_s - now_s > 1:
            time.sleep(paid_s - now_s - 1)
