"""Checking experts, on real donors."""

import random
import re

import pytest

from lumabri.errors import Tainted, Unavailable
from lumabri.swarm.calls import verification
from lumabri.swarm.peers import claims
from lumabri.swarm.peers.contact import Status
from tests.support.chatter import PROMPT, TOKENS, pin_speed
from tests.support.experts_suite import random_call

ROWS = len(PROMPT) + TOKENS - 1


def named(error):
    return set(re.findall(r"key ([0-9a-f]{64})", str(error.value)))


def members(cast, **options):
    """With default settings. `whole` is the nearest, so it computes and the halves check."""
    for half in cast.halves:
        half.behave("far")
    chatter = cast.chatter(**{"verify": None} | options)
    chatter.wait_for(*cast.rogues)
    return chatter


def test_every_row_is_checked_in_a_few_calls_for_each_layer(cast, local_reply):
    chatter = members(cast)
    reply, layers = chatter.reply(), len(chatter.layout.layers)
    assert reply.logits_sha256 == local_reply.logits_sha256
    assert reply.round_trips == chatter.calls(cast.whole) == TOKENS * layers == reply.audits
    assert (reply.rows_checked, reply.rows_unchecked) == (ROWS * layers, 0)
    assert (reply.audits_skipped, reply.expert_bytes_fetched) == (0, 0)
    assert all(0 < chatter.calls(half) < TOKENS * layers / 2 for half in cast.halves)


def test_a_lone_donor_is_checked_here_even_at_100_percent(cast, local_reply):
    before = [half.activations for half in cast.halves]
    chatter = cast.chatter([cast.whole], experts="auto", verify=100)
    reply = chatter.reply(before_call=9, do=lambda: cast.whole.behave("flip"))
    assert reply.logits_sha256 == local_reply.logits_sha256
    assert (reply.audits_skipped, reply.lies) == (0, 1)
    assert [half.activations for half in cast.halves] == before


def test_a_check_moves_on_from_a_checker_that_dies(cast, local_reply):
    victim = cast.swarm.serve("--join", cast.origin.address, "--stride", "2:1")
    chatter = members(cast)
    chatter.wait_for(victim)
    for rank, peer in enumerate([cast.whole, victim, cast.odd], 1):
        pin_speed(chatter.contact(peer), rank)
    pin_speed(chatter.contact(cast.even), 9)
    reply = chatter.reply(before_call=1, do=victim.kill)
    assert (reply.logits_sha256, reply.expert_bytes_fetched) == (local_reply.logits_sha256, 0)
    assert chatter.calls(cast.odd) > 0


@pytest.mark.parametrize(("call", "fault"), [(0, "wrong"), (9, "flip"), (4 * TOKENS - 1, "flip")])
def test_a_liar_is_banned_and_the_reply_is_right(cast, local_reply, caplog, call, fault):
    home = cast.swarm.new_home()
    chatter = members(cast, home=home)
    reply = chatter.reply(call, lambda: cast.whole.behave(fault))
    assert (reply.logits_sha256, reply.lies) == (local_reply.logits_sha256, 1)
    assert caplog.text.count(f"key {cast.whole.key.hex()}) gave a wrong result") == 1
    assert all(chatter.contact(half).status is Status.READY for half in cast.halves)

    lies, later = cast.whole.activations, cast.chatter(home=home)
    later.wait_for(cast.whole, status=Status.BANNED)
    assert later.reply().logits_sha256 == local_reply.logits_sha256
    assert cast.whole.activations == lies


def test_only_the_first_layer_that_differs_is_fetched(cast, local_reply):
    spare = cast.swarm.serve("--join", cast.origin.address, "--stride", "1:0")
    chatter = members(cast)
    chatter.wait_for(spare)
    pin_speed(chatter.contact(spare), 0.04)
    pin_speed(chatter.contact(cast.whole), 0)
    reply = chatter.reply(1, lambda: cast.whole.behave("wrong"))
    spare.stop()
    assert reply.logits_sha256 == local_reply.logits_sha256
    store, layout = chatter.pack.store, chatter.layout
    assert [i for i in layout.layers if any(store.present(layout.all_of(i).file))] == [1]


def test_a_lying_checker_is_the_one_that_is_banned(cast, local_reply):
    chatter = members(cast)
    reply = chatter.reply(0, lambda: cast.odd.behave("flip far"))
    assert reply.logits_sha256 == local_reply.logits_sha256
    statuses = [chatter.contact(rogue).status for rogue in (cast.whole, cast.even, cast.odd)]
    assert statuses == [Status.READY, Status.READY, Status.BANNED]


def test_the_winner_of_a_hedge_is_checked(cast, local_reply):
    chatter = members(cast, hedge_ms=100, experts="auto")
    cast.odd.behave("far wrong")
    reply = chatter.reply(2, lambda: cast.whole.behave("sluggish"))
    assert reply.logits_sha256 == local_reply.logits_sha256
    assert reply.hedges > 0
    assert chatter.contact(cast.odd).status is Status.BANNED


def test_a_mismatch_that_cannot_be_settled_stops_the_reply_and_bans_nobody(cast, monkeypatch):
    def unreachable(*extents):
        raise Unavailable("no maintainer answers")

    chatter = members(cast)
    monkeypatch.setattr(chatter.pack.store, "fetch", unreachable)
    cast.whole.behave("flip")
    with pytest.raises(Unavailable, match=r"disagree.*no maintainer answers"):
        chatter.reply()
    assert not chatter.swarm.table.bans.path.exists()


def test_a_share_of_calls_is_sampled_and_no_seed_says_which(cast):
    chatter = cast.chatter([cast.whole], verify=25)
    call, experts = random_call(chatter.pack, rows=1), chatter.swarm.experts

    def picks():
        random.seed(0)
        return [
            experts.start(call)().any() and len(chatter.swarm.crew.verification.take()[0])
            for _ in [0] * 200
        ]

    first, second = picks(), picks()
    assert first != second
    assert 50 < sum(first + second) < 150


def test_samples_that_cannot_be_checked_are_counted_as_skipped(cast):
    reply = cast.chatter([cast.whole], verify=100 - 1e-9).reply()
    assert (reply.audits, reply.audits_skipped) == (0, reply.round_trips)
    assert reply.expert_bytes_fetched == 0


def test_a_sampled_lie_in_the_last_call_is_caught_before_the_reply_ends(cast):
    chatter = members(cast, verify=100 - 1e-9)
    with pytest.raises(Tainted) as error:
        chatter.reply(before_call=4 * TOKENS - 1, do=lambda: cast.whole.behave("flip"))
    assert named(error) == {cast.whole.key.hex()}


def test_state_that_took_a_liars_word_is_discarded_once_it_is_caught(cast, local_reply):
    chatter = members(cast, verify=1e-9)
    cast.whole.behave("wrong")
    assert chatter.reply().logits_sha256 != local_reply.logits_sha256

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(verification, "draw_lot", lambda: 0)
        with pytest.raises(Tainted):
            chatter.model.logits(PROMPT[::-1])

    again = chatter.reply()
    assert (again.logits_sha256, again.reused) == (local_reply.logits_sha256, 0)


@pytest.mark.parametrize("field", ["family", "numerics", "format", "root", "digest"])
def test_another_build_is_refused_before_any_activation(cast, local_reply, caplog, field):
    cast.whole.behave(f"{field}=other")
    before = cast.whole.activations
    chatter = cast.chatter(cast.rogues, wait=False, allow_codegen_skew=field != "digest")
    chatter.wait_for(cast.whole, status=Status.REFUSED)
    assert chatter.reply().logits_sha256 == local_reply.logits_sha256
    assert cast.whole.activations == before
    assert caplog.text.count(f"the fingerprint's {field} is 'other' on the executor") == 1


def test_another_isa_or_compiler_is_no_reason_to_refuse(cast, local_reply):
    cast.whole.behave("isa=riscv compiler=tcc")
    assert cast.chatter([cast.whole]).reply().logits_sha256 == local_reply.logits_sha256


def test_a_skewed_peer_is_checked_within_a_tolerance_even_with_checks_off(
    cast, local_reply, caplog, monkeypatch
):
    monkeypatch.setattr(claims, "SAMPLED_PERCENT", 100)
    cast.whole.behave("digest=other flip")
    chatter = members(cast, allow_codegen_skew=True, verify=0)
    assert caplog.text.count("LUMABRI_ALLOW_CODEGEN_SKEW") == 1

    reply = chatter.reply()
    assert reply.audits == chatter.calls(cast.whole) > 0

    cast.whole.behave("digest=other wrong")
    assert chatter.reply().lies == 1
    assert chatter.contact(cast.whole).status is Status.BANNED
