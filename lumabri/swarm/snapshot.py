"""Makes a `SwarmView` from the table of peers."""

import numpy as np

from lumabri.engine.pack.layout import ExpertLayout
from lumabri.swarm.coverage import count_copies
from lumabri.swarm.peers.contact import Contact
from lumabri.swarm.peers.table import PeerTable
from lumabri.swarm.spans.plan import Leg, Route
from lumabri.swarm.view import LayerView, LegView, PeerView, SwarmView


def snapshot(table: PeerTable, layout: ExpertLayout, route: Route) -> SwarmView:
    contacts = sorted(table.contacts.values(), key=lambda contact: contact.number)
    return SwarmView(
        table.version.name,
        tuple(_peer(contact) for contact in contacts if contact.files or contact.holding),
        tuple(_layer(table, layer, layout.count) for layer in layout.layers),
        tuple(_leg(table, leg) for leg in route),
    )


def _leg(table: PeerTable, leg: Leg) -> LegView:
    contact = table.contacts.get(leg.place)
    return LegView(leg.layers[0], leg.layers[-1], contact.number if contact else None)


def _peer(contact: Contact) -> PeerView:
    link, status = contact.executor.link, "listed"
    if contact.holding:
        status = contact.status.name.lower() if contact.held else "loading"
    return PeerView(
        number=contact.number,
        roles=("disk",) * bool(contact.files) + ("compute",) * bool(contact.holding),
        status=status,
        latency_ms=contact.speed.latency.value * 1000 or None,
        path=("relay" if link.relayed else "direct") if link else None,
        experts=len(contact.held),
        calls=contact.calls,
        standing=contact.standing.name.lower(),
    )


def _layer(table: PeerTable, layer: int, count: int) -> LayerView:
    usable = (held for contact, held in table.offers(layer) if contact.status.is_promising)
    copies = count_copies(count, usable)
    return LayerView(layer, count, int(np.count_nonzero(copies)), int(copies.min()))
