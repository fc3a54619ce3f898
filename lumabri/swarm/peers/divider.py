"""Turns what has been measured of the peers and of this machine into divisions of calls."""

import random
import time
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lumabri.bitset import Bitset
from lumabri.engine.pack import Pack
from lumabri.engine.pack.layout import ExpertLayout
from lumabri.engine.seams import NO_EXPERT
from lumabri.kernels import EVERY_SLICE, SLICES, MatrixShape
from lumabri.swarm.peers.claims import Scrutiny, scrutiny_of
from lumabri.swarm.peers.contact import Contact
from lumabri.swarm.peers.division import (
    PEER_COST_S,
    Cost,
    Division,
    Machine,
    Portion,
    Team,
    cover,
    divide_experts,
    divide_slices,
    is_clearly_less,
    lay_out,
    timed,
)
from lumabri.swarm.peers.own_machine import OwnMachine
from lumabri.swarm.peers.table import PeerTable
from lumabri.swarm.peers.work import Work, expert_work, product_work

Offers = Iterable[tuple[Contact, Bitset]]

ALL_SLICES = Bitset.below(SLICES)

# Working a division out costs as much as a call. So each is used for between these two times,
# and for long enough that dividing takes one part in this many of them.
_LEAST_FRESH_S, _MOST_FRESH_S, _DIVIDING_RARITY = 0.5, 10.0, 300
_MEMORY_S = 10.0  # After this long, a peer whose dense products were slow gets another chance.
_RARITY = 20  # But no sooner than this many times what the call would take it.
_HANDLING_BYTE_S = 1e-9  # This is for encrypting and copying.
_CHECKED_AT_ONCE = 64


class ExpertLoad(NamedTuple):
    """What a call asks of a layer's experts."""

    layer: int
    rows: int
    experts: Bitset
    slots: Sequence[int] = ()  # This is how many rows each expert gets, unless all get one.

    @staticmethod
    def of(layer: int, routes: NDArray[np.int32], experts: Bitset) -> "ExpertLoad":
        slots = np.bincount(routes.ravel() - NO_EXPERT)[1:].tolist() if len(routes) > 1 else ()
        return ExpertLoad(layer, len(routes), experts, slots)

    def work(self, layout: ExpertLayout) -> Work:
        count = len(self.experts)
        slots = sum(self.slots[expert] for expert in self.experts) if self.slots else count
        return expert_work(layout, self.layer, self.rows, count, slots)


class ProductPlan(NamedTuple):
    """Who makes which slices of a product. Each peer comes with the time that it should take."""

    peers: Sequence[tuple[Contact, range, float]]
    own: Sequence[range]

    @property
    def is_ready(self) -> bool:
        return all(peer.is_ready and not peer.skewed for peer, _, _ in self.peers)


class Divider:
    """`split`, `spread` and `verify` are the settings. Any thread may use it."""

    def __init__(
        self,
        pack: Pack,
        table: PeerTable,
        own: OwnMachine,
        *,
        split: str = "auto",
        spread: bool = False,
        verify: float | None = None,
    ) -> None:
        self.pack, self.table, self.own, self.split = pack, table, own, split
        self._spread, self._verify = spread, verify
        self._teams: dict[Hashable, Team[Contact]] = {}
        self._plans: dict[Hashable, ProductPlan] = {}
        self._plans_by_shape: dict[Hashable, ProductPlan] = {}
        self._generation = table.generation
        self._cleared_at = self._fresh_until = self._dividing_s = 0.0

    # Experts

    def experts(self, load: ExpertLoad, *, fewest: bool) -> Sequence[Portion[Contact]]:
        """Among this machine and the ready peers, as far as they hold the experts."""
        if not load.experts:
            return ()
        self._expire()
        team = self._teams.get(key := (load.layer, load.rows, fewest))
        if team and load.experts <= team.held and all(peer.is_ready for peer in team.peers):
            if len(team.machines) == 1:
                return [Portion(team.machines[0], load.experts, 1)]
            return team.share_out(_fractions(load))
        began_s = time.thread_time()
        offers = [offer for offer in self.table.offers(load.layer) if offer[0].is_ready]
        if self.split == "always":
            return _in_turn(load, self._machines(load, offers))
        portions = self.divide_experts(load, offers, fewest=fewest).portions
        if portions and not self._spread:
            self._teams[key] = Team([portion.machine for portion in portions])
            self._count_dividing(began_s)
        return portions

    def divide_experts(
        self, load: ExpertLoad, offers: Offers, *, calm: bool = False, fewest: bool = False
    ) -> Division[Contact]:
        """With `calm`, each peer's path is as quick as it has been at its best."""
        needed, machines = load.experts, self._machines(load, offers, calm=calm)
        own = machines[0]
        alone = timed([Portion(own, needed, 1)]) if needed <= own.held else None
        if alone and fewest:
            return alone
        best = cover(needed, machines, spread=self._spread)
        if best.portions and not fewest:
            best = divide_experts(_fractions(load), machines, best)
        return alone if alone and not is_clearly_less(best.total_s, alone.total_s) else best

    def cover_experts(self, load: ExpertLoad, offers: Offers) -> Division[Contact]:
        """The fewest peers, without this machine."""
        return cover(load.experts, self._machines(load, offers)[1:])

    def usual_load(self, layer: int, draw: int = 0) -> ExpertLoad:
        """One row, whose experts are drawn evenly, and are the same each time."""
        layout = self.pack.experts
        experts = random.Random(draw).sample(range(layout.count), layout.top_k)
        return ExpertLoad(layer, 1, Bitset(experts))

    def _machines(
        self, load: ExpertLoad, offers: Offers, *, calm: bool = False
    ) -> list[Machine[Contact]]:
        """This machine comes first."""
        work, own = load.work(self.pack.experts), self.own
        held = own.experts(load.layer)
        own_time = Cost(own.meanwhile(load.rows).value, own.experts_s(work))
        machines = [Machine[Contact](None, held, own_time)]
        check_s = own.experts_s(_in_a_batch(work)) / _CHECKED_AT_ONCE if held else 0
        for contact, experts in offers:
            speed = contact.speed
            link_s = work.wire_bytes * speed.wire_byte_s
            path_s = (speed.latency.least if calm else speed.latency.value) + link_s
            machine = Machine(
                contact,
                experts,
                Cost(path_s, speed.experts.predict_s(work)),
                Cost(link_s),
                Cost(work.wire_bytes * _HANDLING_BYTE_S, check_s * self._is_checked(contact)),
            )
            machines.append(machine)
        return machines

    # Dense matrices

    def product(self, matrix: str, slices: range, rows: int, *, is_any_busy: bool) -> ProductPlan:
        """Among the ready peers and this machine, which has every slice.

        A plan that was made while peers had other calls is used only when they have again.
        """
        self._expire()
        plan = self._plans.get(key := (matrix, slices, rows, is_any_busy))
        if not plan or not plan.is_ready:
            plan = self._plans[key] = self._plan_like_others(*key)
        return plan

    def _plan_like_others(
        self, matrix: str, slices: range, rows: int, is_any_busy: bool
    ) -> ProductPlan:
        """Most layers have the same matrices, on the same peers."""
        layer, shape, _, size_bytes = self.pack.matrices[matrix]
        key = shape, size_bytes, slices, rows, is_any_busy, *self.table.slice_offers(layer)
        plan = self._plans_by_shape.get(key)
        if not plan or not plan.is_ready:
            began_s = time.thread_time()
            division = self.divide_product(matrix, rows, fewest=self.split == "never")
            plan = self._plans_by_shape[key] = _plan(shape, division, slices)
            self._count_dividing(began_s)
        return plan

    def divide_product(
        self, matrix: str, rows: int, *, calm: bool = False, fewest: bool = False
    ) -> Division[Contact]:
        layer, shape, *_ = self.pack.matrices[matrix]
        work = product_work(self.pack.matrices.cut(matrix, EVERY_SLICE), rows)
        own = Machine[Contact](None, ALL_SLICES, Cost(0, self.own.dense_s(work)))
        alone = timed([Portion(own, ALL_SLICES, 1)])
        if self.split != "always" and (
            fewest or alone.total_s < PEER_COST_S or not self.is_predictable(matrix)
        ):
            return alone
        peers = [
            self._multiplier(contact, held, matrix, work, calm=calm)
            for contact, held in self.table.slice_offers(layer)
            if contact.is_ready and not contact.skewed
        ]
        if self.split == "always":
            return lay_out(shape.edges, [own, *peers], [1 / (1 + len(peers))] * (1 + len(peers)))
        best = divide_slices(shape.edges, own._replace(time=Cost(0, self.own.share_s(work))), peers)
        return best if best.peers and is_clearly_less(best.total_s, alone.total_s) else alone

    def is_predictable(self, matrix: str) -> bool:
        """A byte of a router that is kept in floats takes another time than a quantised one."""
        return self.pack.quant == "f32" or not self.pack.matrices[matrix].shape.is_f32

    def stand_in(
        self, matrix: str, slices: range, rows: int, holders: Iterable[Contact]
    ) -> tuple[Contact, float] | None:
        """The nearest of those for a share that has failed, and its time, if quicker than here."""
        able = (contact for contact in holders if not contact.skewed)
        if not (contact := min(able, key=lambda each: each.speed.latency.value, default=None)):
            return None
        work = product_work(self.pack.matrices.cut(matrix, slices), rows)
        usual_s = contact.speed.latency.value + self._dense_s(contact, work)
        is_quicker = self.split == "always" or usual_s <= self.own.dense_s(work)
        return (contact, usual_s) if is_quicker else None

    def _dense_s(self, contact: Contact, work: Work) -> float:
        speed = contact.speed
        if not (measured_s := speed.dense.predict_s(work)):
            return self._guess_dense_s(contact, work)
        memory_s = max(_MEMORY_S, _RARITY * measured_s)
        if time.monotonic() < speed.dense.of(work).sampled_at + memory_s:
            return measured_s
        return min(measured_s, self._guess_dense_s(contact, work))

    def _guess_dense_s(self, contact: Contact, work: Work) -> float:
        """A peer reads as fast as for its experts, if those are in RAM."""
        speed = contact.speed
        if contact.holding and contact.holding.streamed:
            return self.own.dense_s(work)
        rate = speed.dense if speed.dense.product.value and work.rows > 1 else speed.experts
        return rate.predict_s(work, speed.experts.read.value) or self.own.dense_s(work)

    def _multiplier(
        self, contact: Contact, held: Bitset, matrix: str, work: Work, *, calm: bool
    ) -> Machine[Contact]:
        speed, shape = contact.speed, self.pack.matrices[matrix].shape
        fixed_bytes = work.rows * shape.row_bytes if shape.groups == 1 else 0
        sizes = fixed_bytes, work.wire_bytes - fixed_bytes
        link = Cost(*(size * speed.wire_byte_s for size in sizes))
        path_s = speed.latency.least if calm else speed.latency.value
        start_s = path_s + link.fixed_s + max(contact.busy_until - time.monotonic(), 0)
        check_s = self.own.dense_s(_in_a_batch(work)) / _CHECKED_AT_ONCE * self._is_checked(contact)
        handling = Cost(sizes[0] * _HANDLING_BYTE_S, sizes[1] * _HANDLING_BYTE_S + check_s)
        whole_s = self._dense_s(contact, work) + link.whole_s
        return Machine(contact, held, Cost(start_s, whole_s), link, handling)

    # Both

    def _expire(self) -> None:
        now, generation = time.monotonic(), self.table.generation
        if now > self._fresh_until or generation != self._generation:
            self._teams, self._plans, self._plans_by_shape = {}, {}, {}
            self._generation, self._dividing_s = generation, 0
            self._cleared_at, self._fresh_until = now, now + _LEAST_FRESH_S

    def _count_dividing(self, began_s: float) -> None:
        self._dividing_s += time.thread_time() - began_s
        fresh_s = min(max(_DIVIDING_RARITY * self._dividing_s, _LEAST_FRESH_S), _MOST_FRESH_S)
        self._fresh_until = self._cleared_at + fresh_s

    def _is_checked(self, contact: Contact) -> bool:
        return scrutiny_of(contact, self._verify) is Scrutiny.FULL


def _plan(shape: MatrixShape, division: Division[Contact], asked: range) -> ProductPlan:
    """A division is of all the slices, of which only some may be `asked` for."""
    wanted, peers = Bitset(asked), []
    rest = wanted
    for machine, slices, fraction in division.portions:
        for run in (slices & wanted).runs():
            if machine.peer and shape.outputs(run):
                peers.append((machine.peer, run, machine.time.at(fraction)))
                rest -= slices
    return ProductPlan(peers, [run for run in rest.runs() if shape.outputs(run)])


def _in_a_batch(work: Work) -> Work:
    """A check repeats many calls in one pass over the weights."""
    return work._replace(rows=work.rows * _CHECKED_AT_ONCE)


def _fractions(load: ExpertLoad) -> dict[int, float]:
    """The largest come first, so that small ones can even the shares out.

    Reading an expert takes about as long as multiplying four rows by it.
    """
    if not load.slots:
        return dict.fromkeys(load.experts, 1 / len(load.experts))
    sizes = {expert: max(load.slots[expert], 4) for expert in load.experts}
    total = sum(sizes.values())
    return {e: sizes[e] / total for e in sorted(sizes, key=sizes.__getitem__, reverse=True)}


def _in_turn(load: ExpertLoad, machines: Sequence[Machine[Contact]]) -> list[Portion[Contact]]:
    """Each expert goes to whichever of its holders has fewest so far."""
    parts: list[list[int]] = [[] for _ in machines]
    for expert in load.experts:
        holders = (own for own, each in zip(parts, machines, strict=True) if expert in each.held)
        min(holders, key=len, default=[]).append(expert)
    shares = zip(machines, parts, strict=True)
    return [Portion(each, Bitset(own), len(own) / len(load.experts)) for each, own in shares if own]
