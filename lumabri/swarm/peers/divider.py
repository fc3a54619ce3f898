"""Turns what has been measured of the peers and of this machine into divisions of calls."""

import random
import time
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

from lumabri.bitset import Bitset
from lumabri.engine.pack import Pack
from lumabri.engine.pack.layout import ExpertLayout
from lumabri.kernels import SLICES
from lumabri.swarm.peers.claims import Scrutiny, scrutiny_of
from lumabri.swarm.peers.contact import Contact, Status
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

_FRESH_S = 0.5  # Working a division out costs as much as a call, so each is used this long.
_MEMORY_S = 10.0  # After this long, a peer whose dense products were slow gets another chance.
_RARITY = 20  # But no sooner than this many times what the call would take it.
_HANDLING_BYTE_S = 1e-9  # This is for encrypting and copying.
_CHECKED_AT_ONCE = 64


class ExpertLoad(NamedTuple):
    """What a call asks of a layer's experts."""

    layer: int
    rows: int
    slots: Mapping[int, int]  # This is how many rows each expert gets.

    def work(self, layout: ExpertLayout) -> Work:
        return expert_work(layout, self.layer, self.rows, len(self.slots), sum(self.slots.values()))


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
        # While this is off, `experts` and `product` choose as few machines as can be.
        self.is_on = split != "never"
        self._spread, self._verify = spread, verify
        self._teams: dict[Hashable, Team[Contact]] = {}
        self._products: dict[Hashable, Sequence[Portion[Contact]]] = {}
        self._fresh_until = 0.0

    # Experts

    def experts(self, load: ExpertLoad, offers: Callable[[], Offers]) -> Sequence[Portion[Contact]]:
        """Among this machine and the peers of the `offers`, as far as they hold the experts."""
        if not load.slots:
            return ()
        if self.split == "always":
            return _in_turn(load, self._machines(load, offers()))
        self._expire()
        team = self._teams.get(key := (load.layer, load.rows, self.is_on))
        if team and Bitset(load.slots) <= team.held and _are_ready(team.machines):
            return team.share_out(_fractions(load))
        portions = self.divide_experts(load, offers(), fewest=not self.is_on).portions
        if portions and not self._spread:
            self._teams[key] = Team([portion.machine for portion in portions])
        return portions

    def divide_experts(
        self, load: ExpertLoad, offers: Offers, *, calm: bool = False, fewest: bool = False
    ) -> Division[Contact]:
        """With `calm`, each peer's path is as quick as it has been at its best."""
        needed, machines = Bitset(load.slots), self._machines(load, offers, calm=calm)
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
        return cover(Bitset(load.slots), self._machines(load, offers)[1:])

    def usual_load(self, layer: int, draw: int = 0) -> ExpertLoad:
        """One row, whose experts are drawn evenly, and are the same each time."""
        layout = self.pack.experts
        experts = random.Random(draw).sample(range(layout.count), layout.top_k)
        return ExpertLoad(layer, 1, dict.fromkeys(experts, 1))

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

    def product(self, matrix: str, rows: int) -> Sequence[Portion[Contact]]:
        """Among this machine, which has every slice and comes last, and the ready peers."""
        self._expire()
        portions = self._products.get(key := (matrix, rows, self.is_on))
        if not portions or not _are_ready([portion.machine for portion in portions]):
            portions = self.divide_product(matrix, rows, fewest=not self.is_on).portions
            self._products[key] = portions
        return portions

    def divide_product(
        self, matrix: str, rows: int, *, calm: bool = False, fewest: bool = False
    ) -> Division[Contact]:
        layer, shape, *_ = self.pack.matrices[matrix]
        work = product_work(self.pack.matrices[matrix], rows)
        own = Machine[Contact](None, ALL_SLICES, Cost(0, self.own.dense_s(work)))
        is_worth_it = self.split == "always" or (not fewest and own.time.whole_s > PEER_COST_S)
        offers = self.table.slice_offers(layer) if is_worth_it else ()
        peers = [
            self._multiplier(contact, held, matrix, work, calm=calm)
            for contact, held in offers
            if contact.status is Status.READY and not contact.skewed
        ]
        if self.split == "always":
            return lay_out(shape.edges, [own, *peers], [1 / (1 + len(peers))] * (1 + len(peers)))
        return divide_slices(shape.edges, own, peers)

    def dense_s(self, contact: Contact, work: Work) -> float:
        """Until it has multiplied, a peer reads as fast as for its experts, if those are in RAM."""
        speed = contact.speed
        measured_s = speed.dense.predict_s(work)
        if time.monotonic() < speed.dense.read.sampled_at + max(_MEMORY_S, _RARITY * measured_s):
            return measured_s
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
        whole_s = self.dense_s(contact, work) + link.whole_s
        return Machine(contact, held, Cost(start_s, whole_s), link, handling)

    # Both

    def _expire(self) -> None:
        if (now := time.monotonic()) > self._fresh_until:
            self._teams, self._products, self._fresh_until = {}, {}, now + _FRESH_S

    def _is_checked(self, contact: Contact) -> bool:
        return scrutiny_of(contact, self._verify) is Scrutiny.FULL


def _are_ready(machines: Sequence[Machine[Contact]]) -> bool:
    return all(not each.peer or each.peer.status is Status.READY for each in machines)


def _in_a_batch(work: Work) -> Work:
    """A check repeats many calls in one pass over the weights."""
    return work._replace(rows=work.rows * _CHECKED_AT_ONCE)


def _fractions(load: ExpertLoad) -> dict[int, float]:
    """The largest come first, so that small ones can even the shares out.

    Reading an expert takes about as long as multiplying four rows by it.
    """
    if load.rows == 1:
        return dict.fromkeys(load.slots, 1 / len(load.slots))
    sizes = {expert: max(rows, 4) for expert, rows in load.slots.items()}
    total = sum(sizes.values())
    return {e: sizes[e] / total for e in sorted(sizes, key=sizes.__getitem__, reverse=True)}


def _in_turn(load: ExpertLoad, machines: Sequence[Machine[Contact]]) -> list[Portion[Contact]]:
    """Each expert goes to whichever of its holders has fewest so far."""
    parts: list[list[int]] = [[] for _ in machines]
    for expert in load.slots:
        holders = (own for own, each in zip(parts, machines, strict=True) if expert in each.held)
        min(holders, key=len, default=[]).append(expert)
    shares = zip(machines, parts, strict=True)
    return [Portion(each, Bitset(own), len(own) / len(load.slots)) for each, own in shares if own]
