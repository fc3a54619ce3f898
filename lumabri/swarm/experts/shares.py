"""Dealing a call's experts among peers, and adding up what they answer."""

from collections.abc import Callable, Iterable
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lumabri.bitset import Bitset
from lumabri.engine.run.batch import join
from lumabri.engine.seams import NO_EXPERT, ExpertCall, Sums
from lumabri.rpc.expert_wire import cut
from lumabri.swarm.peers.choice import Candidate, choose
from lumabri.swarm.peers.contact import Contact
from lumabri.swarm.peers.costs import Timing
from lumabri.swarm.peers.table import PeerTable

Rows = NDArray[np.intp] | slice

Rank = Callable[[Contact], int | None]
"""Peers of a lower rank are asked first, however slow. One whose rank is None is never asked."""


class Demand(NamedTuple):
    """Some of the experts that a call routes its rows to."""

    whole: ExpertCall
    experts: Bitset
    is_all: bool = False

    @staticmethod
    def of(call: ExpertCall) -> "Demand":
        return Demand(call, Bitset({*call.experts.ravel().tolist()} - {NO_EXPERT}), is_all=True)

    def only(self, experts: Bitset) -> "Demand":
        return self if experts == self.experts else Demand(self.whole, experts)

    def as_call(self) -> tuple[Rows, ExpertCall]:
        """The call for these experts alone, and the rows of the whole that its sums belong to."""
        if self.is_all:
            return slice(None), self.whole
        # One place past the last expert is false, and that is where NO_EXPERT, being -1, looks.
        is_member = self.experts.mask(int(self.whole.experts.max()) + 2)
        return self.whole.share(is_member[self.whole.experts])


class Share(NamedTuple):
    """What one peer is asked for."""

    contact: Contact
    demand: Demand
    usual_s: float


class ShareAnswer(NamedTuple):
    share: Share
    rows: Rows
    sums: Sums
    timing: Timing


def deal(
    table: PeerTable, demand: Demand, rank: Rank, *, spread: bool = False
) -> tuple[list[Share], Bitset]:
    """The shares of a demand, and those of its experts that no peer with a rank holds."""
    missing, slots, shares = demand.experts, demand.whole.experts.size, []
    ranked = [
        (place, Candidate(contact, held, contact.speed.predict_call_s))
        for contact, held in table.offers(demand.whole.layer)
        if held & missing and (place := rank(contact)) is not None
    ]
    for _, equals in groupby(sorted(ranked, key=itemgetter(0)), key=itemgetter(0)):
        for contact, experts, predict_s in choose(
            missing, slots, map(itemgetter(1), equals), spread=spread
        ):
            shares.append(Share(contact, demand.only(experts), predict_s(slots)))
            missing -= experts
    return shares, missing


def start_in_pieces(
    call: ExpertCall, max_rows: int, start: Callable[[Demand], Callable[[], Sums]]
) -> Callable[[], Sums]:
    """Like `Experts.start`. A call too large for one message goes as several, in turn."""
    # A claim outlives the call, whose arrays are the caller's to use again.
    own = ExpertCall(call.layer, call.rows.copy(), call.experts.copy(), call.gates.copy())
    demands = map(Demand.of, cut(own, max_rows))
    first = start(next(demands))
    return lambda: join([first(), *(start(rest)() for rest in demands)])


def add_up(parts: Iterable[tuple[Rows, Sums]], row_count: int, width: int) -> Sums:
    parts = list(parts)
    if len(parts) == 1 and len(parts[0][1]) == row_count:
        return parts[0][1]
    total = np.zeros((row_count, width), np.int64)
    for rows, sums in parts:
        total[rows] += sums
    return total
