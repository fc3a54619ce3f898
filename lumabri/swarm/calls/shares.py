"""Dealing a demand among peers, and what comes back."""

from collections.abc import Callable, Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from lumabri.bitset import Bitset
from lumabri.engine.run.batch import join
from lumabri.engine.seams import ExpertCall, Sums
from lumabri.swarm.calls.demands import ExpertDemand, ProductDemand, Rows
from lumabri.swarm.peers.contact import Contact
from lumabri.swarm.peers.costs import Timing
from lumabri.swarm.peers.divider import Divider
from lumabri.swarm.peers.division import Portion

D = TypeVar("D", ExpertDemand, ProductDemand)

Rank = Callable[[Contact], int | None]
"""Peers of a lower rank are asked first, however slow. One whose rank is None is never asked."""


class Share(NamedTuple, Generic[D]):
    """What one peer is asked for. This machine could do it too if it `is_held_here`."""

    contact: Contact
    demand: D
    usual_s: float
    is_held_here: bool = False


class ShareAnswer(NamedTuple, Generic[D]):
    share: Share[D]
    rows: Rows  # These are the rows of the whole call that `result` has.
    result: NDArray[Any]  # It is sums, or a product.
    timing: Timing


def shares_of(
    portions: Sequence[Portion[Contact]], demand: ExpertDemand, here: Bitset
) -> list[Share[ExpertDemand]]:
    """The peers' part in a division. This machine holds the experts in `here`."""
    return [
        Share(machine.peer, demand.only(parts), machine.time.at(fraction), parts <= here)
        for machine, parts, fraction in portions
        if machine.peer
    ]


def deal(
    divider: Divider, demand: D, rank: Rank, here: Bitset = Bitset()
) -> tuple[list[Share[D]], Bitset]:
    """Shares for as few peers as can be, and the parts that no peer with a rank holds."""
    table, missing, shares = divider.table, demand.parts, list[Share[D]]()
    if isinstance(demand, ProductDemand):
        offers = table.slice_offers(demand.layer)
        able = [contact for contact, held in offers if missing <= held and rank(contact) == 0]
        call = demand.whole
        if taker := divider.stand_in(call.matrix, demand.slices, call.row_count, able):
            return [Share(taker[0], demand, taker[1], is_held_here=True)], Bitset()
        return [], missing
    for equals in _by_rank(table.offers(demand.whole.layer), missing, rank):
        if missing:
            division = divider.cover_experts(demand.only(missing).load(), equals)
            shares += shares_of(division.portions, demand, here)
            missing -= division.parts
    return shares, missing


def _by_rank(
    offers: Sequence[tuple[Contact, Bitset]], needed: Bitset, rank: Rank
) -> list[list[tuple[Contact, Bitset]]]:
    places = ((rank(offer[0]), offer) for offer in offers if offer[1] & needed)
    ranked = sorted((each for each in places if each[0] is not None), key=itemgetter(0))
    return [[offer for _, offer in equals] for _, equals in groupby(ranked, key=itemgetter(0))]


def start_in_pieces(
    call: ExpertCall, max_rows: int, start: Callable[[ExpertDemand], Callable[[], Sums]]
) -> Callable[[], Sums]:
    """Like `Experts.start`. A call too large for one message goes as several, in turn."""
    if len(call.rows) <= max_rows:
        return start(ExpertDemand.of(call))
    demands = map(ExpertDemand.of, call.cut(max_rows))
    first = start(next(demands))
    return lambda: join([first(), *(start(rest)() for rest in demands)])


def add_up(parts: Sequence[tuple[Rows, Sums]], row_count: int, width: int) -> Sums:
    if len(parts) == 1 and len(parts[0][1]) == row_count:
        return parts[0][1]
    total = np.zeros((row_count, width), np.int64)
    for rows, sums in parts:
        total[rows] += sums
    return total
