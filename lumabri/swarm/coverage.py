"""How much of a model the swarm holds, by its peers' own account. These functions are pure."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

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
    """These are among the fields of `lumabri status --json`."""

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
            direct = (str(endpoint.address) for endpoint in peer.endpoints if not endpoint.relayed)
            members.append(
                Member(
                    key=peer.key.hex(),
                    addresses=list(dict.fromkeys(direct)),
                    relayed=any(endpoint.relayed for endpoint in peer.endpoints),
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
    copies = count_copies(total, (held for claimed, held in claims if claimed == total))
    return Coverage(total, int(np.count_nonzero(copies)), int(np.count_nonzero(copies > 1)))


def count_copies(total: int, holdings: Iterable[Bitset]) -> NDArray[np.int32]:
    """For each piece or expert, how many of the holdings have it."""
    copies = np.zeros(total, np.int32)
    for held in holdings:
        copies += held.mask(total)
    return copies
