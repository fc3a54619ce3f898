import itertools
import math
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lumabri.swarm.spans.plan import (
    ALONE,
    HERE,
    MARGIN,
    MARGIN_S,
    Estimates,
    Leg,
    Place,
    plan,
    worth_moving,
)

LAYERS = range(24)
GB = 10**9


def place(layer_ms, hop_ms=0, layers=LAYERS, fetch_s=0):
    return Place(
        dict.fromkeys(layers, layer_ms / 1e3), hop_ms / 1e3, dict.fromkeys(layers, fetch_s)
    )


def estimates(here_ms, ram_bytes=100 * GB, always=False, fetch_s=0, **peers):
    return Estimates({HERE: place(here_ms, fetch_s=fetch_s), **peers}, [GB] * 24, ram_bytes, always)


def route(*legs):
    cuts = [0, *legs[1::2], 24]
    return tuple(map(Leg, itertools.starmap(range, itertools.pairwise(cuts)), legs[::2]))


def test_a_near_peer_runs_experts_and_a_distant_one_the_span():
    assert plan(estimates(1.4, a=place(1, 0.5)), LAYERS) == route(HERE)
    assert plan(estimates(31, a=place(1, 30)), LAYERS) == route("a")


def test_a_near_span_wins_where_calls_would_add_half_to_each_layer():
    assert plan(estimates(2.2, a=place(1.45, 0.5)), LAYERS) == route("a")
    assert plan(estimates(1.7, a=place(1.45, 0.5)), LAYERS) == route(HERE)


def test_the_quicker_of_two_very_quick_holders_wins():
    swarm = estimates(31, quick=place(0.3, 5.1), slow=place(1.2, 5))
    assert plan(swarm, LAYERS) == route("quick")
    assert worth_moving(swarm, route("slow"), route("quick"), rows=100)


def test_one_hop_beats_two_unless_the_two_are_much_quicker():
    halves = {"b": place(1, 30, range(12)), "c": place(1, 30, range(12, 24))}
    assert plan(estimates(31, a=place(1.5, 30), **halves), LAYERS) == route("a")
    assert plan(estimates(31, a=place(4, 30), **halves), LAYERS) == route("b", 12, "c")


def test_a_chain_of_neighbours_beats_nearer_holders_that_are_far_apart():
    front, back = range(12), range(12, 24)
    apart = {"a": place(1, 25, front), "b": place(1, 25, back)}
    neighbours = {"c": place(1, 30, front), "d": place(1, 30, back)}
    unmeasured = estimates(31, **apart, **neighbours)
    measured = replace(unmeasured, savings_s={("a", "b"): 0.002, ("c", "d"): 0.029})
    before, after = plan(unmeasured, LAYERS), plan(measured, LAYERS)
    assert (before, after) == (route("a", 12, "b"), route("c", 12, "d"))
    far = replace(measured, savings_s={("c", "d"): 0.015})
    assert worth_moving(replace(measured, savings_s={("c", "d"): 0.06}), before, after, 0)
    assert not worth_moving(far, before, after, 0)


def test_a_gap_between_spans_runs_here():
    peers = {"a": place(1, 30, range(10)), "b": place(1, 30, range(14, 24))}
    assert plan(estimates(31, **peers), LAYERS) == route("a", 10, HERE, 14, "b")


def test_experts_on_this_disk_beat_a_distant_span_but_not_near_experts():
    alone = {ALONE: place(1)}
    assert plan(estimates(31, a=place(1, 30), **alone), LAYERS) == route(ALONE)
    assert plan(estimates(1.4, a=place(1, 0.5), **alone), LAYERS) == route(HERE)


@pytest.mark.parametrize("reason", [{"always": True}, {"ram_bytes": 20 * GB}])
def test_a_slow_span_is_taken_when_asked_for_or_when_dense_weights_do_not_fit(reason):
    slow = estimates(1, a=place(50, 100, range(4, 24)), **reason)
    assert plan(slow, LAYERS) == route(HERE, 4, "a")
    assert worth_moving(slow, route(HERE), route(HERE, 4, "a"), rows=8000)


def test_what_the_rest_of_a_route_holds_counts_against_the_ram():
    near = estimates(1, ram_bytes=20 * GB, a=place(1, 1))
    assert plan(near, range(12, 24), route("b", 12, "c")[:1]) == (Leg(range(12, 24), HERE),)
    assert plan(near, range(12, 24), route(HERE, 12, "c")[:1]) == (Leg(range(12, 24), "a"),)


def test_there_is_no_route_over_a_layer_that_nobody_runs():
    assert plan(Estimates({"a": place(1, 1, range(23))}, [GB] * 24, 0), LAYERS) is None


def test_a_move_must_gain_enough_and_pay_for_itself():
    def moves(rows, to="b", a_ms=10, b_ms=5, **options):
        swarm = estimates(1, a=place(a_ms, 30), b=place(b_ms, 30), **options)
        return worth_moving(swarm, route("a"), route(to), rows)

    assert moves(rows=100)
    assert not moves(rows=100, b_ms=9)
    assert not moves(rows=8000)
    assert moves(rows=100, to=HERE)
    assert not moves(rows=100, to=HERE, fetch_s=50)


def test_a_route_whose_holder_has_gone_is_left_at_any_price():
    assert worth_moving(estimates(31, fetch_s=1000), route("a"), route(HERE), rows=8000)


_PLACES = st.builds(
    Place, st.dictionaries(st.integers(0, 4), st.floats(0, 0.05)), st.floats(0, 0.1)
)


@given(st.dictionaries(st.sampled_from("abc"), _PLACES), st.floats(0, 0.1))
def test_no_other_route_is_quicker(peers, here_s):
    places = {HERE: Place(dict.fromkeys(range(5), here_s)), **peers}

    def layer_s(name, layer):
        if name == HERE:
            return here_s
        times_s = {n: peer.layer_s.get(layer, math.inf) * (1 + MARGIN) for n, peer in peers.items()}
        return times_s[name] + max(MARGIN_S - min(times_s.values()), 0)

    def time_s(names):
        hops_s = sum(places[name].hop_s for name, _ in itertools.groupby(names))
        return hops_s + sum(map(layer_s, names, range(5)))

    legs = plan(Estimates(places, [1] * 5, 5), range(5))
    assert [layer for leg in legs for layer in leg.layers] == list(range(5))
    best_s = min(map(time_s, itertools.product(places, repeat=5)))
    assert time_s([leg.place for leg in legs for _ in leg.layers]) == pytest.approx(best_s)
