"""Network addresses, and the rule on where one party may send another."""

import enum
import ipaddress
import re
import socket
from typing import NamedTuple

from lumabri.errors import BadInput, Misnamed
from lumabri.machine import interface_addresses

DEFAULT_PORT = 7300

_HOST_AND_PORT = re.compile(r"(?:\[(?P<v6>[0-9a-f:.]+)\]|(?P<name>[\w.-]+))(?::(?P<port>\d{1,5}))?")
_NAT64 = ipaddress.IPv6Network("64:ff9b::/96")
# Clouds' host services outside the link-local ranges: Amazon, Google, Alibaba, Azure and Oracle.
_METADATA = ("fd00:ec2::254", "fd20:ce::254", "100.100.100.200", "168.63.129.16", "192.0.0.192")


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @classmethod
    def parse(cls, text: str, default_port: int = DEFAULT_PORT) -> "Address":
        """Read `host`, `host:port`, an IPv6 address, or `[IPv6]:port`."""
        text = text.strip().lower()
        if ip := _ip(text):
            return cls(str(ip), default_port)
        match = _HOST_AND_PORT.fullmatch(text)
        if not match or not text.isascii() or (match["v6"] and not _ip(match["v6"])):
            # Not quoted: it may be a mangled invitation, with a token in it.
            raise BadInput("that is not an address; write HOST, HOST:PORT or [IPv6]:PORT")
        if (match["name"] or "").isdigit():  # the resolver would take it for an IPv4 address
            raise BadInput("a number alone is not an address; write HOST:PORT")
        if match["port"] and not 0 < int(match["port"]) < 65536:
            raise BadInput(f"{text} has an impossible port; use one from 1 to 65535")
        return cls(match["name"] or str(_ip(match["v6"])), int(match["port"] or default_port))


def resolve(host: str) -> list[str]:
    """The host's IP addresses, in the order in which to try them."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise Misnamed(f"cannot resolve {host}; check the name, and the network") from None
    return list(dict.fromkeys(str(address[0]) for *_, address in found))


class Scope(enum.IntEnum):
    """From how far away an address means the same thing."""

    NOWHERE = 0
    MACHINE = 1
    PRIVATE = 2
    PUBLIC = 3


def scope(host: str) -> Scope:
    """Anything but a plain IP address is `NOWHERE`, since a name can change once checked."""
    ip = _ip(host)
    if isinstance(ip, ipaddress.IPv6Address) and (ip.sixtofour or ip in _NAT64):
        ip = ip.sixtofour or ipaddress.IPv4Address(ip.packed[-4:])
    if ip is None or ip.is_link_local or ip.is_multicast or str(ip) in _METADATA:
        return Scope.NOWHERE
    if ip.is_loopback:
        return Scope.MACHINE
    if ip.is_reserved or ip.packed[0] == 0:
        return Scope.NOWHERE
    return Scope.PUBLIC if ip.is_global and not _is_site_local(ip) else Scope.PRIVATE


def may_steer(speaker: str, target: str) -> bool:
    """Whether a party that we reach at `speaker` may have us connect to `target`.

    Nobody may name a place nearer to us than they are themselves. One who speaks from a strange
    address, such as a link-local one, counts as far away.
    """
    return scope(target) >= (scope(speaker) or Scope.PUBLIC)


def _is_site_local(ip: ipaddress.IPv4Address | ipaddress.IPv6Address) -> bool:
    return isinstance(ip, ipaddress.IPv6Address) and ip.is_site_local


def _ip(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        ip = ipaddress.ip_address(text)
    except ValueError:
        return None
    if isinstance(ip, ipaddress.IPv4Address):
        return ip
    return None if ip.scope_id else ip.ipv4_mapped or ip


def own_host(listen: str) -> str:
    """The best guess at where others reach a server that listens on `listen`."""
    if listen not in ("::", "0.0.0.0"):
        return listen
    ranked = [
        (has_default_route, "." in host, scope(host), host)
        for host, has_default_route in interface_addresses()
        if scope(host) >= Scope.PRIVATE
    ]
    return max(ranked)[-1] if ranked else "127.0.0.1"
