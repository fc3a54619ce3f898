"""Simulated donors. Their budgets and their placement are the product's own."""

import sys
from dataclasses import replace
from typing import NamedTuple

from lumabri.bitset import Bitset
from lumabri.engine.pack import Pack
from lumabri.errors import BadInput
from lumabri.limits import MAX_PEERS
from lumabri.peer.compute.budget import Budget, HoldOptions, Room, budget, dense_costs, whole_layers
from lumabri.peer.role import FILE_RAM_SHARE
from lumabri.sizing.hardware import Machine
from lumabri.tracker.holdings import ExpertHolding
from lumabri.tracker.placement import Placement
from lumabri.trust.version import Version

_VERSION = Version("simulated", bytes(32), 1, bytes(32), b"")
_AUTO = HoldOptions(hold="auto")


class Donor(NamedTuple):
    machine: Machine
    room: Room
    limits: Budget
    offer: ExpertHolding

    def experts_s(self, size_bytes: float, work_bytes: float = 0) -> float:
        resident = min(self.limits.resident / max(len(self.offer.held), 1), 1)
        return self.machine.read_s(size_bytes, resident, work_bytes)


class Donors:
    """Only the sizes of the pack's files are used."""

    def __init__(self, pack: Pack, *, are_distant: bool = False) -> None:
        self.pack, self.by_key = pack, dict[bytes, Donor]()
        layers, count = Bitset(pack.experts.layers), pack.experts.count
        self._nothing = ExpertHolding(_VERSION, layers, count, Bitset(), is_distant=are_distant)
        self._placement, self._joined = Placement(self._nothing), 0

    def __len__(self) -> int:
        return len(self.by_key)

    @property
    def coverage(self) -> float:
        """The share of the experts that some donor holds."""
        held = Bitset().union(*(donor.offer.held for donor in self.by_key.values()))
        return len(held) / len(self._nothing.every_expert)

    def join(self, machine: Machine, holding: HoldOptions = _AUTO) -> None:
        if len(self) == MAX_PEERS:
            raise BadInput(f"a swarm has at most {MAX_PEERS:,} peers; give each donor more RAM")
        room = Room(int((1 - FILE_RAM_SHARE) * machine.ram_bytes), sys.maxsize)
        try:
            limits = budget(holding, self.pack.experts, room, dense_costs(self.pack))
        except BadInput:  # Its remedy is for a real machine.
            raise BadInput("such a donor has no room for one expert; give each more RAM") from None
        if limits.capacity < len(limits.allowed):
            offer = replace(self._nothing, capacity=limits.capacity, allowed=limits.allowed)
        else:
            offer = replace(self._nothing, held=limits.allowed)
        self._joined += 1
        self.by_key[key := self._joined.to_bytes(32)] = Donor(machine, room, limits, offer)
        self._place({key: offer})

    def cover(self, machine: Machine, holding: HoldOptions = _AUTO) -> "Donors":
        """Have just enough such donors join for every expert to have one."""
        while self.coverage < 1:
            self.join(machine, holding)
        return self

    def without(self, keys: list[bytes]) -> "Donors":
        """The swarm just after these donors have gone."""
        rest = Donors(self.pack, are_distant=self._nothing.is_distant)
        rest.by_key = {key: donor for key, donor in self.by_key.items() if key not in keys}
        rest._joined = self._joined
        return rest

    def repair(self) -> None:
        """What the tracker does once the leases of those that have gone have ended."""
        self._place({key: donor.offer for key, donor in self.by_key.items()})

    def holding(self, donor: Donor) -> ExpertHolding:
        """What chatters are told of it."""
        held = donor.offer.by_layer(self.pack.experts.layers)
        whole = whole_layers(self.pack, held, donor.room, donor.limits).resident
        return replace(donor.offer, whole_layers=whole)

    def _place(self, news: dict[bytes, ExpertHolding]) -> None:
        for key, share in self._placement.update(news, settled=True).items():
            donor = self.by_key[key]
            self.by_key[key] = donor._replace(offer=replace(donor.offer, held=share, claimed=share))
