"""Predicts one conversation's decode speed, and a swarm's coverage, from a model's shape.

Every decision is the product's own: each donor's budget, the tracker's placement, the route that
the chatter plans, and the peers that it calls. Only the clock is a model. A machine takes a time
for each byte of weights that it reads, and a call takes a round trip, an overhead, and its bytes
on the chatter's link. Tokens choose their experts uniformly.
"""

import random
import statistics
import sys
from collections import defaultdict
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import NamedTuple

from lumabri.bitset import Bitset
from lumabri.engine.pack import Pack
from lumabri.engine.pack.layout import ENDS_FILE
from lumabri.peer.compute.budget import HoldOptions, Room, budget, dense_costs, whole_layers
from lumabri.peer.role import FILE_RAM_SHARE
from lumabri.rpc.span_wire import Boundary
from lumabri.swarm.peers.choice import PEER_COST_S, Candidate, choose
from lumabri.swarm.peers.contact import Contact, Status
from lumabri.swarm.peers.listing import Peer
from lumabri.swarm.spans.estimator import Estimator
from lumabri.swarm.spans.plan import HERE, Leg, plan
from lumabri.tracker.holdings import ExpertHolding
from lumabri.tracker.placement import assign_experts
from lumabri.trust.version import Version

_VERSION = Version("simulated", bytes(32), 1, bytes(32), b"")
_TOKENS = 16
_SAMPLES = 9  # fills the windows over which a chatter takes its medians
_AUTO = HoldOptions(hold="auto")


@dataclass(frozen=True)
class Machine:
    ram_bytes: int  # that it can spare for weights
    ram_bytes_s: float  # of weights, while it decodes
    disk_bytes_s: float = 2e9

    def read_s(self, size_bytes, resident=1.0):
        """`resident` is the share of those bytes that it has in RAM."""
        return size_bytes * (1 / self.ram_bytes_s + (1 - resident) / self.disk_bytes_s)


@dataclass(frozen=True)
class Link:
    """From the chatter to every peer. They share its bandwidth."""

    rtt_s: float
    up_bits_s: float = float("inf")
    down_bits_s: float = float("inf")
    call_s: float = 0.0005  # both ends' own work, as probes in quick succession see it
    wake_s: float = 0.002  # and what a call after a pause takes besides, fitted to Granite's runs

    def path_s(self, up_bytes, down_bytes):
        transfer_s = 8 * (up_bytes / self.up_bits_s + down_bytes / self.down_bits_s)
        return self.rtt_s + self.call_s + transfer_s


class Prediction(NamedTuple):
    tok_s: float
    round_trips: int
    route: tuple[Leg, ...]
    chatter_bytes: int  # of weights that it reads for every token


class _Donor(NamedTuple):
    machine: Machine
    room: Room
    limits: tuple
    offer: ExpertHolding

    def experts_s(self, size_bytes):
        resident = min(self.limits.resident / max(len(self.offer.held), 1), 1)
        return self.machine.read_s(size_bytes, resident)


class _ReadyContact(Contact):
    """A peer that has answered its probes."""

    status, barred = Status.READY, False


class Simulation:
    """Only the sizes of the pack's files are used, so it may be a hollow one."""

    def __init__(self, pack: Pack):
        self.pack, self.layout, self.donors = pack, pack.experts, {}
        layers = Bitset(self.layout.layers)
        self._nothing = ExpertHolding(_VERSION, layers, self.layout.count, held=Bitset())
        self._dense_bytes = [pack.dense_extent(i).size for i in range(pack.layer_count)]
        self._active_bytes = self.layout.top_k * self.layout.shape.size_bytes
        # Of the embedding, a token reads one row.
        self._head_bytes = pack.store.sizes[ENDS_FILE] // (2 - pack.family.tie_word_embeddings)
        self._joined = 0

    @property
    def token_bytes(self):
        """The weights that one token reads."""
        experts_bytes = len(self.layout.layers) * self._active_bytes
        return self._head_bytes + sum(self._dense_bytes) + experts_bytes

    @property
    def coverage(self):
        """The share of the experts that some donor holds."""
        held = Bitset()
        for donor in self.donors.values():
            held |= donor.offer.held
        return len(held) / len(self._nothing.every_expert)

    def join(self, machine, holding=_AUTO):
        room = Room(int((1 - FILE_RAM_SHARE) * machine.ram_bytes), sys.maxsize)
        limits = budget(holding, self.layout, room, dense_costs(self.pack))
        if limits.capacity < len(limits.allowed):
            offer = replace(self._nothing, capacity=limits.capacity, allowed=limits.allowed)
        else:
            offer = replace(self._nothing, held=limits.allowed)
        self._joined += 1
        self.donors[self._joined.to_bytes(32)] = _Donor(machine, room, limits, offer)
        self.place()

    def place(self):
        """What the tracker does after a peer has joined, or a lease has ended."""
        offers = {key: donor.offer for key, donor in self.donors.items()}
        for key, share in assign_experts(offers).items():
            offer = replace(offers[key], held=share, claimed=share)
            self.donors[key] = self.donors[key]._replace(offer=offer)

    def without(self, keys):
        """The swarm just after these donors have gone."""
        rest = Simulation(self.pack)
        rest.donors = {key: donor for key, donor in self.donors.items() if key not in keys}
        rest._joined = self._joined
        return rest

    def alone_tok_s(self, machine):
        """With no swarm. Dense weights have the RAM first, and what is left over caches experts."""
        dense_bytes = self._head_bytes + sum(self._dense_bytes)
        all_bytes = sum(map(self.layout.file_bytes, self.layout.layers))
        cached = min(max(machine.ram_bytes - dense_bytes, 0) / all_bytes, 1)
        dense_s = machine.read_s(dense_bytes, min(machine.ram_bytes / dense_bytes, 1))
        return 1 / (dense_s + machine.read_s(self.token_bytes - dense_bytes, cached))

    def predict(self, chatter, link, spans="auto"):
        """With `--experts remote`. `None` if some expert has no holder."""
        if self.coverage < 1:
            return None
        table = self._table(link)
        route = self._route(table, chatter, spans)
        here = [layer for leg in route if not leg.remote for layer in leg.layers]
        calling = [layer for layer in here if layer in self.layout.layers]
        spanning = [leg for leg in route if leg.remote]

        own_bytes = self._head_bytes + sum(self._dense_bytes[layer] for layer in here)
        token_s = chatter.read_s(own_bytes, min(chatter.ram_bytes / own_bytes, 1))
        for leg in spanning:
            ends = (Boundary(self.pack.family, i) for i in (leg.layers.start, leg.layers.stop))
            token_s += link.path_s(*(end.row_bytes for end in ends)) + self._span_s(leg)
        draw = random.Random(0)
        for layer in calling:
            waits_s = (self._call_s(table, layer, link, draw) for _ in range(_TOKENS))
            token_s += statistics.mean(waits_s)
        trips = len(spanning) + len(calling)
        return Prediction(1 / (token_s + trips * link.wake_s), trips, route, own_bytes)

    def _table(self, link):
        """What a chatter's table of peers would hold, once it had probed them all."""
        shape, by_layers = self.layout.shape, defaultdict(list)
        table = SimpleNamespace(contacts={}, offers=by_layers.__getitem__)
        for key, donor in self.donors.items():
            held = donor.offer.by_layer(self.layout.layers)
            whole = whole_layers(self.pack, held, donor.room, donor.limits).resident
            holding = replace(donor.offer, whole_layers=whole)
            listing = Peer(key, (), (), (holding,))
            contact = table.contacts[key.hex()] = _ReadyContact(len(table.contacts), listing, None)
            contact.offer(None, holding)
            compute_s = donor.experts_s(self._active_bytes)
            elapsed_s = link.path_s(shape.row_bytes, 4 * shape.width) + compute_s
            contact.speed.record_call(self.layout.top_k, elapsed_s, compute_s)
            for layer, experts in contact.experts.items():
                by_layers[layer].append((contact, experts))
        return table

    def _route(self, table, chatter, spans):
        layers = range(self.pack.layer_count)
        here = Leg(layers, HERE)
        if spans == "never":
            return (here,)
        estimator = Estimator(self.pack, table, chatter.ram_bytes, experts="remote", spans=spans)
        for _ in range(_SAMPLES):
            estimator.record(here, chatter.read_s(sum(self._dense_bytes)))
        return plan(estimator.estimates(), layers)

    def _span_s(self, leg):
        donor = self.donors[bytes.fromhex(leg.place)]
        dense_s = donor.machine.read_s(sum(self._dense_bytes[layer] for layer in leg.layers))
        mixtures = sum(layer in self.layout.layers for layer in leg.layers)
        return dense_s + donor.experts_s(mixtures * self._active_bytes)

    def _call_s(self, table, layer, link, draw):
        """One token's wait for a layer's experts, whose executors work at the same time."""
        layout, shape = self.layout, self.layout.shape
        needed = Bitset(draw.sample(range(layout.count), layout.top_k))
        candidates = (
            Candidate(contact.key, held, contact.speed.predict_call_s)
            for contact, held in table.offers(layer)
        )
        parts = choose(needed, layout.top_k, candidates)
        compute_s = max(
            self.donors[key].experts_s(len(experts) * shape.size_bytes) for key, experts, _ in parts
        )
        path_s = link.path_s(len(parts) * shape.row_bytes, len(parts) * 4 * shape.width)
        return path_s + compute_s + PEER_COST_S * (len(parts) - 1)
