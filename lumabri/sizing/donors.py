"""Simulated donors. Their budgets and their placement are the product's own."""

import sys
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

from lumabri.bitset import Bitset
from lumabri.engine.pack import Pack
from lumabri.errors import BadInput
from lumabri.limits import MAX_PEERS
from lumabri.peer.compute.allotment import Allotment
from lumabri.peer.compute.budget import HoldOptions, Room
from lumabri.peer.role import FILE_RAM_SHARE
from lumabri.sizing.hardware import Machine
from lumabri.swarm.peers.work import Work
from lumabri.tracker.holdings import ExpertHolding
from lumabri.tracker.placement import Placement
from lumabri.tracker.slicing import Slicing
from lumabri.trust.version import Version

_VERSION = Version("simulated", bytes(32), 1, bytes(32), b"")
_AUTO = HoldOptions(hold="auto")


class Donor(NamedTuple):
    machine: Machine
    allotment: Allotment
    offer: ExpertHolding

    @property
    def holding(self) -> ExpertHolding:
        """What chatters are told of it."""
        whole = self.allotment.whole_layers(self.offer.held)
        slices = self.allotment.slices(whole, self.allotment.first_run | self.offer.claimed_slices)
        streamed = self.allotment.limits.resident < len(self.offer.held)
        return replace(self.offer, whole_layers=whole.resident, slices=slices, streamed=streamed)

    def experts_s(self, work: Work) -> float:
        resident = min(self.allotment.limits.resident / max(len(self.offer.held), 1), 1)
        return self.machine.experts_s(work, resident)


class Donors:
    """Only the sizes of the pack's files are used. Donors that `are_near` may take stripes."""

    def __init__(self, pack: Pack, *, are_near: bool) -> None:
        self.pack, self.by_key, self._are_near = pack, dict[bytes, Donor](), are_near
        self._allot = cache(partial(Allotment, pack, _VERSION, is_near=are_near))
        model = ExpertHolding(_VERSION, Bitset(pack.experts.layers), pack.experts.count, Bitset())
        self._expert_count, self._joined = len(model.every_expert), 0
        self._placement, self._slicing = Placement(model), Slicing()

    def __len__(self) -> int:
        return len(self.by_key)

    @property
    def coverage(self) -> float:
        """The share of the experts that some donor holds."""
        held = Bitset().union(*(donor.offer.held for donor in self.by_key.values()))
        return len(held) / self._expert_count

    def join(self, machine: Machine, holding: HoldOptions = _AUTO) -> None:
        if len(self) == MAX_PEERS:
            raise BadInput(f"a swarm has at most {MAX_PEERS:,} peers; give each donor more RAM")
        room = Room(int((1 - FILE_RAM_SHARE) * machine.ram_bytes), sys.maxsize)
        speed_bytes_s = int(min(machine.experts.bytes_s, sys.maxsize))
        try:
            allotment = self._allot(holding, room, speed_bytes_s)
        except BadInput:  # Its remedy is for a real machine.
            raise BadInput("such a donor has no room for one expert; give each more RAM") from None
        offer = replace(allotment.offer, held=allotment.first_share)
        self._joined += 1
        self.by_key[key := self._joined.to_bytes(32)] = Donor(machine, allotment, offer)
        self._place({key: offer})

    def cover(self, machine: Machine, holding: HoldOptions = _AUTO) -> "Donors":
        """Have just enough such donors join for every expert to have one."""
        while self.coverage < 1:
            self.join(machine, holding)
        return self

    def without(self, keys: list[bytes]) -> "Donors":
        """The swarm just after these donors have gone."""
        rest = Donors(self.pack, are_near=self._are_near)
        rest.by_key = {key: donor for key, donor in self.by_key.items() if key not in keys}
        rest._joined = self._joined
        return rest

    def repair(self) -> None:
        """What the tracker does once the leases of those that have gone have ended."""
        self._place({key: donor.offer for key, donor in self.by_key.items()})

    def _place(self, news: dict[bytes, ExpertHolding]) -> None:
        for key, share in self._placement.update(news, settled=True).items():
            donor = self.by_key[key]
            self.by_key[key] = donor._replace(offer=replace(donor.offer, held=share, claimed=share))
        for key, run in self._slicing.update(news, settled=True).items():
            donor = self.by_key[key]
            self.by_key[key] = donor._replace(offer=replace(donor.offer, claimed_slices=run))
