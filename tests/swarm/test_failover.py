"""Dead, frozen and overloaded donors, as real processes. No reply may change by a bit."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from lumabri.errors import Unavailable
from lumabri.swarm.calls import dispatch, remote_experts
from lumabri.swarm.peers import waiting
from lumabri.swarm.peers.backoff import Fault
from lumabri.swarm.peers.contact import Status
from tests.support.chatter import TOKENS, reply_of
from tests.support.swarm import wait_until


def far(*rogues):
    for rogue in rogues:
        rogue.behave("far")


def notices(caplog):
    return [r.getMessage() for r in caplog.records if r.name.startswith("lumabri.swarm.calls")]


@pytest.mark.parametrize("when", ["in prefill", "at the first token", "later"])
def test_two_halves_replace_a_killed_donor(cast, local_reply, caplog, when):
    victim = cast.swarm.serve("--join", cast.origin.address, "--stride", "1:0")
    far(*cast.halves)
    chatter = cast.chatter([victim, *cast.halves])
    layers = len(chatter.layout.layers)
    call = {"in prefill": 1, "at the first token": layers, "later": layers * TOKENS // 2 + 1}[when]

    reply = chatter.reply(before_call=call, do=victim.kill)

    assert reply.logits_sha256 == local_reply.logits_sha256
    assert (reply.failovers, reply.expert_bytes_fetched) == (1, 0)
    assert chatter.calls(victim) == call
    assert all(chatter.calls(half) for half in cast.halves)
    assert notices(caplog) == [
        f"{chatter.contact(victim).name} stopped answering; carrying on without it"
    ]


def test_a_frozen_donor_is_waited_for_once_and_used_again_when_it_thaws(cast, local_reply):
    far(*cast.halves)
    chatter = cast.chatter(cast.rogues)

    reply = chatter.reply(before_call=3, do=cast.whole.freeze)
    assert (reply.logits_sha256, reply.failovers) == (local_reply.logits_sha256, 1)
    assert chatter.calls(cast.whole) == 3

    cast.whole.thaw()
    chatter.wait_for(cast.whole)
    assert chatter.reply().logits_sha256 == local_reply.logits_sha256
    assert chatter.calls(cast.whole) > 3


@pytest.mark.parametrize("fault", ["short", "overloaded", "rejects"])
def test_a_donor_that_is_alive_but_useless_is_passed_over(cast, local_reply, fault):
    far(*cast.halves)
    chatter = cast.chatter(cast.rogues)
    before = cast.whole.activations
    reply = chatter.reply(before_call=2, do=lambda: cast.whole.behave(fault))
    assert reply.logits_sha256 == local_reply.logits_sha256
    assert chatter.calls(cast.whole) == 2 < cast.whole.activations - before


def test_a_donor_that_passes_probes_but_sits_on_calls_is_waited_for_once(cast, local_reply):
    far(*cast.halves)
    chatter = cast.chatter(cast.rogues)
    reply = chatter.reply(before_call=2, do=lambda: cast.whole.behave("stall"))
    assert (reply.logits_sha256, reply.failovers) == (local_reply.logits_sha256, 1)
    assert chatter.contact(cast.whole).status is Status.STALLED


def test_remote_still_calls_a_stalled_donor_that_is_the_only_holder(cast, local_reply):
    chatter = cast.chatter([cast.whole])
    chatter.contact(cast.whole).experts_backoff.fail(Fault.STALLED, "it sat on a call")
    assert chatter.reply().logits_sha256 == local_reply.logits_sha256


@pytest.mark.parametrize("fault", ["stall", "overloaded"])
def test_auto_waits_only_once_for_a_useless_only_holder(cast, local_reply, monkeypatch, fault):
    for module in (remote_experts, dispatch):
        monkeypatch.setattr(module, "LAST_PATIENCE_S", 0.5)
    monkeypatch.setattr(waiting, "CALL_PATIENCE_S", 0.5)
    chatter = cast.chatter([cast.whole], experts="auto")
    cast.whole.behave(fault)
    reply = chatter.reply()
    assert reply.logits_sha256 == local_reply.logits_sha256
    assert 0 < reply.round_trips < TOKENS * len(chatter.layout.layers)
    assert reply_of(chatter.model).round_trips == 0


def test_the_only_holder_is_tried_again_after_an_overload(cast, local_reply):
    chatter = cast.chatter([cast.whole], experts="auto")
    cast.whole.behave("overloaded")
    before = cast.whole.activations
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(chatter.reply)
        wait_until(lambda: cast.whole.activations >= before + 2)
        cast.whole.behave("honest")
    assert reply.result().logits_sha256 == local_reply.logits_sha256
    assert reply.result().expert_bytes_fetched == 0


def test_a_slow_only_holder_is_waited_for(cast, local_reply, monkeypatch):
    for module in (waiting, dispatch):
        monkeypatch.setattr(module, "CALL_PATIENCE_S", 0)
    monkeypatch.setattr(waiting, "_LOOK_S", 0.01)
    far(cast.whole)
    reply = cast.chatter([cast.whole], experts="auto").reply()
    assert reply.logits_sha256 == local_reply.logits_sha256
    assert (reply.failovers, reply.expert_bytes_fetched) == (0, 0)


def test_auto_runs_here_what_a_frozen_donor_alone_held(cast, local_reply, caplog):
    chatter = cast.chatter(cast.halves, experts="auto")
    reply = chatter.reply(before_call=0, do=cast.odd.freeze)
    assert (reply.logits_sha256, reply.failovers) == (local_reply.logits_sha256, 1)
    assert reply.expert_bytes_fetched > 0
    assert chatter.calls(cast.even) > 1
    assert sum("run them here" in notice for notice in notices(caplog)) == 1


def test_remote_names_what_is_missing_and_fetches_nothing(cast, monkeypatch):
    monkeypatch.setattr(remote_experts, "REPAIR_S", 0.2)
    chatter = cast.chatter([cast.even])
    chatter.wait_for(cast.odd, status=Status.UNTRUSTED)
    with pytest.raises(Unavailable, match=r"experts 1, 3.* of layer 0 .*TRUSTED_PEERS.*--hold"):
        chatter.reply()
    assert chatter.swarm.tally.read().expert_bytes_fetched == 0


def test_a_reply_waits_for_its_only_donor_to_restart(cast, local_reply, monkeypatch):
    monkeypatch.setattr(remote_experts, "REPAIR_S", 120)
    flags = ("--join", cast.origin.address, "--stride", "1:0")
    donor = cast.swarm.serve(*flags)
    chatter = cast.chatter([donor])

    def restart():
        donor.kill()
        cast.swarm.start(*flags, home=donor.home)

    assert chatter.reply(before_call=5, do=restart).logits_sha256 == local_reply.logits_sha256
    assert chatter.calls(donor) == TOKENS * len(chatter.layout.layers)
