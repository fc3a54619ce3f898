"""How much of a model the swarm holds, by its peers' own account. A pure function."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from lumabri.bitset import Bitset
from lumabri.swarm.peers.listing import Peer
from lumabri.trust.version import Version


@dataclass(frozen=True)
class Coverage:
    """How many pieces or experts there are, how many some peer holds, and how many two do."""

    total: int = 0
    held: int = 0
    replicated: int = 0


@dataclass(frozen=True)
class Member:
    key: str
    addresses: list[str]
    relayed: bool
    pieces: int
    experts: int


@dataclass(frozen=True)
class Census:
    """The fields are those of `lumabri status --json`."""

    name: str
    root: str
    serial: int
    operator_key: str
    pieces: Coverage
    experts: Coverage
    peers: list[Member]


def take_census(version: Version, peers: Sequence[Peer]) -> Census:
    members: list[Member] = []
    piece_claims: list[tuple[int, Bitset]] = []
    expert_claims: list[tuple[int, Bitset]] = []
    for peer in peers:
        files = next((h for h in peer.files if h.version.root == version.root), None)
        experts = next((h for h in peer.experts if h.version.root == version.root), None)
        if files:
            piece_claims.append((files.piece_count, files.held))
        if experts:
            expert_claims.append((len(experts.layers) * experts.per_layer, experts.held))
        if files or experts:
            members.append(
                Member(
                    key=peer.key.hex(),
                    addresses=[str(route.address) for route in peer.routes if not route.relayed],
                    relayed=any(route.relayed for route in peer.routes),
                    pieces=len(files.held) if files else 0,
                    experts=len(experts.held) if experts else 0,
                )
            )
    return Census(
        name=version.name,
        root=version.root.hex(),
        serial=version.serial,
        operator_key=version.operator_key.hex(),
        pieces=_coverage(piece_claims),
        experts=_coverage(expert_claims),
        peers=members,
    )


def _coverage(claims: Sequence[tuple[int, Bitset]]) -> Coverage:
    """Each claim is a total and a set. Where totals differ, the commonest is believed."""
    if not claims:
        return Coverage()
    [(total, _)] = Counter(total for total, _ in claims).most_common(1)
    once = twice = Bitset()
    for held in (held for claimed_total, held in claims if claimed_total == total):
        once, twice = once | held, twice | once & held
    return Coverage(total, len(once), len(twice))
