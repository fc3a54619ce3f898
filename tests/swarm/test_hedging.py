from concurrent.futures import CancelledError, ThreadPoolExecutor

import pytest

from lumabri.swarm.peers import waiting
from lumabri.swarm.peers.executors import Executors
from tests.support.experts_suite import random_call
from tests.support.swarm import wait_until


@pytest.fixture(autouse=True)
def _no_failover(monkeypatch):
    """Only a hedge can get these replies past a silent peer."""
    monkeypatch.setattr(waiting, "CALL_PATIENCE_S", 3600)


def test_a_frozen_donor_costs_one_hedge_and_is_used_again_when_it_thaws(cast, local_reply):
    for half in cast.halves:
        half.behave("far")
    chatter = cast.chatter(cast.rogues, hedge_ms=1000)

    reply = chatter.reply(before_call=3, do=cast.whole.freeze)
    assert reply.logits_sha256 == local_reply.logits_sha256
    assert (reply.hedges, reply.failovers) == (1, 0)
    assert chatter.calls(cast.whole) == 3
    assert all(chatter.calls(half) for half in cast.halves)

    cast.whole.thaw()
    chatter.wait_for(cast.whole)
    assert chatter.reply().logits_sha256 == local_reply.logits_sha256
    assert chatter.calls(cast.whole) > 3


def test_replies_are_the_same_when_nearly_every_call_is_a_race(cast, local_reply):
    reply = cast.chatter(cast.rogues, hedge_ms=0.001, verify=50).reply()
    assert reply.logits_sha256 == local_reply.logits_sha256
    assert reply.hedges > 0


def test_an_invalid_answer_does_not_win(cast):
    cast.whole.behave("far")
    chatter = cast.chatter(cast.rogues, hedge_ms=1)
    call = random_call(chatter.pack, rows=16)
    expected = cast.chatter([cast.whole]).swarm.experts.start(call)()
    cast.whole.behave("short")
    for half in cast.halves:
        half.behave("far")
    chatter.wait_for(*cast.rogues)

    assert (chatter.swarm.experts.start(call)() == expected).all()
    assert chatter.calls(cast.whole) == 0


def test_the_loser_is_cancelled(cast, monkeypatch):
    for half in cast.halves:
        half.behave("far")
    chatter = cast.chatter(cast.rogues, hedge_ms=20)
    calls, honest = [], Executors.send

    def send(executors, contact, request):
        call = honest(executors, contact, request)
        if contact.key == cast.whole.key and any(request.rows):
            calls.append(call)
        return call

    monkeypatch.setattr(Executors, "send", send)
    cast.whole.behave("stall")

    chatter.swarm.experts.start(random_call(chatter.pack, rows=16))()

    [loser] = calls
    assert isinstance(loser.error, CancelledError)
    assert loser.stream.error


def test_a_duplicate_that_loses_is_not_set_aside(cast):
    """Or a peer could escape its checks, by answering just after the delay."""
    for half in cast.halves:
        half.behave("far")
    chatter = cast.chatter(cast.rogues, hedge_ms=1)
    before = [half.activations for half in cast.halves]
    cast.whole.behave("stall")
    for half in cast.halves:
        half.behave("far stall")

    with ThreadPoolExecutor() as pool:
        sums = pool.submit(chatter.swarm.experts.start(random_call(chatter.pack, rows=16)))
        wait_until(lambda: all(h.activations > n for h, n in zip(cast.halves, before, strict=True)))
        cast.whole.behave("honest")

    assert sums.result().any()
    assert chatter.calls(cast.whole) == 1
    assert all(chatter.contact(half).experts_backoff.failed_at < 0 for half in cast.halves)


def test_a_call_with_no_other_holder_is_not_hedged(cast, local_reply):
    cast.whole.behave("far")
    chatter = cast.chatter([cast.whole], hedge_ms=1)
    reply = chatter.reply()
    assert (reply.logits_sha256, reply.hedges) == (local_reply.logits_sha256, 0)
    assert all(chatter.contact(half).executor.link is None for half in cast.halves)
