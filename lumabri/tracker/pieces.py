"""Which pieces each disk donor should fetch next: the rarest. A pure function."""

from collections.abc import Mapping

import numpy as np

from lumabri.bitset import Bitset
from lumabri.limits import MIB
from lumabri.tracker.holdings import FileHolding

_BATCH_BYTES = 256 * MIB
_LEAST_BATCHES = 8


def assign_pieces(holdings: Mapping[bytes, FileHolding]) -> dict[bytes, Bitset]:
    """Give each donor of one version a batch to fetch. It keeps all that it holds.

    Batches are small, so that donors who join together each take a part from the origin. A piece
    on its way to its first donor is given to no other: they get it from that donor afterwards.
    """
    donors = {key: holding for key, holding in sorted(holdings.items()) if holding.quota_bytes}
    if not donors:
        return {}
    count = next(iter(donors.values())).piece_count
    available = donated = under_way = Bitset()
    for holding in holdings.values():
        available |= holding.held
        if holding.is_donor:
            donated |= holding.held

    shares = {}
    replicas = np.zeros(count, np.int32)
    for key, holding in holdings.items():
        share = Bitset()
        if key in donors:
            if _room(holding):
                share = (holding.claimed & available) - holding.held
            shares[key] = share
            under_way |= share
        replicas += (holding.held | share).mask(count)

    for key, donor in donors.items():
        offered = available - donor.held - (under_way - donated)
        room = _room(donor)
        if shares[key] or not offered or not room:
            continue
        batch = min(room, -(-count // _LEAST_BATCHES), -(-_BATCH_BYTES // donor.piece_bytes))
        candidates = np.flatnonzero(offered.mask(count))
        rarest = candidates[np.argsort(replicas[candidates], kind="stable")[:batch]]
        replicas[rarest] += 1
        shares[key] = Bitset(rarest.tolist())
        under_way |= shares[key]
    return shares


def _room(donor: FileHolding) -> int:
    return max(0, donor.quota_bytes // donor.piece_bytes - len(donor.held))
