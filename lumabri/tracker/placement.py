"""Which experts each compute donor should hold."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from lumabri.bitset import Bitset, MemberCounts
from lumabri.tracker.holdings import ExpertHolding

_Shape = tuple[int, int]


def assign_experts(
    holdings: Mapping[bytes, ExpertHolding], *, settled: bool = True
) -> dict[bytes, Bitset]:
    """The share of each donor among `holdings`, which are all of one model.

    A donor keeps what it has claimed, and fills its room with the least replicated experts. It
    gives one up only if another peer has it too, and only for an expert that nobody has. That
    waits until the tracker is `settled`: one that has just started has not heard from everyone.
    """
    return Placement(next(iter(holdings.values()))).update(holdings, settled) if holdings else {}


class Placement:
    """`assign_experts` for a swarm that changes. Once all is covered, only the changes cost."""

    def __init__(self, model: ExpertHolding) -> None:
        self._every = model.every_expert
        self._shape = (model.layers.end, model.per_layer)
        self._replicas = MemberCounts()
        self._donors: dict[bytes, ExpertHolding] = {}
        self._shares: dict[bytes, Bitset] = {}

    def update(
        self, news: Mapping[bytes, ExpertHolding | None], settled: bool
    ) -> dict[bytes, Bitset]:
        """The shares of the donors in `news`, and of others that must move. `None` has left."""
        donors = {key: holding for key, holding in news.items() if holding and holding.is_donor}
        for key, holding in news.items():
            self._donors.pop(key, None)
            self._give(key, self._kept(holding) if holding else Bitset())
            if not holding:
                del self._shares[key]
        self._donors |= donors
        for key in _in_turn(donors):
            self._fill(key)
        moved = self._cover() if settled else []
        return {key: self._shares[key] for key in (*donors, *moved)}

    def _give(self, key: bytes, share: Bitset) -> None:
        old, self._shares[key] = self._shares.get(key, Bitset()), share
        # A peer with every expert, such as the origin, is a backstop that often reads from disk.
        # Leaving it out changes no expert's rank, and has the donors cover the model themselves.
        if old != self._every:
            self._replicas.remove(old)
        if share != self._every:
            self._replicas.add(share)

    def _allowed(self, donor: ExpertHolding) -> Bitset:
        return donor.allowed & self._every if donor.allowed else self._every

    def _kept(self, holding: ExpertHolding) -> Bitset:
        """What a peer holds already. A donor that comes back with less room keeps the first."""
        if not holding.is_donor:
            return (holding.held | holding.claimed) & self._every
        return (holding.claimed & self._allowed(holding)).lowest(holding.capacity)

    def _fill(self, key: bytes) -> None:
        donor, share = self._donors[key], self._shares[key]
        room = donor.capacity - len(share)
        if room and (free := self._allowed(donor) - share):
            scarcer, ties = self._replicas.rarest(free, room)
            share, room = share | scarcer, room - len(scarcer)
            self._give(key, share | _whole_layers_first(ties, share, room, self._shape))

    def _cover(self) -> list[bytes]:
        """Trade spare copies for experts that nobody has, and return the donors that did."""
        moved = []
        uncovered, spare = self._every - self._replicas.present(), self._replicas.repeated()
        for key in _in_turn(self._donors) if uncovered and spare else ():
            share = self._shares[key]
            wanted = uncovered & self._allowed(self._donors[key])
            if wanted and share != self._every and (spared := share & spare):
                count = min(len(wanted), len(spared))
                keeps = len(share) - count
                scarcer, ties = self._replicas.rarest(share, keeps)
                share = scarcer | ties.lowest(keeps - len(scarcer))
                taken = _whole_layers_first(wanted, share, count, self._shape)
                self._give(key, share | taken)
                uncovered, spare = uncovered - taken, self._replicas.repeated()
                moved.append(key)
        return moved


def _in_turn(donors: Mapping[bytes, ExpertHolding]) -> list[bytes]:
    """The largest donors choose first, while whole layers are still to be had."""
    return sorted(donors, key=lambda key: (-donors[key].capacity, key))


def _whole_layers_first(choices: Bitset, held: Bitset, count: int, shape: _Shape) -> Bitset:
    """Up to `count` equally needed experts, chosen so that a donor's layers are few, in a row."""
    taken, per_layer = Bitset(), shape[1]
    sizes, held_sizes = _layer_sizes(choices, shape), _layer_sizes(held, shape)
    mine, whole = held_sizes > 0, sizes + held_sizes == per_layer
    while count and sizes.any():
        beside_mine = np.convolve(mine, [1, 1, 1])[1:-1] > 0
        fits = (sizes > 0) & (sizes <= count) & whole
        if fits.any():
            ranks = [fits, mine, beside_mine, np.minimum(_run_sums(sizes * whole), count)]
        else:
            # A remainder goes where a layer is split already, rather than split another.
            ranks = [sizes > 0, mine, ~whole, beside_mine]
        layer = int(np.lexsort((-np.arange(len(sizes)), *reversed(ranks)))[-1])
        experts = choices.window(layer * per_layer, per_layer).lowest(count)
        taken |= experts.shifted(layer * per_layer)
        mine[layer], sizes[layer] = True, 0
        count -= len(experts)
    return taken


def _layer_sizes(experts: Bitset, shape: _Shape) -> NDArray[np.int64]:
    if not experts:
        return np.zeros(shape[0], np.int64)
    packed = np.packbits(experts.mask(shape[0] * shape[1]).reshape(shape), axis=1)
    sizes: NDArray[np.int64] = np.bitwise_count(packed).sum(axis=1, dtype=np.int64)
    return sizes


def _run_sums(sizes: NDArray[np.int64]) -> NDArray[np.int64]:
    """For each place, the sum of the sizes from there to the next zero."""
    totals = np.cumsum(sizes[::-1])
    sums: NDArray[np.int64] = totals - np.maximum.accumulate(totals * (sizes[::-1] == 0))
    return sums[::-1]
