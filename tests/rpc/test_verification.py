import itertools
import random
import re

import pytest

from lumabri.errors import Tainted, Unavailable
from lumabri.swarm.experts import remote_experts, verification
from lumabri.swarm.peers.replica import Status
from tests.support.chatter import PROMPT, TOKENS
from tests.support.experts_suite import random_call


@pytest.fixture(autouse=True)
def _patient(monkeypatch):
    """A loaded machine must not turn an audit into a skipped one."""
    monkeypatch.setattr(remote_experts, "SILENCE_S", 60)


def named(error):
    return set(re.findall(r"key ([0-9a-f]{64})", str(error.value)))


def test_every_call_is_audited_at_100_percent(cast, local_reply):
    chatter = cast.chatter(cast.rogues, verify=100)
    reply = chatter.reply()
    assert reply.logits_sha256 == local_reply.logits_sha256
    assert reply.round_trips == TOKENS * len(chatter.layout.layers) <= reply.audits
    assert (reply.audits_skipped, reply.expert_bytes_fetched) == (0, 0)
    # Each row and expert ran once on `whole`, and once on a half.
    assert chatter.calls(cast.whole) == reply.audits


def test_audits_that_cannot_run_are_counted_as_skipped(cast):
    before = [half.activations for half in cast.halves]
    reply = cast.chatter([cast.whole], verify=100).reply()
    assert (reply.audits, reply.audits_skipped) == (0, reply.round_trips)
    assert [half.activations for half in cast.halves] == before


def test_an_audit_moves_on_from_an_auditor_that_dies(cast):
    victim = cast.swarm.serve("--join", cast.origin.address, "--stride", "2:1")
    cast.odd.behave("far")
    chatter = cast.chatter([*cast.rogues, victim], verify=100)
    call = random_call(chatter.pack, rows=1)
    call.experts[:] = range(1, 2 * chatter.layout.top_k, 2)
    for rank, peer in enumerate([cast.whole, victim, cast.odd], 1):
        chatter.replica(peer).pace.predict_s = lambda slots, rank=rank: rank
    chatter.replica(victim).probe = lambda directory: None  # so that the audit finds it dead
    victim.kill()

    chatter.swarm.experts.start(call)()

    counts = chatter.swarm.tally.read()
    assert (counts.audits, counts.audits_skipped, chatter.calls(cast.odd)) == (1, 0, 1)


def test_a_share_of_calls_is_audited_and_no_seed_says_which(cast):
    chatter = cast.chatter([cast.whole], verify=25)
    call, tally = random_call(chatter.pack, rows=1), chatter.swarm.tally

    def picks():
        random.seed(0)
        counts = [tally.read().audits_skipped]
        for _ in range(200):
            chatter.swarm.experts.start(call)()
            chatter.swarm.experts.confirm()
            counts.append(tally.read().audits_skipped)
        return [after - before for before, after in itertools.pairwise(counts)]

    first, second = picks(), picks()
    assert first != second
    assert 50 < sum(first + second) < 150


@pytest.mark.parametrize("role", ["answers", "audits"])
def test_one_flipped_bit_gets_the_liar_named_and_banned(cast, local_reply, role):
    liar, honest = (cast.whole, cast.halves) if role == "answers" else (cast.odd, [cast.even])
    for half in cast.halves:
        half.behave("far")
    home = cast.swarm.new_home()
    chatter = cast.chatter(cast.rogues, home=home, verify=100)

    with pytest.raises(Tainted) as error:
        chatter.reply(0, lambda: liar.behave("flip" if liar is cast.whole else "flip far"))

    assert named(error) == {liar.key.hex()}
    assert chatter.swarm.tally.read().audits == 1
    assert chatter.replica(liar).status is Status.BANNED
    assert all(chatter.replica(peer).status is Status.READY for peer in honest)
    lies = liar.activations
    again = chatter.reply()
    assert (again.logits_sha256, again.reused) == (local_reply.logits_sha256, 0)
    later = cast.chatter(home=home)
    later.wait_for(liar, status=Status.BANNED)
    assert later.reply().logits_sha256 == local_reply.logits_sha256
    assert liar.activations == lies


def test_state_from_before_the_liar_was_caught_is_discarded(cast, local_reply):
    for half in cast.halves:
        half.behave("far")
    chatter = cast.chatter(cast.rogues, verify=1e-9)
    cast.whole.behave("wrong")
    assert chatter.reply().logits_sha256 != local_reply.logits_sha256

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(verification._SECRET, "random", lambda: 0)
        with pytest.raises(Tainted):
            chatter.model.logits(PROMPT[::-1])

    again = chatter.reply()
    assert (again.logits_sha256, again.reused) == (local_reply.logits_sha256, 0)


def test_a_lie_in_the_last_call_is_caught_before_the_reply_ends(cast):
    for half in cast.halves:
        half.behave("far")
    chatter = cast.chatter(cast.rogues, verify=100 - 1e-9)
    last = TOKENS * len(chatter.layout.layers) - 1
    with pytest.raises(Tainted):
        chatter.reply(before_call=last, do=lambda: cast.whole.behave("flip"))


def test_a_mismatch_that_cannot_be_settled_stops_the_reply_and_bans_nobody(cast, monkeypatch):
    chatter = cast.chatter(cast.rogues, verify=100)

    def unreachable(*extents):
        raise Unavailable("no maintainer answers")

    monkeypatch.setattr(chatter.swarm.experts._local, "start", unreachable)
    cast.whole.behave("flip")
    with pytest.raises(Tainted, match="no maintainer answers"):
        chatter.reply()
    assert not chatter.swarm.table.permits.banned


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


def test_a_skewed_peer_is_checked_within_a_tolerance_even_with_audits_off(
    cast, caplog, monkeypatch
):
    monkeypatch.setattr(verification, "SKEWED_PERCENT", 100)
    cast.whole.behave("digest=other flip")
    for half in cast.halves:
        half.behave("far")
    chatter = cast.chatter(cast.rogues, allow_codegen_skew=True)
    assert caplog.text.count("LUMABRI_ALLOW_CODEGEN_SKEW") == 1

    reply = chatter.reply()
    assert reply.audits == chatter.calls(cast.whole) > 0

    cast.whole.behave("digest=other wrong")
    with pytest.raises(Tainted) as error:
        chatter.reply()
    assert named(error) == {cast.whole.key.hex()}
