"""Which experts each compute donor should hold."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from lumabri.bitset import Counts, lowest, to_grid
from lumabri.tracker.holdings import ExpertHolding

_Shape = tuple[int, int]


def assign_experts(
    holdings: Mapping[bytes, ExpertHolding], *, settled: bool = True
) -> dict[bytes, int]:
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
        self._shape = (model.layers.bit_length(), model.per_layer)
        self._replicas = Counts()
        self._donors: dict[bytes, ExpertHolding] = {}
        self._shares: dict[bytes, int] = {}

    def update(self, news: Mapping[bytes, ExpertHolding | None], settled: bool) -> dict[bytes, int]:
        """The shares of the donors in `news`, and of others that must move. `None` has left."""
        donors = {key: holding for key, holding in news.items() if holding and holding.is_donor}
        for key, holding in news.items():
            self._donors.pop(key, None)
            self._give(key, self._kept(holding) if holding else 0)
            if not holding:
                del self._shares[key]
        self._donors |= donors
        for key in _in_turn(donors):
            self._fill(key)
        moved = self._cover() if settled else []
        return {key: self._shares[key] for key in (*donors, *moved)}

    def _give(self, key: bytes, share: int) -> None:
        old, self._shares[key] = self._shares.get(key, 0), share
        # A peer with every expert, such as the origin, is a backstop that often reads from disk.
        # Leaving it out changes no expert's rank, and has the donors cover the model themselves.
        if old != self._every:
            self._replicas.remove(old)
        if share != self._every:
            self._replicas.add(share)

    def _allowed(self, donor: ExpertHolding) -> int:
        return donor.allowed & self._every if donor.allowed else self._every

    def _kept(self, holding: ExpertHolding) -> int:
        """What a peer holds already. A donor that comes back with less room keeps the first."""
        if not holding.is_donor:
            return (holding.held | holding.claimed) & self._every
        return lowest(holding.claimed & self._allowed(holding), holding.capacity)

    def _fill(self, key: bytes) -> None:
        donor, share = self._donors[key], self._shares[key]
        if (room := donor.capacity - share.bit_count()) and (free := self._allowed(donor) ^ share):
            scarcer, ties = self._replicas.rarest(free, room)
            share, room = share | scarcer, room - scarcer.bit_count()
            self._give(key, share | _whole_layers_first(ties, share, room, self._shape))

    def _cover(self) -> list[bytes]:
        """Trade spare copies for experts that nobody has, and return the donors that did."""
        moved = []
        uncovered, spare = self._every ^ self._replicas.present(), self._replicas.repeated()
        for key in _in_turn(self._donors) if uncovered and spare else ():
            share = self._shares[key]
            wanted = uncovered & self._allowed(self._donors[key])
            if wanted and share != self._every and (spared := share & spare):
                count = min(wanted.bit_count(), spared.bit_count())
                keeps = share.bit_count() - count
                scarcer, ties = self._replicas.rarest(share, keeps)
                share = scarcer | lowest(ties, keeps - scarcer.bit_count())
                taken = _whole_layers_first(wanted, share, count, self._shape)
                self._give(key, share | taken)
                uncovered, spare = uncovered ^ taken, self._replicas.repeated()
                moved.append(key)
        return moved


def _in_turn(donors: Mapping[bytes, ExpertHolding]) -> list[bytes]:
    """The largest donors choose first, while whole layers are still to be had."""
    return sorted(donors, key=lambda key: (-donors[key].capacity, key))


def _whole_layers_first(choices: int, held: int, count: int, shape: _Shape) -> int:
    """Up to `count` equally needed experts, chosen so that a donor's layers are few, in a row."""
    taken, per_layer = 0, shape[1]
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
        experts = lowest(choices >> layer * per_layer & (1 << per_layer) - 1, count)
        taken |= experts << layer * per_layer
        mine[layer], sizes[layer] = True, 0
        count -= experts.bit_count()
    return taken


def _layer_sizes(experts: int, shape: _Shape) -> NDArray[np.int64]:
    if not experts:
        return np.zeros(shape[0], np.int64)
    packed = np.packbits(to_grid(experts, shape), axis=1)
    sizes: NDArray[np.int64] = np.bitwise_count(packed).sum(axis=1, dtype=np.int64)
    return sizes


def _run_sums(sizes: NDArray[np.int64]) -> NDArray[np.int64]:
    """For each place, the sum of the sizes from there to the next zero."""
    totals = np.cumsum(sizes[::-1])
    sums: NDArray[np.int64] = totals - np.maximum.accumulate(totals * (sizes[::-1] == 0))
    return sums[::-1]
