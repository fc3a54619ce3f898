"""A snapshot of the swarm, for people to look at. Peers are numbered, never named."""

from dataclasses import dataclass


@dataclass(frozen=True)
class PeerView:
    number: int  # from 1, in the order that this chatter learned of them
    roles: tuple[str, ...]  # of "disk" and "compute"
    status: str  # a `Status` in lower case, "loading", or "listed" for one that only holds files
    latency_ms: float | None  # of a one-row call, less its compute; None until measured
    path: str | None  # "direct" or "relay"; None until connected
    experts: int  # how many it offers
    calls: int  # how many it has answered for this chatter, checks included
    standing: str  # a `Standing` in lower case: "vouched", "member", "stranger" or "unlisted"


@dataclass(frozen=True)
class LayerView:
    layer: int
    experts: int
    covered: int  # how many of them a peer that this chatter may use can run
    replicas: int  # how many such peers hold the scarcest of them


@dataclass(frozen=True)
class LegView:
    first: int
    last: int
    peer: int | None  # None where this chatter runs the layers


@dataclass(frozen=True)
class SwarmView:
    model: str
    peers: tuple[PeerView, ...]
    layers: tuple[LayerView, ...]  # only those that have experts
    route: tuple[LegView, ...] = ()  # empty with spans off
