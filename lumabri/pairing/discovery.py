"""Finding the machines that show a code, by mDNS. No other module sends multicast.

An announcement has an address, a port and a random name, and says nothing of the swarm or of its
machine. Anyone can make one, so only the code proves anything.
"""

import ipaddress
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager

from zeroconf import BadTypeInNameException, IPVersion, ServiceBrowser, ServiceInfo, Zeroconf

from lumabri.errors import Unavailable
from lumabri.limits import MAX_ANNOUNCEMENTS
from lumabri.machine import interface_addresses
from lumabri.rpc.address import Address, Scope, resolve, scope
from lumabri.settings import Settings

SERVICE_TYPE = "_lumabri._tcp.local."

_VERSION = "1"
_LOOK_S = 2.0  # The question goes out at once, and again after a second.


def lan_hosts(settings: Settings) -> list[str]:
    """This machine's addresses from which it may send multicast, the default route's first.

    There are none if discovery is off, or if the machine is to listen only on loopback.
    """
    if not settings.discovery:
        return []
    interfaces = sorted(interface_addresses(), key=lambda each: not each.has_default_route)
    hosts = [host for host, _ in interfaces if _is_on_a_network(host)]
    if settings.listen is None:
        return hosts
    listening = resolve(Address.parse(settings.listen).host)[0]
    is_everywhere = ipaddress.ip_address(listening).is_unspecified
    return [host for host in hosts if is_everywhere or host == listening]


@contextmanager
def announcing(address: Address) -> Iterator[None]:
    """Announce on the network of that address alone, which must be one of `lan_hosts`."""
    name = f"lumabri-{secrets.token_hex(6)}"
    announcement = ServiceInfo(
        SERVICE_TYPE,
        f"{name}.{SERVICE_TYPE}",
        port=address.port,
        properties={"v": _VERSION},
        server=f"{name}.local.",
        parsed_addresses=[address.host],
    )
    with _mdns([address.host]) as mdns:  # It says goodbye as it closes.
        mdns.register_service(announcement, cooperating_responders=True)  # The name is unique.
        yield


def look_for_codes(settings: Settings) -> list[Address]:
    """Where to `pair` with each machine that shows a code now."""
    if not (hosts := lan_hosts(settings)):
        return []
    with _mdns(hosts) as mdns:
        names: dict[str, None] = {}
        browser = ServiceBrowser(mdns, SERVICE_TYPE, [lambda name, **_: names.setdefault(name)])
        time.sleep(_LOOK_S)
        browser.cancel()
        found = {address for name in names if (address := _address_of(name, mdns))}
    return sorted(found)[:MAX_ANNOUNCEMENTS]


def _address_of(name: str, mdns: Zeroconf) -> Address | None:
    """An answer brings all its records with it. A name that breaks the rules has none."""
    try:
        announcement = ServiceInfo(SERVICE_TYPE, name)
    except BadTypeInNameException:
        return None
    announcement.load_from_cache(mdns)
    hosts = filter(_is_on_a_network, announcement.parsed_addresses(IPVersion.V4Only))
    if announcement.port and announcement.decoded_properties.get("v") == _VERSION:
        return next((Address(host, announcement.port) for host in hosts), None)
    return None


def _is_on_a_network(host: str) -> bool:
    """Loopback is not, and nor is anything else that a peer could not have us dial."""
    return ":" not in host and scope(host) >= Scope.PRIVATE


def _mdns(hosts: list[str]) -> Zeroconf:
    try:
        return Zeroconf(hosts)
    except OSError as error:
        raise Unavailable(
            f"cannot use mDNS on UDP port 5353: {error.strerror}; use the invitation instead, "
            "which `lumabri invite` prints on the origin"
        ) from None
