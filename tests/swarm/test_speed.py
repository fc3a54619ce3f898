from unittest.mock import Mock

import pytest

from lumabri.swarm.peers.speed import Rate, Speed
from lumabri.swarm.peers.work import Work
from lumabri.swarm.trial import Trial

ONE_ROW, PROMPT = Work(20e6, 1, 10_000), Work(300e6, 32, 5e6)


def record(speed, work, elapsed_s, compute_s, **options):
    speed.record_call(speed.experts, work, elapsed_s, compute_s, **options)


def test_one_hiccup_does_not_change_a_speed_but_a_trend_does():
    speed = Speed()
    for elapsed_s in [0.002] * 8 + [3.0]:
        record(speed, ONE_ROW, elapsed_s, 0.001)
    assert speed.predict_experts_s(ONE_ROW) == pytest.approx(0.002)
    for _ in range(5):
        record(speed, ONE_ROW, 0.03, 0.001)
    assert speed.predict_experts_s(ONE_ROW) == pytest.approx(0.03)


@pytest.mark.parametrize("claimed_s", [0, 0.01, 4000])
def test_a_peer_cannot_talk_its_measured_time_down(claimed_s):
    speed = Speed()
    record(speed, ONE_ROW, 0.03, claimed_s)
    assert speed.predict_experts_s(ONE_ROW) == pytest.approx(0.03)


def test_a_large_call_shows_the_link_and_the_arithmetic():
    speed = Speed()
    record(speed, ONE_ROW, 0.002, 0.001)
    record(speed, PROMPT, 0.501, 0.1)
    assert speed.wire_byte_s == pytest.approx(0.4 / 5e6)
    assert speed.predict_experts_s(PROMPT) == pytest.approx(0.501)
    assert speed.experts.predict_s(ONE_ROW) == pytest.approx(0.001)


def test_replies_that_lay_unread_bring_a_latency_down_by_half_at_most():
    speed = Speed()
    record(speed, ONE_ROW, 0.003, 0.001)
    for _ in range(20):
        record(speed, ONE_ROW, 0.5, 0.001, is_exact=False)
    assert 0.001 < speed.latency.value < 0.0015
    for _ in range(500):
        record(speed, ONE_ROW, 0.5, 0.001, is_exact=False)
    assert speed.latency.least == pytest.approx(0.001)


def test_one_late_reply_does_not_prop_up_the_latency_of_those_that_lie_unread():
    speed = Speed()
    for elapsed_s in [0.002] * 8 + [0.1]:
        record(speed, ONE_ROW, elapsed_s, 0.001)
    for _ in range(500):
        record(speed, ONE_ROW, 0.5, 0.001, is_exact=False)
    assert speed.latency.value == pytest.approx(0.0005)


def test_calls_with_a_few_rows_for_each_weight_are_learnt_from_and_tell_of_no_others():
    rate, short_prompt = Rate(), Work(300e6, 3)
    rate.record(ONE_ROW, 0.001)
    before_s = rate.predict_s(PROMPT)
    rate.record(short_prompt, 0.04)
    assert rate.predict_s(short_prompt) == pytest.approx(0.04)
    assert rate.predict_s(ONE_ROW) == pytest.approx(0.001)
    assert rate.predict_s(PROMPT) == before_s


def test_a_rate_is_the_mean_over_unlike_matrices_until_they_are_old(monkeypatch):
    now = [0.0]
    monkeypatch.setattr("lumabri.swarm.peers.speed.time", Mock(monotonic=lambda: now[0]))
    rate = Rate()
    for compute_s in [0.001, 0.003] * 15 + [9, 0]:
        rate.record(ONE_ROW, compute_s)
    assert rate.predict_s(ONE_ROW) == pytest.approx(0.002)
    now[0] += 1
    for _ in range(5):
        rate.record(ONE_ROW, 0.02)
    assert rate.predict_s(ONE_ROW) == pytest.approx(0.02)


def run(trial, passes, divided_s, undivided_s, rows=lambda number: 1):
    """How many of the passes were divided."""
    count = 0
    for number in range(passes):
        divided = trial.divides(rows(number))
        trial.record(rows(number), divided_s if divided else undivided_s, divided=divided)
        count += divided
    return count


@pytest.mark.parametrize("undivided_s", [1.1, 1.5, 10])
def test_trying_the_slower_way_costs_little(undivided_s):
    undivided = 2000 - run(Trial(), 2000, 1, undivided_s)
    assert undivided > 1
    assert undivided * (undivided_s - 1) < 0.025 * 2000


def test_dividing_stops_soon_if_it_is_slower_and_comes_back_if_that_changes():
    trial = Trial()
    assert run(trial, 1000, 1.2, 1) < 25
    assert not trial.is_dividing_quicker
    run(trial, 300, 1, 1.5)
    assert trial.is_dividing_quicker


def test_one_slow_pass_does_not_stop_it():
    trial = Trial()
    run(trial, 9, 1, 0.5)
    assert run(trial, 200, 1, 1.5) > 190


def test_passes_of_different_sizes_are_not_compared():
    assert run(Trial(), 100, 2, 1, rows=lambda number: 1 + number % 2) == 100
