"""What a chatter would know of simulated donors, and the route that its planner would take."""

from collections import defaultdict

from lumabri.bitset import Bitset
from lumabri.sizing.donors import Donors
from lumabri.sizing.hardware import Link, Machine
from lumabri.swarm.peers.contact import Contact, Status
from lumabri.swarm.peers.listing import Peer
from lumabri.swarm.peers.table import PeerTable
from lumabri.swarm.spans.estimator import Estimator
from lumabri.swarm.spans.hops import Hops
from lumabri.swarm.spans.plan import HERE, Leg, Route, plan

_SAMPLES = 9  # This fills the windows over which a chatter takes its medians.


class _ReadyContact(Contact):
    status, barred = Status.READY, False


class SimulatedTable(PeerTable):
    """It has probed every donor, and has no tracker."""

    def __init__(self, donors: Donors, link: Link) -> None:
        self.contacts, self._by_layer = {}, defaultdict[int, list[tuple[Contact, Bitset]]](list)
        layout = donors.pack.experts
        for key, donor in donors.by_key.items():
            holding = donors.holding(donor)
            contact = _ReadyContact(len(self.contacts), Peer(key, (), (), (holding,)), None)  # type: ignore[arg-type]
            contact.offer(None, holding)
            compute_s = donor.experts_s(layout.top_k * layout.mean_bytes)
            elapsed_s = link.path_s(layout.shape.row_bytes, 4 * layout.shape.width) + compute_s
            contact.speed.record_call(layout.top_k, elapsed_s, compute_s)
            self.contacts[contact.id] = contact
            for layer, experts in contact.experts.items():
                self._by_layer[layer].append((contact, experts))


def route_of(
    donors: Donors, table: SimulatedTable, chatter: Machine, link: Link, spans: str
) -> tuple[Route, Hops]:
    """With `--experts remote`."""
    pack = donors.pack
    here = Leg(range(pack.layer_count), HERE)
    estimator = Estimator(pack, table, int(chatter.ram_bytes), experts="remote", spans=spans)
    estimator.hops = Hops(unmeasured_s=link.hop_rtt_s + link.call_s)
    for _ in range(_SAMPLES):
        estimator.record(here, chatter.read_s(pack.dense_bytes(here.layers)))
    return plan(estimator.estimates(), here.layers) or (here,), estimator.hops
