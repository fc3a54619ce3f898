"""Near donors' stripes of experts, and their runs of slices."""

from dataclasses import replace
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lumabri.bitset import Bitset
from lumabri.tracker.holdings import ExpertHolding
from lumabri.tracker.placement import Placement, assign_experts
from lumabri.tracker.slicing import MOST_PEERS, Slicing
from tests.support.nodes import version

LAYERS, PER_LAYER, GB = 6, 48, 10**9
MODEL = ExpertHolding(version(), Bitset.below(LAYERS), PER_LAYER, Bitset())
EVERY = MODEL.every_expert


def near(per_layer=1, gb_s=20, most_slices=32, **fields):
    capacity, speed = int(per_layer * LAYERS), int(gb_s * GB)
    return replace(MODEL, capacity=capacity, speed_bytes_s=speed, most_slices=most_slices, **fields)


def in_turn(policy, *donors):
    shares = {}
    for number, donor in enumerate(donors):
        shares |= policy.update({bytes([number]): donor}, settled=True)
    return [shares.get(bytes([number])) for number in range(len(donors))]


def widths(share):
    return [len(share.window(layer * PER_LAYER, PER_LAYER)) for layer in range(LAYERS)]


def test_near_donors_each_take_a_run_of_every_layer():
    shares = in_turn(Placement(MODEL), near(24), near(16), near(8))
    for share, experts in zip(shares, (range(24), range(24, 40), range(40, 48)), strict=True):
        assert share == Bitset(i * PER_LAYER + e for i in range(LAYERS) for e in experts)


def test_small_donors_take_a_quarter_of_fewer_layers():
    shares = in_turn(Placement(MODEL), *[near(4)] * 12)
    assert all(sorted(widths(share)) == [0, 0, 0, 0, 12, 12] for share in shares)
    assert Bitset().union(*shares) == EVERY


@pytest.mark.parametrize(
    ("second", "relief"),
    [
        (near(24, 20), (12, 12)),
        (near(24, 40), (16, 8)),
        (near(24, 10**9), (22, 2)),  # It counts as 200 GB/s.
        (near(24, 40, streamed=True), (2, 22)),
    ],
)
def test_second_copies_relieve_the_slower_holder_most(second, relief):
    *holders, spare = in_turn(Placement(MODEL), near(24, 20), second, near(24))
    assert [widths(spare & share) for share in holders] == [[n] * LAYERS for n in relief]


def test_a_repair_leaves_the_stripes_even():
    first, _, third = in_turn(Placement(MODEL), near(24), near(24), near(24))
    survivors = {b"a": near(24, claimed=first), b"c": near(24, claimed=third)}
    shares = assign_experts(survivors).values()
    assert Bitset().union(*shares) == EVERY
    assert [widths(share) for share in shares] == [[24] * LAYERS] * 2


def test_a_donor_that_wants_spans_gets_whole_layers_beside_stripes():
    house, far = in_turn(Placement(MODEL), near(32), near(16, wants_spans=True))
    assert widths(far) == [48, 48, 0, 0, 0, 0]
    assert house == EVERY - far


def test_2_000_near_donors_cover_82_000_experts():
    model = replace(near(), layers=Bitset.below(92), per_layer=896, capacity=42)
    shares = assign_experts({n.to_bytes(2): model for n in range(2000)})
    assert Bitset().union(*shares.values()) == model.every_expert


@pytest.mark.parametrize(
    ("donors", "counts"),
    [
        ([near(gb_s=10), near(gb_s=30)], [8, 24]),
        ([near(gb_s=10), near(gb_s=30, most_slices=5), near(gb_s=20)], [9, 5, 18]),
        ([near(most_slices=3), near(most_slices=4)], [3, 4]),
        ([near(), near(), near(), near(), near(gb_s=10**9)], [4, 4, 4, 4, 16]),
        ([near(), near(gb_s=0.1), near()], [16, 0, 16]),
        ([near(), near(wants_spans=True), near(gb_s=0), near(most_slices=0)], [32, 0, 0, 0]),
    ],
)
def test_slices_follow_speed_as_far_as_room_and_belief_go(donors, counts):
    assert [len(run) for run in in_turn(Slicing(), *donors)] == counts


def test_the_last_slices_are_left_to_an_origin():
    assert in_turn(Slicing(), near(0, 10, held=EVERY), near(1, 30)) == [None, Bitset(range(24))]


def test_a_join_moves_at_most_a_third_of_the_slices():
    for count in range(1, MOST_PEERS):
        before, after = (in_turn(Slicing(), *[near()] * n) for n in (count, count + 1))
        assert sum(len(new - old) for old, new in zip(before, after, strict=False)) <= 32 / 3


def test_a_donor_that_changes_its_claimed_speed_moves_nobody():
    slicing = Slicing()
    _, run = in_turn(slicing, near(), near())
    assert slicing.update({bytes([1]): near(gb_s=60)}, settled=True) == {bytes([1]): run}


def test_only_a_clearly_quicker_newcomer_takes_a_place_in_a_full_set():
    full = [near()] * MOST_PEERS
    assert in_turn(Slicing(), *full, near(gb_s=25)) == [*in_turn(Slicing(), *full), Bitset()]
    runs = in_turn(Slicing(), *full, near(gb_s=40))
    assert (len(runs[-1]), runs.count(Bitset())) == (4, 1)


events = st.tuples(
    st.binary(min_size=1, max_size=1).map(lambda key: bytes([key[0] % 20])),
    st.none() | st.builds(near, gb_s=st.integers(1, 60), most_slices=st.integers(0, 32)),
)


@given(st.lists(events, max_size=40))
def test_runs_stay_apart_and_a_restarted_tracker_keeps_them(events):
    slicing, donors, runs = Slicing(), {}, {}
    for key, donor in events:
        if donor and donors.get(key):  # Only the first speed that it claims counts.
            donor = replace(donor, speed_bytes_s=donors[key].speed_bytes_s)
        donors[key] = donor
        runs |= slicing.update({key: donor}, settled=True)
    donors = {key: replace(d, claimed_slices=runs[key]) for key, d in donors.items() if d}
    taken = sorted((list(runs[key]) for key in donors if runs[key]), key=min)
    assert all(a + 1 == b for a, b in pairwise(n for run in taken for n in run))
    assert all(len(runs[key]) <= donor.most_slices for key, donor in donors.items())

    restarted = Slicing()
    for key, donor in reversed(donors.items()):
        if runs[key]:
            assert restarted.update({key: donor}, settled=False) == {key: runs[key]}
    assert restarted.update({}, settled=True) == {}
