"""Where each layer should run: pure policy, from predicted times."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

HERE = "here"
"""The normal place: dense weights on the chatter, and experts where `--experts` puts them."""

ALONE = "alone"
"""On the chatter, experts included, though peers could run them."""

MARGIN_S, MARGIN = 0.0015, 0.2
"""To win clearly, a place must save this much time in each layer, and this share besides."""

_HORIZON_TOKENS = 256  # a move must pay for itself within so many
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
    place: str  # HERE, ALONE, or a peer's key in hex

    @property
    def remote(self) -> bool:
        return self.place not in (HERE, ALONE)


Route = tuple[Leg, ...]


@dataclass(frozen=True)
class Terrain:
    """All that a plan depends on."""

    places: Mapping[str, Place]
    dense_bytes: Sequence[int]  # of each layer
    ram_bytes: int  # for dense weights on the chatter
    always: bool = False  # take a span wherever there is one


def plan(terrain: Terrain, layers: range, rest: Route = ()) -> Route | None:
    """The quickest way through `layers`, if there is any. `rest` takes care of the others."""
    route = _quickest(terrain, layers, spans_first=terrain.always)
    if route and not fits(terrain, rest + route):
        return _quickest(terrain, layers, spans_first=True)
    return route


def fits(terrain: Terrain, route: Route) -> bool:
    return _bytes_here(terrain, route) <= terrain.ram_bytes


def fetch_s(terrain: Terrain, route: Route) -> float:
    """The download that comes before the route's first token."""
    return sum(terrain.places[leg.place].fetch_s.get(i, 0) for leg in route for i in leg.layers)


def worth_moving(terrain: Terrain, current: Route, best: Route, rows: int) -> bool:
    """Whether `best` gains enough to pay for fetching, and for replaying `rows` positions."""
    relief_bytes = _bytes_here(terrain, current) - _bytes_here(terrain, best)
    if relief_bytes > 0 and (terrain.always or not fits(terrain, current)):
        return True
    now_s = sum(_leg_s(terrain, leg, weighed=True) for leg in current)
    gain_s = now_s - sum(_leg_s(terrain, leg, weighed=True) for leg in best)
    if now_s == math.inf:  # a peer of the current route has gone
        return True
    if gain_s < MARGIN * now_s + MARGIN_S:
        return False
    new = tuple(leg for leg in best if leg not in current)
    row_s = sum(_leg_s(terrain, leg) - terrain.places[leg.place].hop_s for leg in new)
    return gain_s * _HORIZON_TOKENS > _BULK * rows * row_s + fetch_s(terrain, new)


def _quickest(terrain: Terrain, layers: range, *, spans_first: bool) -> Route | None:
    """Viterbi over the layers: staying at a place is free, and arriving costs its hop."""
    paths: dict[str, tuple[float, tuple[str, ...]]] = {"": (0, ())}  # the best that ends at each
    for layer in layers:
        best_s, best = min(paths.values())
        reached = {}
        for name, place in terrain.places.items():
            if layer in place.layer_s:
                stay = paths.get(name, (math.inf, ()))
                time_s, path = (
                    stay if stay[0] <= best_s + place.hop_s else (best_s + place.hop_s, best)
                )
                time_s += _weigh(name, place.layer_s[layer])
                time_s += _LAST_RESORT_S * (spans_first and name in (HERE, ALONE))
                reached[name] = time_s, (*path, name)
        if not (paths := reached):
            return None
    legs, start = [], layers.start
    for name, run in groupby(min(paths.values())[1]):
        legs.append(Leg(range(start, start := start + len(list(run))), name))
    return tuple(legs)


def _weigh(place: str, layer_s: float) -> float:
    """Every other place has a handicap against the normal one."""
    return layer_s if place == HERE else layer_s * (1 + MARGIN) + MARGIN_S


def _leg_s(terrain: Terrain, leg: Leg, *, weighed: bool = False) -> float:
    place = terrain.places.get(leg.place, Place({}))
    times_s = (place.layer_s.get(layer, math.inf) for layer in leg.layers)
    return place.hop_s + sum(_weigh(leg.place, s) if weighed else s for s in times_s)


def _bytes_here(terrain: Terrain, route: Route) -> int:
    return sum(terrain.dense_bytes[i] for leg in route if not leg.remote for i in leg.layers)
