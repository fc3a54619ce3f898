from types import SimpleNamespace

import pytest

from lumabri.swarm.peers import backoff, waiting
from lumabri.swarm.peers.backoff import Backoff, Fault
from lumabri.swarm.peers.waiting import Stalled, Wait


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now_s=0, monotonic=lambda: clock.now_s)
    monkeypatch.setattr(backoff, "time", clock)
    monkeypatch.setattr(waiting, "time", clock)
    return clock


def test_a_rest_doubles_only_while_the_peer_keeps_failing(clock):
    peer = Backoff()
    for failed_s, back_s in ((0, 4), (10, 18), (11, 18), (20, 36), (5000, 5004)):
        clock.now_s = failed_s
        peer.fail(Fault.REFUSED, "no")
        clock.now_s = back_s - 0.1
        assert peer.resting
        clock.now_s = back_s
        assert not peer.resting


def test_neither_a_lesser_fault_nor_a_good_answer_nor_a_new_offer_ends_a_stall(clock):
    peer = Backoff()
    peer.fail(Fault.STALLED, "it sat")
    peer.fail(Fault.DOWN, "it left")
    peer.recover()
    peer.reconsider()
    assert (peer.fault, peer.resting) == (Fault.STALLED, True)
    clock.now_s = 31
    peer.recover()
    assert peer.fault is None


def gives_up_after_s(clock, size_bytes=0, usual_s=0, moves_until_s=0, step_s=0.25):
    link = SimpleNamespace(moved_at=0)
    wait = Wait("peer 1", link, size_bytes, usual_s)
    with pytest.raises(Stalled):  # noqa: PT012
        while clock.now_s < 10**5:
            clock.now_s += step_s
            link.moved_at = min(clock.now_s, moves_until_s)
            wait.check(lambda: 4)
    return clock.now_s


@pytest.mark.parametrize(
    ("case", "after_s"),
    [
        ({}, 4),
        ({"usual_s": 2}, 12),
        ({"size_bytes": 10**6, "moves_until_s": 100}, 104),
        ({"size_bytes": 160_000, "moves_until_s": 10**6}, 44.25),
        ({"step_s": 600}, 2400),
    ],
    ids=["silent", "known to be slow", "moving bytes", "trickling", "we were suspended"],
)
def test_when_a_wait_is_given_up(clock, case, after_s):
    assert gives_up_after_s(clock, **case) == after_s
