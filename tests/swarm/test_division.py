"""The policy that divides a call, on made-up times in milliseconds."""

from collections import Counter
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lumabri.bitset import Bitset
from lumabri.kernels import MatrixShape
from lumabri.swarm.peers.divider import ExpertLoad, _fractions
from lumabri.swarm.peers.division import Cost, Machine, Team, cover, divide_experts, divide_slices
from lumabri.swarm.peers.shortlist import shortlist

EDGES = MatrixShape(1, 4096, 2048, is_f32=False).edges
ALL = (1 << 32) - 1


def machine(name, held, away_ms, whole_ms=0.2, link_ms=0, check_ms=0):
    time = Cost(away_ms / 1000, whole_ms / 1000)
    return Machine(
        name, Bitset.from_bits(held), time, Cost(link_ms / 1000), Cost(0, check_ms / 1000)
    )


def parts_of(division):
    return {portion.machine.peer: portion.parts.bits for portion in division.portions}


def counts_of(division):
    return {peer: bits.bit_count() for peer, bits in parts_of(division).items()}


def covered(needed, *machines, **options):
    return parts_of(cover(Bitset.from_bits(needed), machines, **options))


def divided(needed, *machines):
    needed = Bitset.from_bits(needed)
    return divide_experts(dict.fromkeys(needed, 1 / len(needed)), machines, cover(needed, machines))


class TestCovering:
    def test_the_quickest_replica_gets_the_whole_call(self):
        assert covered(0xFF, machine("far", 0xFF, 30), machine("near", 0xFF, 2)) == {"near": 0xFF}

    def test_a_near_peer_that_computes_slowly_loses_to_a_further_quick_one(self):
        machines = machine("slow", 0xFF, 0.1, 8), machine("quick", 0xFF, 2)
        assert covered(0xFF, *machines) == {"quick": 0xFF}

    def test_two_near_halves_beat_one_far_whole(self):
        machines = machine("low", 0x0F, 1), machine("high", 0xF0, 1), machine("far", 0xFF, 30)
        assert covered(0xFF, *machines) == {"low": 0x0F, "high": 0xF0}

    def test_a_far_peer_that_is_needed_anyway_takes_everything(self):
        assert covered(0xFF, machine("near", 0x0F, 1), machine("far", 0xFF, 30)) == {"far": 0xFF}

    def test_a_peer_that_reads_from_disk_gets_only_what_nobody_else_holds(self):
        machines = machine("ram", 0x7F, 1), machine("disk", 0xFF, 1, 40)
        assert parts_of(divided(0xFF, *machines)) == {"ram": 0x7F, "disk": 0x80}

    def test_experts_that_nobody_holds_are_left_out(self):
        assert covered(0b111, machine("a", 0b1001, 1)) == {"a": 0b1}
        assert covered(0b111) == {}

    def test_spreading_shares_load_among_near_equals_only(self):
        machines = machine("a", 1, 2), machine("b", 1, 2.4), machine("far", 1, 30)
        assert {peer for _ in range(100) for peer in covered(1, *machines)} == {"a"}
        turns = Counter(peer for _ in range(400) for peer in covered(1, *machines, spread=True))
        assert set(turns) == {"a", "b"}
        assert min(turns.values()) > 100


class TestExperts:
    def test_the_chatter_takes_a_share(self):
        machines = machine(None, 0xFF, 0, 8), machine("a", 0xFF, 0.3, 8)
        assert counts_of(divided(0xFF, *machines)) == {None: 4, "a": 4}

    def test_shares_follow_speed(self):
        machines = machine(None, 0xFF, 0, 24), machine("quick", 0xFF, 0.3, 8)
        assert counts_of(divided(0xFF, *machines)) == {None: 2, "quick": 6}

    def test_a_chatter_with_a_shared_expert_to_run_takes_fewer(self):
        machines = machine(None, 0xFF, 2, 8), machine("a", 0xFF, 0.3, 8)
        assert counts_of(divided(0xFF, *machines)) == {None: 3, "a": 5}

    def test_the_chatter_relieves_whichever_stripe_has_most(self):
        stripes = machine("low", 0x3F, 0.3, 16), machine("high", 0xC0, 0.3, 16)
        assert counts_of(divided(0xFF, machine(None, 0xFF, 0, 16), *stripes)) == {
            None: 3,
            "low": 3,
            "high": 2,
        }

    @pytest.mark.parametrize(("count", "called"), [(2, 2), (4, 4), (6, 4), (8, 8)])
    def test_each_machine_that_helps_is_called(self, count, called):
        machines = [machine(f"peer {n}", 0xFF, 0.3, 40) for n in range(count)]
        assert len(divided(0xFF, *machines).peers) == called

    @pytest.mark.parametrize(
        "peer",
        [
            machine("far", 0xFF, 8, 8),
            machine("slow", 0xFF, 0.3, 80),
            machine("checked from this disk at as much as doing it", 0xFF, 0.3, 8, check_ms=8),
        ],
        ids=lambda peer: peer.peer,
    )
    def test_a_peer_that_would_not_help_is_left_idle(self, peer):
        assert divided(0xFF, machine(None, 0xFF, 0, 8), peer).peers == []

    def test_the_link_limits_how_many_are_called(self):
        def called(link_ms):
            machines = [machine(f"peer {n}", 0xFF, link_ms, 32, link_ms) for n in range(8)]
            return len(divided(0xFF, *machines).peers)

        assert (called(0.02), called(2), called(6), called(18)) == (8, 4, 2, 1)

    def test_a_small_call_is_not_worth_a_second_peer(self):
        assert len(divided(0xFF, machine("a", 0xFF, 0.3), machine("b", 0xFF, 0.3)).peers) == 1


class TestSlices:
    def test_equal_machines_get_about_equal_runs(self):
        peers = [machine(name, ALL, 0.3, 100) for name in "abc"]
        division = divide_slices(EDGES, machine(None, ALL, 0, 100), peers)
        assert parts_of(division) == {"a": 0xFF, "b": 0xFF00, "c": 0xFF0000, None: 0xFF000000}
        assert division.total_s == pytest.approx(0.0264)

    def test_a_peer_gets_no_more_than_its_stripe_and_the_others_make_up_for_it(self):
        peers = machine("small", 0xF, 0.3, 100), machine("large", ALL - 0xF, 0.3, 100)
        division = divide_slices(EDGES, machine(None, ALL, 0, 100), peers)
        assert counts_of(division) == {"small": 4, "large": 14, None: 14}

    def test_a_small_matrix_stays_whole(self):
        division = divide_slices(EDGES, machine(None, ALL, 0, 0.5), [machine("a", ALL, 0.3, 0.5)])
        assert parts_of(division) == {None: ALL}

    def test_groups_are_never_cut(self):
        edges = MatrixShape(8, 1024, 4096, is_f32=False).edges
        division = divide_slices(edges, machine(None, ALL, 0, 30), [machine("a", ALL, 0.3, 10)])
        assert [portion.fraction for portion in division.portions] == [0.75, 0.25]


_PEERS = st.lists(
    st.tuples(st.integers(1, ALL), st.floats(0, 5), st.floats(0.01, 100), st.floats(0, 1)),
    max_size=6,
).map(lambda peers: [machine(number + 1, *each) for number, each in enumerate(peers)])


def assert_each_part_has_one_holder(division, needed):
    assert sum(portion.parts.bits for portion in division.portions) == needed
    assert division.parts.bits == needed
    assert all(portion.parts <= portion.machine.held for portion in division.portions)


@given(st.integers(1, ALL), st.floats(0.01, 100), _PEERS)
def test_any_division_of_experts_is_whole_and_no_slower_than_the_fewest(needed, own_ms, peers):
    machines = [machine(None, ALL, 0, own_ms), *peers]
    division = divided(needed, *machines)
    assert_each_part_has_one_holder(division, needed)
    assert division.total_s <= cover(Bitset.from_bits(needed), machines).total_s


@given(st.integers(1, 40), st.integers(1, 3000), st.floats(0.01, 100), _PEERS)
def test_any_division_of_slices_is_whole_and_no_slower_than_none(groups, rows, own_ms, peers):
    edges = MatrixShape(groups, rows, 64, is_f32=False).edges
    division = divide_slices(edges, machine(None, ALL, 0, own_ms), peers)
    assert_each_part_has_one_holder(division, ALL)
    assert division.total_s <= own_ms / 1000
    for portion in division.portions:
        if portion.machine.peer:
            assert all(b == a + 1 for a, b in pairwise(portion.parts))
            assert portion.fraction > 0


def test_the_shortlist_covers_first_and_stops_at_its_depth():
    ranked = [("a", 0b01), ("b", 0b01), ("c", 0b01), ("d", 0b10), ("e", 0b11), ("f", 0b11)]
    assert shortlist(((peer, Bitset.from_bits(held)) for peer, held in ranked), 2) == list("adbe")


def test_a_prompt_that_favours_a_few_experts_is_shared_evenly():
    slots = dict.fromkeys(range(24), 4) | {24: 60, 25: 60, 26: 120}
    fractions = _fractions(ExpertLoad(0, 128, Bitset(slots), slots))
    team = Team([machine(name, ALL, 0, 1000) for name in (None, "a")])
    assert [each.fraction for each in team.share_out(fractions)] == pytest.approx([0.5, 0.5])
