"""Dividing one call among machines so that it ends soonest: pure policy, from predicted times.

A call's parts are its experts, or the slices of its matrix. A share is some of those, and counts as
the fraction that it is of the call's work.
"""

import math
import random
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

from lumabri.bitset import Bitset

Peer = TypeVar("Peer")

DISPATCH_S, TRANSPORT_S = 0.0003, 0.0001
"""The chatter's time for each peer in a call: while nobody computes, and while the peers do."""

PEER_COST_S = DISPATCH_S + TRANSPORT_S

LEAST_GAIN_S, LEAST_GAIN = 0.0001, 0.03
"""One more peer is called only if it saves this much time, and this share besides."""

_EVEN_S = 1e-6  # No expert is moved to gain less.
_LEADERS = 6
_MISSES = 2  # After this many peers in a row that would not help, slower ones are not tried.
_NEAR_FACTOR, _NEAR_S = 1.5, 0.001


class Cost(NamedTuple):
    """A time that has one part for any share, and one that the whole call would add to that."""

    fixed_s: float = 0
    whole_s: float = 0

    def at(self, fraction: float) -> float:
        return self.fixed_s + fraction * self.whole_s


class Machine(NamedTuple, Generic[Peer]):
    peer: Peer | None  # None is the chatter.
    held: Bitset
    time: Cost  # This is until its result is here.
    link: Cost = Cost()  # This is how long it keeps the chatter's link from other peers.
    chatter: Cost = Cost()  # This is the chatter's time for its bytes, and for checking it.


class Portion(NamedTuple, Generic[Peer]):
    machine: Machine[Peer]
    parts: Bitset
    fraction: float


class Division(NamedTuple, Generic[Peer]):
    portions: Sequence[Portion[Peer]]
    total_s: float
    own_s: float  # The chatter's processor is busy for this much of it.

    @property
    def parts(self) -> Bitset:
        """All that somebody takes."""
        return Bitset().union(*(each.parts for each in self.portions))

    @property
    def peers(self) -> list[Peer]:
        return [each.machine.peer for each in self.portions if each.machine.peer is not None]


def timed(portions: Sequence[Portion[Peer]]) -> Division[Peer]:
    """Peers work at once, but the chatter calls them in turn, over one link."""
    own_s = slowest_s = links_s = longest_link_s = 0.0
    calls = 0
    for machine, _, fraction in portions:
        if machine.peer is None:
            own_s += machine.time.at(fraction)
        else:
            calls, link_s = calls + 1, machine.link.at(fraction)
            own_s += TRANSPORT_S + machine.chatter.at(fraction)
            slowest_s = max(slowest_s, machine.time.at(fraction))
            links_s, longest_link_s = links_s + link_s, max(longest_link_s, link_s)
    peers_s = slowest_s + max(links_s - longest_link_s, (calls - 1) * TRANSPORT_S)
    return Division(portions, calls * DISPATCH_S + max(own_s, peers_s), calls * DISPATCH_S + own_s)


# Experts


def cover(
    needed: Bitset, machines: Sequence[Machine[Peer]], *, spread: bool = False
) -> Division[Peer]:
    """The fewest and quickest machines for the `needed` parts, less those that nobody holds.

    With `spread`, near equals take turns at random.
    """
    ranked = sorted((each for each in machines if each.held & needed), key=_alone_s)
    if spread and ranked:
        limit_s = _NEAR_FACTOR * _alone_s(ranked[0]) + _NEAR_S
        near = [each for each in ranked if _alone_s(each) <= limit_s]
        ranked[: len(near)] = random.sample(near, len(near))
    first = _first_holders(needed, ranked)
    if len(first.portions) <= 1:
        return first
    # A slower machine that is needed anyway, or that holds more, may make quicker ones needless.
    leaders = sorted(ranked, key=lambda each: -len(each.held & needed))[:_LEADERS]
    others = (_first_holders(needed, [leader, *ranked]) for leader in leaders)
    return min(first, *others, key=lambda division: division.total_s)


def divide_experts(
    fractions: Mapping[int, float], machines: Sequence[Machine[Peer]], start: Division[Peer]
) -> Division[Peer]:
    """Improve on `start` with further machines. Each expert comes with its fraction of the work."""
    return _recruit(start, machines, lambda team: timed(Team(team).share_out(fractions)))


class Team(Generic[Peer]):
    """Machines that are all called. Finding them takes far longer than sharing a call out."""

    def __init__(self, machines: Sequence[Machine[Peer]]) -> None:
        self.machines, costs = machines, _in_company(machines)
        self.peers = [machine.peer for machine in machines if machine.peer is not None]
        self.held = Bitset().union(*(machine.held for machine in machines))
        self._bits = [machine.held.bits for machine in machines]
        self._starts_s = [cost.fixed_s for cost in costs]
        self._wholes_s = [cost.whole_s for cost in costs]

    def share_out(self, fractions: Mapping[int, float]) -> list[Portion[Peer]]:
        """Each expert goes to the holder that would finish it soonest, so far.

        That can be short-sighted, so experts then move from whoever would finish last.
        """
        ends_s, wholes_s, held = self._starts_s.copy(), self._wholes_s, self._bits
        given, members = [0] * len(held), range(len(held))

        def soonest(experts: int, before_s: float) -> tuple[int, int] | None:
            best = None
            for member in members:
                if movable := experts & held[member]:
                    expert = movable.bit_length() - 1
                    end_s = ends_s[member] + fractions[expert] * wholes_s[member]
                    if end_s < before_s:
                        best, before_s = (member, expert), end_s
            return best

        for expert, fraction in fractions.items():
            if move := soonest(1 << expert, math.inf):
                given[move[0]] |= 1 << expert
                ends_s[move[0]] += fraction * wholes_s[move[0]]
        while any(given):
            last_s, last = max([(ends_s[member], member) for member in members if given[member]])
            if not (move := soonest(given[last], last_s - _EVEN_S)):
                break
            taker, expert = move
            given[last] ^= 1 << expert
            given[taker] ^= 1 << expert
            ends_s[last] -= fractions[expert] * wholes_s[last]
            ends_s[taker] += fractions[expert] * wholes_s[taker]
        return [
            Portion(
                machine, parts := Bitset.from_bits(bits), sum(map(fractions.__getitem__, parts))
            )
            for machine, bits in zip(self.machines, given, strict=True)
            if bits
        ]


def _first_holders(needed: Bitset, machines: Sequence[Machine[Peer]]) -> Division[Peer]:
    portions, count = [], len(needed)
    for machine in machines:
        if parts := machine.held & needed:
            portions.append(Portion(machine, parts, len(parts) / count))
            needed -= parts
    return timed(portions)


# Slices of a dense matrix


def divide_slices(
    edges: Sequence[int], own: Machine[Peer], peers: Sequence[Machine[Peer]]
) -> Division[Peer]:
    """Each peer gets one run of slices, and the chatter the rest. `edges` are a `MatrixShape`'s."""
    alone = timed([Portion(own, own.held, 1)])
    return _recruit(alone, peers, lambda team: lay_out(edges, team, _quotas(edges, team)))


def lay_out(
    edges: Sequence[int], team: Sequence[Machine[Peer]], quotas: Sequence[float]
) -> Division[Peer]:
    """Give the peers about their quotas of the work. The first of the `team` is the chatter."""
    (own, *peers), portions, taken = team, [], 0
    rest, rest_fraction = own.held, 1.0
    runs = [_longest_run(peer.held) for peer in peers]
    for run, peer, quota in sorted(
        zip(runs, peers, quotas[1:], strict=True), key=lambda e: e[0].stop
    ):
        start = max(run.start, taken)
        stop = min(_nearest(edges, edges[start] + quota * edges[-1]), run.stop)
        if edges[stop] > edges[start]:
            parts, fraction = Bitset.below(stop) - Bitset.below(start), edges[stop] - edges[start]
            portions.append(Portion(peer, parts, fraction / edges[-1]))
            taken, rest, rest_fraction = stop, rest - parts, rest_fraction - fraction / edges[-1]
    return timed([*portions, Portion(own, rest, max(rest_fraction, 0))])


def _quotas(edges: Sequence[int], team: Sequence[Machine[Peer]]) -> list[float]:
    """The fractions with which all would finish together, but for those who hold too little."""
    costs, runs = _in_company(team), (_longest_run(machine.held) for machine in team)
    limits = [(edges[run.stop] - edges[run.start]) / edges[-1] for run in runs]
    quotas, free = [0.0] * len(team), set(range(len(team)))
    while free:
        left = 1 - sum(quotas[i] for i in range(len(team)) if i not in free)
        early = sum(costs[i].fixed_s / costs[i].whole_s for i in free)
        end_s = (left + early) / sum(1 / costs[i].whole_s for i in free)
        wanted = {i: (end_s - costs[i].fixed_s) / costs[i].whole_s for i in free}
        for i in free:
            quotas[i] = min(max(wanted[i], 0), limits[i])
        if not (bounded := {i for i in free if quotas[i] != wanted[i]}):
            break
        free -= bounded
    return quotas


def _longest_run(slices: Bitset) -> range:
    return max(slices.runs(), key=len)


def _nearest(edges: Sequence[int], output: float) -> int:
    after = min(bisect_left(edges, output), len(edges) - 1)
    return after - (after > 0 and output - edges[after - 1] < edges[after] - output)


# Both


def _recruit(
    start: Division[Peer],
    machines: Sequence[Machine[Peer]],
    with_team: Callable[[Sequence[Machine[Peer]]], Division[Peer]],
) -> Division[Peer]:
    """Add the quickest machines to those of `start`, each only if it clearly helps."""
    best, team, misses = start, [each.machine for each in start.portions], 0
    if len(team) > 1:
        best = min(best, with_team(team), key=lambda division: division.total_s)
    members, trying = {machine.peer for machine in team}, list(team)
    for machine in sorted((each for each in machines if each.peer not in members), key=_alone_s):
        if misses >= _MISSES or machine.time.fixed_s >= best.total_s:
            misses += 1
            continue
        # Eight experts gain from a fourth machine, and from an eighth, but not from those between.
        divided = with_team(trying := [*trying, machine])
        if is_clearly_less(divided.total_s, best.total_s):
            best, misses = divided, 0
        else:
            misses += len(divided.portions) < len(trying)
    return best


def is_clearly_less(time_s: float, other_s: float) -> bool:
    return time_s < other_s * (1 - LEAST_GAIN) - LEAST_GAIN_S


def _in_company(team: Sequence[Machine[Peer]]) -> list[Cost]:
    """When each would finish, were all of them called. It guesses at equal shares."""
    peers, share = [each for each in team if each.peer is not None], 1 / len(team)
    own_s = sum(TRANSPORT_S + each.chatter.at(share) for each in peers)
    links_s = [each.link.at(share) for each in peers]
    turns_s = max(sum(links_s) - max(links_s, default=0), (len(peers) - 1) * TRANSPORT_S)
    return [
        Cost(each.time.fixed_s + (own_s if each.peer is None else turns_s), each.time.whole_s)
        for each in team
    ]


def _alone_s(machine: Machine[Peer]) -> float:
    return machine.time.at(1) + DISPATCH_S * (machine.peer is not None)
