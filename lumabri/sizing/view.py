"""What a chatter would have measured of a simulated swarm, and what its planner makes of that."""

import math
from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from lumabri.engine.pack import Pack
from lumabri.sizing.donors import Donors
from lumabri.sizing.hardware import Link, Machine
from lumabri.swarm.peers.contact import Contact, Status
from lumabri.swarm.peers.divider import Divider
from lumabri.swarm.peers.listing import Peer
from lumabri.swarm.peers.own_machine import OwnMachine
from lumabri.swarm.peers.speed import Rate
from lumabri.swarm.peers.table import PeerTable
from lumabri.swarm.peers.work import Work, expert_work
from lumabri.swarm.spans.estimator import Estimator
from lumabri.swarm.spans.hops import followers, forwarding_saves_s
from lumabri.swarm.spans.plan import HERE, Leg, Route, plan

_MANY_ROWS = 512
_INSTANT_S = 1e-18  # To a chatter, a time of 0 is one that it has yet to measure.


class Chatter(NamedTuple):
    """One that `has_model` on its disk runs experts too. The rest are its flag and its setting."""

    machine: Machine
    has_model: bool = False
    spans: str = "auto"
    split: str = "auto"

    def dense_s(self, work: Work, held_bytes: float) -> float:
        """`held_bytes` are all the dense weights of its route."""
        return self.machine.dense_s(work, min(self.machine.ram_bytes / held_bytes, 1))

    def experts_s(self, work: Work, pack: Pack) -> float:
        """Dense weights have the RAM first, and what is left over caches experts."""
        left_bytes = max(self.machine.ram_bytes - int(pack.slice_bytes.sum()), 0)
        cached = left_bytes / sum(map(pack.experts.file_bytes, pack.experts.layers))
        return self.machine.experts_s(work, min(cached, 1))

    def shared_s(self, pack: Pack, rows: int) -> float:
        """For a layer's shared experts, which it runs while peers run the routed ones."""
        shared = (each for name, each in pack.matrices.items() if is_shared_expert(name))
        size_bytes = sum(matrix.size_bytes for matrix in shared) / len(pack.experts.layers)
        return self.machine.dense_s(Work(size_bytes, rows))


def is_shared_expert(matrix: str) -> bool:
    return "shared" in matrix


class _ReadyContact(Contact):
    status, barred = Status.READY, False


class _SimulatedTable(PeerTable):
    """It has called every donor, and has no tracker."""

    def __init__(self, donors: Donors, link: Link) -> None:
        self.contacts, self.generation, layout = {}, 0, donors.pack.experts
        up_bytes = layout.shape.row_bytes
        wire_bytes = expert_work(layout, layout.layers[0], 1, 1, 1).wire_bytes
        bytes_s = link.path_s(up_bytes, wire_bytes - up_bytes) - link.path_s()
        for key, donor in donors.by_key.items():
            holding = donor.holding
            contact = _ReadyContact(len(self.contacts), Peer(key, (), (), (holding,)), None)  # type: ignore[arg-type]
            contact.offer(None, holding)
            contact.speed.latency.add(link.path_s())
            contact.speed.wire_byte.add(bytes_s / wire_bytes + _INSTANT_S)
            _measure(contact.speed.experts, donor.experts_s)
            _measure(contact.speed.dense, donor.machine.dense_s)
            self.contacts[contact.id] = contact
        self._index()


class View:
    """`forwarded` has the legs of the `route` whose rows come straight from the holder before."""

    def __init__(self, donors: Donors, chatter: Chatter, link: Link) -> None:
        self._chatter = chatter
        self._pack = pack = donors.pack
        self._table = table = _SimulatedTable(donors, link)
        ram_bytes, read_bytes_s = int(chatter.machine.ram_bytes), chatter.machine.experts.bytes_s
        self._own = OwnMachine(pack, ram_bytes, read_bytes_s, runs_experts=chatter.has_model)
        dense_bytes = int(pack.slice_bytes.sum())
        _measure(self._own.expert_rate, lambda work: chatter.experts_s(work, pack))
        _measure(self._own.dense_rate, lambda work: chatter.dense_s(work, dense_bytes))

        experts = "auto" if chatter.has_model else "remote"
        estimator = Estimator(self.divider(1, chatter.split), experts=experts, spans=chatter.spans)
        between_s = replace(link, rtt_s=link.hop_rtt_s).path_s()
        saving_s = forwarding_saves_s(link.path_s(), link.path_s(), between_s)
        hops = followers(list(table.contacts.values()))
        savings_s = {(sender.id, receiver.id): saving_s for sender, receiver in hops}
        here = Leg(range(pack.layer_count), HERE)
        estimates = replace(estimator.estimates(), savings_s=savings_s)
        self.route: Route = plan(estimates, here.layers) or (here,)
        self.forwarded = {
            leg for before, leg in pairwise(self.route) if before.remote and leg.remote and saving_s
        }

    def divider(self, rows: int, split: str) -> Divider:
        """As it is once passes of so many rows have run."""
        meanwhile = self._own.meanwhile(rows)
        meanwhile.value = self._chatter.shared_s(self._pack, rows)
        return Divider(self._pack, self._table, self._own, split=split, verify=0)


def _measure(rate: Rate, time_s: Callable[[Work], float]) -> None:
    for work in Work(1, 1), Work(1, _MANY_ROWS):
        rate.record(work, time_s(work) + _INSTANT_S)
    for median in rate.read, rate.short_product, rate.product:
        median.sampled_at = math.inf  # It must not be forgotten, however slowly this runs.
