"""Makes a `SwarmView` from the table of peers."""

import numpy as np

from lumabri.bitset import Bitset
from lumabri.swarm.peers.replica import Replica, Status
from lumabri.swarm.peers.table import ReplicaTable
from lumabri.swarm.spans.plan import Leg, Route
from lumabri.swarm.view import LayerView, LegView, PeerView, SwarmView

_USABLE = (Status.NEW, Status.READY, Status.LATE, Status.SPARE)


def snapshot(model: str, table: ReplicaTable, route: Route) -> SwarmView:
    listed, replicas = table.listed, {r.listing.key: r for r in table.replicas.values()}
    disks = {p.key for p in listed if any(h.version.root == table.root for h in p.files)}
    donors = {p.key for p in listed if any(h.version.root == table.root for h in p.experts)}
    donors |= {key for key, replica in replicas.items() if replica.held}
    peers = (
        _peer(number, key in disks, replicas.get(key) if key in donors else None)
        for key, number in sorted(table.numbers.items(), key=lambda pair: pair[1])
        if key in disks or key in donors
    )
    layers = (_layer(table, layer) for layer in table.terms.layout.layers)
    return SwarmView(model, tuple(peers), tuple(layers), tuple(_leg(table, leg) for leg in route))


def _leg(table: ReplicaTable, leg: Leg) -> LegView:
    peer = table.replicas[leg.place].number if leg.remote else None
    return LegView(leg.layers[0], leg.layers[-1], peer)


def _peer(number: int, disk: bool, replica: Replica | None) -> PeerView:
    roles = ("disk",) * disk
    if replica is None:
        return PeerView(number, roles, "listed", None, None, 0, 0)
    link = replica.link
    return PeerView(
        number,
        (*roles, "compute"),
        replica.status.name.lower() if replica.held else "loading",
        replica.pace.latency_s * 1000 or None,
        ("relay" if link.relayed else "direct") if link else None,
        replica.held.bit_count(),
        replica.calls,
    )


def _layer(table: ReplicaTable, layer: int) -> LayerView:
    count = table.terms.layout.count
    replicas = np.zeros(count, np.int32)
    for replica, experts in table.holders(layer):
        if replica.status in _USABLE:
            replicas += Bitset.from_bits(experts).mask(count)
    return LayerView(layer, count, int(np.count_nonzero(replicas)), int(replicas.min()))
