"""What a chatter would know of simulated donors, and the route that its planner would take."""

from collections import defaultdict

from lumabri.bitset import Bitset
from lumabri.sizing.donors import Donors
from lumabri.sizing.hardware import Link, Machine
from lumabri.swarm.peers.contact import Contact, Status
from lumabri.swarm.peers.divider import Divider
from lumabri.swarm.peers.listing import Peer
from lumabri.swarm.peers.own_machine import OwnMachine
from lumabri.swarm.peers.table import PeerTable
from lumabri.swarm.peers.work import expert_work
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
        self._slices_by_layer = {}
        layout = donors.pack.experts
        for key, donor in donors.by_key.items():
            holding = donor.holding
            contact = _ReadyContact(len(self.contacts), Peer(key, (), (), (holding,)), None)  # type: ignore[arg-type]
            contact.offer(None, holding)
            compute_s = donor.experts_s(layout.top_k * layout.mean_bytes)
            elapsed_s = link.path_s(layout.shape.row_bytes, 4 * layout.shape.width) + compute_s
            work = expert_work(layout, layout.layers[0], 1, layout.top_k, layout.top_k)
            contact.speed.record_call(
                contact.speed.experts, work._replace(wire_bytes=0), elapsed_s, compute_s
            )
            self.contacts[contact.id] = contact
            for layer, experts in contact.experts.items():
                self._by_layer[layer].append((contact, experts))


def divider_of(donors: Donors, table: SimulatedTable, chatter: Machine) -> Divider:
    own = OwnMachine(donors.pack, int(chatter.ram_bytes), runs_experts=False)
    return Divider(donors.pack, table, own, split="never", verify=0)


def route_of(
    donors: Donors, table: SimulatedTable, chatter: Machine, link: Link, spans: str
) -> tuple[Route, Hops]:
    """With `--experts remote`."""
    pack = donors.pack
    here = Leg(range(pack.layer_count), HERE)
    estimator = Estimator(divider_of(donors, table, chatter), experts="remote", spans=spans)
    estimator.estimates()
    estimator.hops = Hops(unmeasured_s=link.hop_rtt_s + link.call_s)
    for _ in range(_SAMPLES):
        estimator.record(here, chatter.read_s(pack.dense_bytes(here.layers)))
    return plan(estimator.estimates(), here.layers) or (here,), estimator.hops
