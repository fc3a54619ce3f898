"""Choosing a near donor's experts: some of every layer, so that several donors work on each."""

import bisect
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from lumabri.bitset import Bitset
from lumabri.tracker.holdings import ExpertHolding

WIDEST = 4
"""A layer is cut into at most about this many stripes. A token picks few experts, and each further
peer costs a call, so a donor with less room takes such a stripe of fewer layers."""

# A speed is only its peer's word. It never ranks above coverage, and it counts within these bounds.
_SLOWEST_BYTES_S, _QUICKEST_BYTES_S = 10**9, 200 * 10**9
_DISK_BYTES_S = 2 * 10**9


def choose_stripes(
    choices: Bitset,
    held: Bitset,
    count: int,
    shape: tuple[int, int],
    others: Iterable[tuple[ExpertHolding, Bitset]],
) -> Bitset:
    """Up to `count` experts with as many copies, to go with those `held`, in (layers, experts).

    It takes most from those of the `others` that are slowest for the size of their shares. A
    chatter can then give every donor work in proportion to its speed.
    """
    if count >= len(choices) or not count:
        return choices if count else Bitset()

    def grid(experts: Bitset) -> NDArray[np.bool_]:
        return experts.mask(shape[0] * shape[1]).reshape(shape)

    # Each expert has an equal part of each of its holders' speeds, and its last holder's number.
    speeds, holders = np.zeros(shape), np.zeros(shape, np.int16)
    for number, (holder, share) in enumerate(others, 1):
        if share & choices:
            speeds[grid(share)] += _bounded_bytes_s(holder) // len(share)
            holders[grid(share)] = number
    free, taken = grid(choices), np.zeros(shape, np.bool_)
    sizes, held_sizes = free.sum(axis=1), grid(held).sum(axis=1)
    quotas = _quotas(sizes, held_sizes, count, narrowest=-(-shape[1] // WIDEST))
    for layer in np.flatnonzero(quotas):
        experts = np.flatnonzero(free[layer])
        order = _neediest(speeds[layer, experts], holders[layer, experts])
        taken[layer, experts[order[: quotas[layer]]]] = True
    return Bitset.from_mask(taken)


def _bounded_bytes_s(holder: ExpertHolding) -> int:
    most_bytes_s = _DISK_BYTES_S if holder.streamed else _QUICKEST_BYTES_S
    return min(max(holder.speed_bytes_s, _SLOWEST_BYTES_S), most_bytes_s)


def _quotas(
    sizes: NDArray[np.intp], held: NDArray[np.intp], count: int, narrowest: int
) -> NDArray[np.intp]:
    """How many to take of the `sizes` on offer in each layer, so that stripes come out alike."""
    order = np.lexsort((-sizes, held == 0))  # its own layers, and then the neediest
    enough = int(np.searchsorted(np.cumsum(sizes[order]), count)) + 1
    sizes = sizes.copy()
    sizes[order[max(enough, (int(held.sum()) + count) // narrowest) :]] = 0

    def up_to(width: int) -> NDArray[np.intp]:
        return np.clip(width - held, 0, sizes)

    width = bisect.bisect(range(int((held + sizes).max())), count, key=lambda n: up_to(n).sum())
    quotas = up_to(width - 1)
    may_widen = order[(up_to(width) > quotas)[order]]
    quotas[may_widen[: count - quotas.sum()]] += 1
    return quotas


def _neediest(speeds: NDArray[np.float64], holders: NDArray[np.int16]) -> NDArray[np.intp]:
    """An order that draws on each holder's run from its start, and faster on a slower one.

    Neighbours stay together, since they share blocks of their file.
    """
    starts = np.flatnonzero(np.diff(holders, prepend=-1))
    lengths = np.diff(starts, append=len(speeds))
    places = np.arange(len(speeds)) - starts.repeat(lengths)
    return np.argsort((places + 0.5) / lengths.repeat(lengths) * speeds, kind="stable")
