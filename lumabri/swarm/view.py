"""A snapshot of the swarm, for people to look at. It has no key and no address.

`lumabri status`, `/swarm`, the page and the metrics all show this. docs/status.md explains it.
"""

from dataclasses import dataclass

HEALTHS = ("ok", "degraded", "offline", "down")


@dataclass(frozen=True)
class PeerView:
    number: int  # from 1, in the order that this chatter learned of them
    roles: tuple[str, ...]  # of "disk" and "compute"
    # A `Status` in lower case, or "loading". One that is not dialled is "listed" or "unknown".
    status: str
    latency_ms: float | None  # of a one-row call, less its compute; None until measured
    path: str | None  # "direct" or "relay"; None until connected
    experts: int  # how many it offers
    calls: int  # how many it has answered for this chatter, checks included
    standing: str  # a `Standing` in lower case: "vouched", "member", "stranger" or "unlisted"
    name: str | None = None  # what it calls itself, in a private swarm
    ram_bytes: int = 0  # of this model's weights, by its own account
    disk_bytes: int = 0
    experts_in_ram: int = 0  # how many of its experts it has RAM for
    call_ms: float | None = None  # all of a one-row call, compute included
    idle: str | None = None  # why a reply would give it no work, if it offers any
    dense_bytes: int = 0  # the slices of dense matrices that it multiplies by, out of `ram_bytes`


@dataclass(frozen=True)
class LayerView:
    layer: int
    experts: int
    covered: int  # how many of them a peer that this chatter may use can run
    replicas: int  # how many such peers hold the scarcest of them
    in_ram: int = 0  # how many of them such a peer keeps in RAM


@dataclass(frozen=True)
class LegView:
    first: int
    last: int
    peer: int | None  # None where this chatter runs the layers


@dataclass(frozen=True)
class TrackerView:
    status: str  # "up" or "down"
    silent_s: float | None = None  # None while it is up, or if it has never answered


@dataclass(frozen=True)
class FitView:
    """Where the model's experts are. The second to the fourth add up to the first."""

    expert_bytes: int = 0
    ram_bytes: int = 0  # Some usable peer keeps these in RAM.
    disk_bytes: int = 0  # Only peers that read from disk as they go hold these.
    missing_bytes: int = 0
    cache_bytes: int = 0  # This is the RAM in which the peers that read from disk cache experts.
    dense_bytes: int = 0  # This is the rest of the model.


@dataclass(frozen=True)
class SwarmView:
    model: str
    peers: tuple[PeerView, ...]
    layers: tuple[LayerView, ...]  # only those that have experts
    route: tuple[LegView, ...] = ()  # empty with spans off
    health: str = "down"  # one of `HEALTHS`
    summary: str = ""
    problems: tuple[str, ...] = ()  # Each is a sentence with its remedy.
    trackers: tuple[TrackerView, ...] = ()
    fit: FitView = FitView()


def gigabytes(size_bytes: int) -> str:
    """To three digits or so, since a test's model and a real one differ a millionfold."""
    size_gb = size_bytes / 1e9
    if size_gb >= 100:
        return f"{size_gb:,.0f} GB"
    return f"{size_gb:.3g} GB" if size_gb >= 0.01 or not size_gb else f"{size_bytes / 1e6:.2g} MB"
