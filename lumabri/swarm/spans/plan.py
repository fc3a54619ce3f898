"""Where each layer should run: pure policy, from predicted times."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby, pairwise
from typing import NamedTuple

HERE = "here"
"""On the chatter, which divides each product and each call to experts with its peers."""

ALONE = "alone"
"""On the chatter with no help, which is how it checks a span from its own disk."""

MARGIN_S, MARGIN = 0.0015, 0.2
"""A layer that is not `HERE` counts as this share longer, and on no holder as under this time.

Shorter times are mostly noise, and a span that is lost costs a replay.
"""

_HORIZON_TOKENS = 256  # a move must pay for itself within this many
_BULK = 0.25  # what a row of a replay costs, against a pass of its own
_LAST_RESORT_S = 1000.0


@dataclass(frozen=True)
class Place:
    """What one token costs on a peer that runs spans, or on the chatter."""

    layer_s: Mapping[int, float]  # for each layer that it can run
    hop_s: float = 0  # for each visit
    fetch_s: Mapping[int, float] = field(default_factory=dict)  # once, for layers' weights


class Leg(NamedTuple):
    layers: range
    place: str  # HERE, ALONE, or a contact's id

    @property
    def remote(self) -> bool:
        return self.place not in (HERE, ALONE)


Route = tuple[Leg, ...]


@dataclass(frozen=True)
class Estimates:
    """All that a plan depends on."""

    places: Mapping[str, Place]
    dense_bytes: Sequence[int]  # of each layer
    ram_bytes: int  # for dense weights on the chatter
    always: bool = False  # Take a span wherever there is one.
    # What a visit to the second place saves of its hop, if the first forwards to it.
    savings_s: Mapping[tuple[str, str], float] = field(default_factory=dict)

    def weighed_s(self, place: str, layer: int) -> float:
        """A layer's time at a place, with the margins."""
        layer_s = self.places[place].layer_s[layer]
        return layer_s if place == HERE else layer_s * (1 + MARGIN) + self._handicaps_s[layer]

    @cached_property
    def _handicaps_s(self) -> Mapping[int, float]:
        """All holders of a layer get the same, so that the quickest still stands out."""
        handicaps_s = defaultdict[int, float](float)
        for name, place in self.places.items():
            for layer, layer_s in place.layer_s.items() if name != HERE else ():
                handicaps_s[layer] = max(handicaps_s[layer], MARGIN_S - layer_s * (1 + MARGIN))
        return handicaps_s


def plan(estimates: Estimates, layers: range, rest: Route = ()) -> Route | None:
    """The quickest way through `layers`, if there is any. `rest` takes care of the others."""
    route = _quickest(estimates, layers, spans_first=estimates.always)
    if route and not fits(estimates, rest + route):
        return _quickest(estimates, layers, spans_first=True)
    return route


def fits(estimates: Estimates, route: Route) -> bool:
    return _bytes_here(estimates, route) <= estimates.ram_bytes


def fetch_s(estimates: Estimates, route: Route) -> float:
    """The download that comes before the route's first token."""
    return sum(estimates.places[leg.place].fetch_s.get(i, 0) for leg in route for i in leg.layers)


def worth_moving(estimates: Estimates, current: Route, best: Route, rows: int) -> bool:
    """Whether `best` gains enough to pay for fetching, and for replaying `rows` positions."""
    relief_bytes = _bytes_here(estimates, current) - _bytes_here(estimates, best)
    if relief_bytes > 0 and (estimates.always or not fits(estimates, current)):
        return True
    now_s = _route_s(estimates, current)
    gain_s = now_s - _route_s(estimates, best)
    if now_s == math.inf:  # a peer of the current route has gone
        return True
    if gain_s < MARGIN * now_s + MARGIN_S:
        return False
    new = tuple(leg for leg in best if leg not in current)
    row_s = sum(estimates.places[leg.place].layer_s[i] for leg in new for i in leg.layers)
    return gain_s * _HORIZON_TOKENS > _BULK * rows * row_s + fetch_s(estimates, new)


def _quickest(estimates: Estimates, layers: range, *, spans_first: bool) -> Route | None:
    """Viterbi over the layers: staying at a place is free, and arriving costs its hop."""
    paths: dict[str, tuple[float, tuple[str, ...]]] = {"": (0, ())}  # the best that ends at each
    senders = defaultdict(list)
    for (sender, name), saving_s in estimates.savings_s.items():
        senders[name].append((sender, saving_s))
    for layer in layers:
        best_s, best = min(paths.values())
        reached = {}
        for name, place in estimates.places.items():
            if layer in place.layer_s:
                ways = [paths.get(name, (math.inf, ())), (best_s + place.hop_s, best)]
                ways += (
                    (paths[sender][0] + place.hop_s - saving_s, paths[sender][1])
                    for sender, saving_s in senders[name]
                    if sender in paths
                )
                time_s, path = min(ways, key=lambda way: way[0])
                time_s += estimates.weighed_s(name, layer)
                time_s += _LAST_RESORT_S * (spans_first and name in (HERE, ALONE))
                reached[name] = time_s, (*path, name)
        if not (paths := reached):
            return None
    legs, start = [], layers.start
    for name, run in groupby(min(paths.values())[1]):
        legs.append(Leg(range(start, start := start + len(list(run))), name))
    return tuple(legs)


def _route_s(estimates: Estimates, route: Route) -> float:
    hops = pairwise(leg.place for leg in route)
    saved_s = sum(estimates.savings_s.get(hop, 0) for hop in hops)
    return sum(_leg_s(estimates, leg) for leg in route) - saved_s


def _leg_s(estimates: Estimates, leg: Leg) -> float:
    place = estimates.places.get(leg.place, Place({}))
    if not all(layer in place.layer_s for layer in leg.layers):
        return math.inf
    return place.hop_s + sum(estimates.weighed_s(leg.place, layer) for layer in leg.layers)


def _bytes_here(estimates: Estimates, route: Route) -> int:
    return sum(estimates.dense_bytes[i] for leg in route if not leg.remote for i in leg.layers)
