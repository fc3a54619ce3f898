from collections import Counter

import pytest

from lumabri.bitset import Bitset
from lumabri.swarm.peers.choice import Candidate, choose, shortlist
from lumabri.swarm.peers.speed import Speed


def holder(name, experts, latency_ms, slot_ms=0.025):
    return Candidate(
        name, Bitset.from_bits(experts), lambda slots: (latency_ms + slots * slot_ms) / 1000
    )


def chosen(needed, *holders, **options):
    plan = choose(Bitset.from_bits(needed), needed.bit_count(), holders, **options)
    return {part.peer: part.experts.bits for part in plan}


def test_the_quickest_replica_gets_the_whole_call():
    assert chosen(0xFF, holder("far", 0xFF, 30), holder("near", 0xFF, 2)) == {"near": 0xFF}


def test_a_near_peer_that_computes_slowly_loses_to_a_further_quick_one():
    assert chosen(0xFF, holder("slow", 0xFF, 0.1, 1), holder("quick", 0xFF, 2)) == {"quick": 0xFF}


def test_two_near_halves_beat_one_far_whole():
    holders = holder("low", 0x0F, 1), holder("high", 0xF0, 1), holder("far", 0xFF, 30)
    assert chosen(0xFF, *holders) == {"low": 0x0F, "high": 0xF0}


def test_a_far_peer_that_is_needed_anyway_takes_everything():
    assert chosen(0xFF, holder("near", 0x0F, 1), holder("far", 0xFF, 30)) == {"far": 0xFF}


def test_a_peer_that_reads_from_disk_gets_only_what_nobody_else_holds():
    holders = holder("ram", 0x7F, 1), holder("disk", 0xFF, 1, 5)
    assert chosen(0xFF, *holders) == {"ram": 0x7F, "disk": 0x80}


def test_experts_that_nobody_holds_are_left_out():
    assert chosen(0b111, holder("a", 0b1001, 1)) == {"a": 0b1}
    assert chosen(0b111) == {}


def test_spreading_shares_load_among_near_equals_only():
    holders = holder("a", 1, 2), holder("b", 1, 2.4), holder("far", 1, 30)
    assert {peer for _ in range(100) for peer in chosen(1, *holders)} == {"a"}
    turns = Counter(peer for _ in range(400) for peer in chosen(1, *holders, spread=True))
    assert set(turns) == {"a", "b"}
    assert min(turns.values()) > 100


def test_one_hiccup_does_not_change_a_speed_but_a_trend_does():
    speed = Speed()
    for elapsed_s in [0.002] * 8 + [3.0]:
        speed.record_call(8, elapsed_s, 0.001)
    assert speed.predict_call_s(8) == pytest.approx(0.002)
    for _ in range(5):
        speed.record_call(8, 0.03, 0.001)
    assert speed.predict_call_s(8) == pytest.approx(0.03)


@pytest.mark.parametrize("claimed_s", [0, 0.01, 4000])
def test_a_peer_cannot_talk_its_measured_time_down(claimed_s):
    speed = Speed()
    speed.record_call(8, 0.03, claimed_s)
    assert speed.predict_call_s(8) == pytest.approx(0.03)


def test_a_thin_link_shows_in_large_calls_only():
    speed = Speed()
    speed.record_call(8, 0.002, 0.001)
    speed.record_call(4096, 9.0, 0.1)
    assert (speed.predict_call_s(8), speed.predict_call_s(4096)) == pytest.approx((0.002, 9.0))


def test_the_shortlist_covers_first_and_stops_at_its_depth():
    ranked = [("a", 0b01), ("b", 0b01), ("c", 0b01), ("d", 0b10), ("e", 0b11), ("f", 0b11)]
    assert shortlist(((peer, Bitset.from_bits(held)) for peer, held in ranked), 2) == [
        "a",
        "d",
        "b",
        "e",
    ]
