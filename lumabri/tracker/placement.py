"""Which experts each compute donor should hold."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from lumabri.bitset import Bitset, MemberCounts
from lumabri.tracker.holdings import ExpertHolding
from lumabri.tracker.stripes import choose_stripes

_Shape = tuple[int, int]

_MOST_WEIGHED = 64  # Among more donors only copies count, so that a join's cost has a bound.


def assign_experts(
    holdings: Mapping[bytes, ExpertHolding], *, settled: bool = True
) -> dict[bytes, Bitset]:
    """The share of each donor among `holdings`, which are all of one model.

    A donor keeps what it has claimed, and fills its room with the least replicated experts. It
    gives one up only if another peer has it too, and only for an expert that nobody has. That
    waits until the tracker is `settled`: one that has just started has not heard from everyone.

    A near donor takes a stripe of each layer, so that several work on a token at once. Further off,
    a split layer costs a round trip of its own. So a donor that wants spans takes whole layers,
    first those that fewest others have whole, and uses what is left only for experts nobody has.
    """
    return Placement(next(iter(holdings.values()))).update(holdings, settled) if holdings else {}


class Placement:
    """`assign_experts` for a swarm that changes. Once all is covered, only the changes cost."""

    def __init__(self, model: ExpertHolding) -> None:
        self._every = model.every_expert
        self._shape = (model.layers.end, model.per_layer)
        self._replicas, self._whole_copies = MemberCounts(), MemberCounts()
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
            self._whole_copies.remove(_in_whole_layers(old, self._shape))
        if share != self._every:
            self._replicas.add(share)
            self._whole_copies.add(_in_whole_layers(share, self._shape))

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
        if room and self._takes_whole_layers(donor):
            self._give(key, self._with_whole_layers(donor, share))
        elif room and (free := self._allowed(donor) - share):
            scarcer, ties = self._replicas.rarest(free, room)
            share, room = share | scarcer, room - len(scarcer)
            self._give(key, share | self._choose(key, ties, share, room))

    def _choose(self, key: bytes, choices: Bitset, held: Bitset, count: int) -> Bitset:
        if not self._donors[key].takes_stripes:
            return _whole_layers_first(choices, held, count, self._shape)
        weighed = sorted(self._donors.keys() - {key}) if len(self._donors) <= _MOST_WEIGHED else ()
        others = ((self._donors[other], self._shares[other]) for other in weighed)
        return choose_stripes(choices, held, count, self._shape, others)

    def _takes_whole_layers(self, donor: ExpertHolding) -> bool:
        can_hold_one = donor.wants_spans and donor.capacity >= self._shape[1]
        return can_hold_one and bool(_in_whole_layers(self._allowed(donor), self._shape))

    def _with_whole_layers(self, donor: ExpertHolding, share: Bitset) -> Bitset:
        shape, per_layer = self._shape, self._shape[1]
        uncovered = self._allowed(donor) - self._replicas.present()
        free = _in_whole_layers(self._allowed(donor), shape) - _in_whole_layers(share, shape)
        for choices in (_in_whole_layers(uncovered, shape), free):
            count = (donor.capacity - len(share)) // per_layer * per_layer
            if count and (choices := _in_whole_layers(choices - share, shape)):
                scarcer, ties = self._whole_copies.rarest(choices, count)
                share |= scarcer
                share |= _whole_layers_first(ties, share, count - len(scarcer), shape)
        # Remainders gather in the last layers, where a later donor can take them as one span.
        last = list(uncovered - share)[::-1]
        return share | Bitset(last[: donor.capacity - len(share)])

    def _cover(self) -> list[bytes]:
        """Find holders for the experts that nobody has, and return the donors that moved."""
        if not self._every - self._replicas.present():
            return []
        before, turns = dict(self._shares), _in_turn(self._donors)
        distant = [key for key in turns if self._donors[key].wants_spans]
        for key in distant:
            self._fill(key)
        for key in distant:  # They give up remainders before anybody breaks a whole layer.
            self._trade(key, self._shares[key] - _in_whole_layers(self._shares[key], self._shape))
        for key in turns if self._replicas.repeated() else ():
            self._trade(key, self._shares[key])
        return [key for key in turns if self._shares[key] != before[key]]

    def _trade(self, key: bytes, offered: Bitset) -> None:
        """Give up those of `offered` that are spare copies, for experts that nobody has."""
        share, spared = self._shares[key], offered & self._replicas.repeated()
        wanted = self._allowed(self._donors[key]) - self._replicas.present()
        if wanted and spared and share != self._every:
            count = min(len(wanted), len(spared))
            keeps = len(offered) - count
            scarcer, ties = self._replicas.rarest(offered, keeps)
            share, keeps = share - offered | scarcer, keeps - len(scarcer)
            if self._donors[key].takes_stripes:
                share |= self._choose(key, ties, share | wanted, keeps)
            else:
                share |= ties.lowest(keeps)
            self._give(key, share | self._choose(key, wanted, share, count))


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


def _in_whole_layers(experts: Bitset, shape: _Shape) -> Bitset:
    if len(experts) < shape[1]:
        return Bitset()
    return Bitset.from_mask(np.repeat(_layer_sizes(experts, shape) == shape[1], shape[1]))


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
