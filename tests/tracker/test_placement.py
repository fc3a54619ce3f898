from dataclasses import replace

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from lumabri.bitset import Bitset
from lumabri.tracker.holdings import ExpertHolding
from lumabri.tracker.placement import assign_experts
from lumabri.trust.version import Version

VERSION = Version("model", bytes(32), 1, bytes(32), b"")
LAYERS, PER_LAYER = 6, 8
NOTHING = ExpertHolding(VERSION, Bitset.below(LAYERS), PER_LAYER, held=Bitset())
EVERY = NOTHING.every_expert


def layers(*numbers):
    return Bitset(number * PER_LAYER + expert for number in numbers for expert in range(PER_LAYER))


def donor(capacity, claimed=(), allowed=()):
    return replace(NOTHING, capacity=capacity, claimed=Bitset(claimed), allowed=Bitset(allowed))


def fixed(held):
    return replace(NOTHING, held=held)


def replicas(shares):
    return sum(share.mask(LAYERS * PER_LAYER).astype(int) for share in shares.values())


def join_in_turn(capacities):
    shares = {}
    for count in range(1, len(capacities) + 1):
        keys = [bytes([n]) for n in range(count)]
        shares = assign_experts({k: donor(capacities[k[0]], shares.get(k, ())) for k in keys})
    return shares


def test_donors_take_whole_consecutive_layers():
    shares = join_in_turn([24, 16, 8])
    assert list(shares.values()) == [layers(0, 1, 2), layers(3, 4), layers(5)]


def test_a_remainder_completes_a_split_layer_rather_than_split_another():
    shares = join_in_turn([12, 12])
    assert shares[b"\0"] == layers(0) | Bitset(range(8, 12))
    assert shares[b"\1"] == layers(2) | Bitset(range(12, 16))


def test_a_gap_long_enough_is_preferred_to_an_earlier_one():
    shares = assign_experts({b"a": fixed(layers(1, 2)), b"b": donor(24)})
    assert shares == {b"b": layers(3, 4, 5)}


def test_uncovered_experts_come_first_and_then_the_least_replicated():
    swarm = {b"a": fixed(layers(0, 1, 2, 3, 4)), b"b": fixed(layers(0, 1, 3, 4)), b"c": donor(16)}
    assert assign_experts(swarm) == {b"c": layers(2, 5)}


def test_donors_cover_the_model_themselves_beside_an_origin_that_has_it_all():
    swarm = {b"o": fixed(EVERY), b"a": donor(24, layers(0, 1, 2)), b"b": donor(24, layers(0, 1, 2))}
    assert (replicas(assign_experts(swarm)) == 1).all()


def test_a_lost_lease_moves_only_spare_copies_and_only_as_many_as_it_must():
    survivors = {
        b"a": donor(16, layers(0, 1)),
        b"b": donor(24, layers(2, 3, 4)),
        b"c": donor(16, layers(0, 1)),
    }
    shares = assign_experts(survivors)
    assert replicas(shares).min() == 1
    moved = [key for key in shares if shares[key] != survivors[key].claimed]
    assert len(moved) == 1
    assert shares[moved[0]] == layers(0, 5)


def test_a_tracker_that_has_just_started_moves_nobody():
    heard_so_far = {b"a": donor(16, layers(0, 1)), b"b": donor(16, layers(0, 1))}
    assert set(assign_experts(heard_so_far, settled=False).values()) == {layers(0, 1)}


def test_a_donor_that_returns_with_less_room_keeps_what_fits():
    assert assign_experts({b"a": donor(8, layers(3, 4))}) == {b"a": layers(3)}


def test_claims_and_limits_outside_the_model_are_ignored():
    beyond = [LAYERS * PER_LAYER]
    assert assign_experts({b"a": donor(10**9, beyond), b"b": donor(4, allowed=beyond)}) == {
        b"a": EVERY,
        b"b": Bitset(),
    }


def test_layers_without_experts_are_skipped():
    sparse = replace(donor(16), layers=Bitset([1, 3, 5]))
    assert assign_experts({b"a": sparse}) == {b"a": layers(1, 3)}


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.integers(1, 47), min_size=1, max_size=8))
def test_joining_fills_every_donor_evenly_and_moves_nobody(capacities):
    before, shares = join_in_turn(capacities[:-1]), join_in_turn(capacities)
    assert [len(shares[bytes([n])]) for n in range(len(capacities))] == capacities
    assert before.items() <= shares.items()
    assert np.ptp(replicas(shares)) <= 1


sets = st.integers(0, EVERY.bits).map(Bitset.from_bits)


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.lists(st.tuples(st.integers(1, 47), sets, sets | st.just(())), min_size=1, max_size=6))
def test_any_swarm_gets_shares_within_its_limits_and_loses_no_coverage(pledges):
    swarm = {bytes([n]): donor(*pledge) for n, pledge in enumerate(pledges)}
    unrepaired, shares = assign_experts(swarm, settled=False), assign_experts(swarm)
    for key, holding in swarm.items():
        allowed = holding.allowed or EVERY
        assert shares[key] <= allowed
        assert len(shares[key]) == min(holding.capacity, len(allowed))
    assert ((replicas(shares) > 0) >= (replicas(unrepaired) > 0)).all()


def test_a_model_of_82_000_experts_is_covered_by_2_000_donors():
    model = replace(NOTHING, layers=Bitset.below(92), per_layer=896)
    shares = assign_experts({n.to_bytes(2): replace(model, capacity=42) for n in range(2000)})
    assert Bitset().union(*shares.values()) == model.every_expert


def distant(capacity, claimed=()):
    return replace(donor(capacity, claimed), wants_spans=True)


def join_from_afar(capacities):
    shares = {}
    for count in range(1, len(capacities) + 1):
        keys = [bytes([n]) for n in range(count)]
        shares = assign_experts({k: distant(capacities[k[0]], shares.get(k, ())) for k in keys})
    return list(shares.values())


def test_distant_donors_split_only_the_last_layer_and_only_while_coverage_needs_it():
    lower, upper = Bitset(range(40, 44)), Bitset(range(44, 48))
    assert join_from_afar([28, 20]) == [layers(0, 1, 2) | upper, layers(3, 4) | lower]
    assert join_from_afar([28, 20, 13])[2] == layers(5)


def test_a_distant_donors_leftover_room_is_used_when_a_loss_uncovers_experts():
    a, b = distant(28, layers(0, 1, 2)), distant(20, layers(3, 4))
    assert assign_experts({b"a": a, b"b": b, b"c": fixed(layers(5))}) == {
        b"a": a.claimed,
        b"b": b.claimed,
    }
    assert (replicas(assign_experts({b"a": a, b"b": b})) == 1).all()


def test_a_distant_donor_with_no_room_for_a_layer_still_gets_a_share():
    assert len(assign_experts({b"a": fixed(layers(0, 1, 2, 3, 4, 5)), b"b": distant(5)})[b"b"]) == 5


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.lists(st.integers(1, 47), min_size=1, max_size=8))
def test_distant_donors_cover_all_that_they_have_room_for(capacities):
    shares = join_from_afar(capacities)
    assert all(0 < len(share) <= room for share, room in zip(shares, capacities, strict=True))
    assert len(Bitset().union(*shares)) == min(sum(capacities), len(EVERY))
