"""Routes, failover and audits, on one family."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from lumabri.engine.generate import scheduler
from lumabri.engine.generate.sampler import Sampling
from lumabri.engine.pack.layout import expert_file
from lumabri.errors import BadInput, Tainted, Unavailable
from lumabri.rpc.status import Overloaded
from lumabri.store.source import Extent
from lumabri.swarm.peers.replica import Status
from lumabri.swarm.spans import routed_layers, span, survey
from lumabri.swarm.spans.plan import ALONE, HERE
from lumabri.swarm.view import LegView
from lumabri.v1.span_pb2 import SpanReply
from tests.support.holders import ONLY_THOSE, PROMPT, TWO_LETTERS, tokens_of
from tests.support.swarm import wait_until

FAR_S = 0.06


def dense_layers_fetched(chatter):
    pack = chatter.pack
    return [i for i in range(pack.layer_count) if pack.store.has(pack.dense_extent(i))]


def rows_fed(holder):
    return sum(feed.rows for request in holder.requests for feed in request.feeds)


def by_use(chatter, *holders):
    """The holder on the route comes first."""
    return sorted(holders, key=lambda holder: holder.id not in chatter.places)


class TestChoice:
    def test_auto_takes_a_distant_span_and_fetches_no_layer(self, holders):
        holder = holders.holder(rtt_s=FAR_S)
        chatter = holders.chatter(experts="auto", spans=None)
        assert chatter.reply() == holders.local_reply()
        assert chatter.places == [holder.id]
        assert dense_layers_fetched(chatter) == []

    @pytest.mark.parametrize(
        "modes", [("remote", None), ("local", None), ("auto", "never")], ids=str
    )
    def test_spans_can_be_off(self, holders, modes):
        holder = holders.holder(rtt_s=0.01)
        chatter = holders.chatter(experts=modes[0], spans=modes[1])
        assert chatter.reply(count=2) == holders.local_reply(count=2)
        assert not holder.requests

    def test_an_unknown_mode(self, holders):
        with pytest.raises(BadInput, match="auto, never, always"):
            holders.chatter(spans="sometimes")

    def test_dense_weights_that_do_not_fit_stay_on_the_holder(self, holders):
        holder = holders.holder((1, 2, 3))
        holders.holder((0,), span_gb=0)
        ram_gb = 1.5 * holders.pack.dense_extent(0).size / 1e9
        chatter = holders.chatter(experts="auto", spans="auto", ram_gb=ram_gb)
        assert chatter.reply() == holders.local_reply()
        assert chatter.places == [HERE, holder.id]
        assert dense_layers_fetched(chatter) == [0]

    def test_spans_mix_with_local_experts(self, holders):
        holder = holders.holder((2, 3))
        chatter = holders.chatter(experts="local")
        assert chatter.reply() == holders.local_reply()
        assert chatter.places == [HERE, holder.id]
        assert chatter.counts.expert_bytes_fetched
        view = chatter.swarm.view()
        [number] = (peer.number for peer in view.peers if peer.calls)
        assert view.route == (LegView(0, 1, None), LegView(2, 3, number))

    def test_auto_runs_experts_that_are_here_rather_than_go_far(self, holders, tmp_path):
        holders.holder(rtt_s=FAR_S)
        store = holders.chatter(home=tmp_path / "warm", experts="local", spans="never").pack.store
        store.fetch(*(Extent(file, 0, store.sizes[file]) for file in map(expert_file, range(4))))
        chatter = holders.chatter(home=tmp_path / "warm", experts="auto", spans="auto")
        assert chatter.places == [ALONE]
        assert chatter.reply(count=2) == holders.local_reply(count=2)

    def test_an_untrusted_holder_sees_nothing(self, holders):
        stranger, friend = holders.holder(), holders.holder(span_gb=0)
        chatter = holders.chatter(friend, verify=100)
        assert chatter.reply() == holders.local_reply()
        assert not stranger.requests

    def test_a_reply_moves_to_a_much_nearer_holder_that_arrives(self, holders):
        routed_layers.REVIEW_S = 0.1  # `holders` restores it
        holders.holder(rtt_s=0.25)
        chatter, arrivals = holders.chatter(), []

        def arrive():
            arrivals.append(holders.holder())
            chatter.wait_for(*arrivals)

        assert chatter.reply(midway=arrive, count=15) == holders.local_reply(count=15)
        assert chatter.places == [arrivals[0].id]
        assert not chatter.counts.failovers

    def test_a_long_span_is_found_behind_nearer_peers_that_offer_only_experts(self, holders):
        for _ in range(6):
            holders.holder(span_gb=0)
        chatter, holder = holders.chatter(), holders.holder(rtt_s=FAR_S)
        chatter.wait_for(holder)
        replica = chatter.swarm.table.replicas[holder.id]
        replica.probe_at = 0  # as if it had long been idle, when a surplus peer is let go
        chatter.swarm.table._shortlist()
        assert replica.status is Status.READY

    def test_a_failed_probe_does_not_make_the_holders_experts_look_free(self, holders):
        holder = holders.holder(rtt_s=FAR_S)
        chatter = holders.chatter(experts="auto", spans="auto")
        chatter.wait_for(holder)
        chatter.swarm.table.replicas[holder.id]._become(Status.DOWN, probe_in_s=1000)
        chatter.layers._review(rows=0)
        assert chatter.places == [holder.id]


class TestCalls:
    def test_a_rewind_and_a_fork_ride_on_the_next_call(self, holders):
        holder = holders.holder()
        chatter = holders.chatter()
        chatter.reply(count=4)
        for prompt in ([*PROMPT[:60], 1], [*PROMPT[:10], 1]):
            holder.requests.clear()
            assert chatter.reply(prompt=prompt, count=1) == holders.local_reply(
                prompt=prompt, count=1
            )
            assert (len(holder.requests), rows_fed(holder)) == (1, 1)
        assert holder.requests[0].forks

    def test_holders_read_a_prompt_at_the_same_time(self, holders):
        first, second = holders.holder((0, 1)), holders.holder((2, 3))
        both_busy = threading.Barrier(2, timeout=10)

        def meet_at(position):
            def meddle(request, answer):
                if request.feeds[0].position == position:
                    both_busy.wait()
                return answer()

            return meddle

        first.meddle, second.meddle = meet_at(64), meet_at(0)
        chatter = holders.chatter()
        assert chatter.reply() == holders.local_reply()
        assert not chatter.counts.failovers

    def test_a_holder_that_streams_from_disk_gets_a_prompt_whole(self, holders):
        pair, prompt = (holders.holder((0, 1)), holders.holder((2, 3), cache=3)), PROMPT * 3
        options = {"prompt": prompt, "count": 1}
        assert holders.chatter(*pair).reply(**options) == holders.local_reply(**options)
        assert [len(holder.requests) for holder in pair] == [1, 1]

    def test_concurrent_replies_share_calls(self, holders):
        holder = holders.holder(rtt_s=0.01)
        chatter, prompts = holders.chatter(), [[*PROMPT[:20], n] for n in range(4)]
        with ThreadPoolExecutor(4) as threads:
            replies = list(threads.map(lambda prompt: chatter.reply(prompt=prompt), prompts))
        assert replies == [holders.local_reply(prompt=prompt) for prompt in prompts]
        assert max(len(request.feeds) for request in holder.requests) > 1

    def test_the_time_is_accounted_for(self, holders):
        holders.holder(rtt_s=FAR_S)
        chatter = holders.chatter()
        reply, spent = tokens_of(chatter.generator), chatter.counts
        assert spent.round_trip_s > 0.9 * 12 * FAR_S - spent.peer_compute_s
        assert spent.peer_compute_s > 0
        assert spent.waited_s < reply.prefill_s + reply.decode_s

    def test_the_wait_for_an_auditor_is_accounted_for(self, holders):
        chatter = holders.chatter(*(holders.holder(rtt_s=FAR_S) for _ in range(2)), verify=100)
        reply, spent = tokens_of(chatter.generator, count=4), chatter.counts
        assert spent.audit_wait_s > FAR_S
        assert spent.waited_s < reply.prefill_s + reply.decode_s

    def test_a_reply_goes_on_after_ctrl_c_during_a_call(self, holders, monkeypatch):
        holders.holder(rtt_s=0.01)
        chatter = holders.chatter()
        with monkeypatch.context() as patch:
            patch.setattr(span.Span, "_finish", lambda *_: _raise(KeyboardInterrupt()))
            with pytest.raises(KeyboardInterrupt):
                chatter.reply(prompt=[1, 2, 3])
        assert chatter.reply() == holders.local_reply()
        assert not chatter.counts.failovers

    def test_a_cancelled_prompt_does_not_wait_for_a_slow_holder(self, holders, monkeypatch):
        holder, release = holders.holder(), threading.Event()
        holders.callback(release.set)
        chatter = holders.chatter()
        generation = chatter.generator.generate(PROMPT, Sampling(), 1)
        holder.meddle = lambda request, answer: generation.cancel() or (release.wait() and answer())
        monkeypatch.setattr(span, "SILENCE_S", 0.05)
        monkeypatch.setattr(scheduler, "_PATIENCE_S", 0)
        assert list(generation) == []
        monkeypatch.undo()
        release.set()
        assert chatter.reply() == holders.local_reply()
        assert not chatter.counts.failovers

    def test_a_cancelled_prompt_stops_between_chunks(self, holders, monkeypatch):
        first, _ = holders.holder((0, 1)), holders.holder((2, 3))
        generation = holders.chatter().generator.generate(PROMPT * 3, Sampling(), 1)
        first.meddle = lambda request, answer: generation.cancel() or answer()
        monkeypatch.setattr(scheduler, "_PATIENCE_S", 0)
        assert list(generation) == []
        assert len(first.requests) == 1


def _raise(error):
    raise error


def _not_a_number(request, answer):
    reply = answer()
    reply.carry["hidden"] = np.float32(np.nan).tobytes() + reply.carry["hidden"][4:]
    return reply


FAULTS = {
    "overloaded": lambda request, answer: _raise(Overloaded("too busy")),
    "rejects": lambda request, answer: _raise(BadInput("malformed")),
    "short": lambda request, answer: SpanReply(carry={"hidden": b"1234"}),
    "not a number": _not_a_number,
    "always forgets": lambda request, answer: (
        SpanReply(resume_at=[0]) if len(request.carry["hidden"]) == 512 else answer()
    ),
    "asks for the same again": lambda request, answer: SpanReply(
        resume_at=[request.feeds[0].position]
    ),
    "asks for the future": lambda request, answer: SpanReply(resume_at=[9999]),
}


class TestFailover:
    def test_to_another_holder_while_the_other_span_keeps_its_state(self, holders):
        steady, twins = holders.holder((0, 1)), [holders.holder((2, 3)) for _ in range(2)]
        chatter = holders.chatter(steady, *twins)
        victim, heir = by_use(chatter, *twins)
        assert chatter.reply(midway=victim.kill) == holders.local_reply()
        assert chatter.places == [steady.id, heir.id]
        assert rows_fed(steady) == len(PROMPT) + 11
        assert dense_layers_fetched(chatter) == []

    def test_to_several_shorter_spans(self, holders):
        victim, chatter = holders.holder(), holders.chatter()
        chatter.wait_for(*(parts := list(map(holders.holder, holders.thirds))))
        assert chatter.reply(midway=victim.kill) == holders.local_reply()
        assert chatter.places == [part.id for part in parts]
        assert chatter.counts.failovers == 1

    def test_in_the_middle_of_a_pipelined_prompt(self, holders):
        first, second = holders.holder((0, 1)), holders.holder((2, 3))
        second.meddle = lambda request, answer: (
            _raise(Unavailable("gone")) if request.feeds[0].position else answer()
        )
        chatter, prompt = holders.chatter(), PROMPT * 3
        assert chatter.reply(prompt=prompt) == holders.local_reply(prompt=prompt)
        assert chatter.counts.failovers
        assert first.id in chatter.places

    @pytest.mark.parametrize(
        ("error", "ram_gb", "waits"),
        [(Unavailable, None, True), (Overloaded, None, False), (Overloaded, 1e-6, True)],
        ids=["cut off", "refused", "refused, with no room here"],
    )
    def test_a_holders_return_may_be_worth_a_wait(self, holders, monkeypatch, error, ram_gb, waits):
        monkeypatch.setattr(survey, "_FETCH_BYTE_S", 1)
        monkeypatch.setattr(survey, "_SHUN_S", 1 if waits else 1000)
        holder = holders.holder()
        chatter, honest = holders.chatter(holder, ram_gb=ram_gb), holder.meddle
        monkeypatch.setattr(routed_layers, "REPAIR_S", 100)

        def fail_once(request, answer):
            holder.meddle = honest
            raise error("a hiccup")

        reply = chatter.reply(midway=lambda: setattr(holder, "meddle", fail_once))
        assert reply == holders.local_reply()
        assert chatter.places == [holder.id if waits else HERE]
        assert bool(dense_layers_fetched(chatter)) != waits
        assert chatter.counts.round_trip_s > 0.1 * waits

    def test_with_nobody_left(self, holders):
        holder = holders.holder()
        chatter = holders.chatter(experts="auto")
        assert chatter.reply(midway=holder.kill) == holders.local_reply()
        assert chatter.counts.expert_bytes_fetched

    @pytest.mark.parametrize("fault", FAULTS)
    def test_from_a_holder_that_misbehaves(self, holders, fault):
        holder = holders.holder()
        chatter = holders.chatter()
        reply = chatter.reply(midway=lambda: setattr(holder, "meddle", FAULTS[fault]))
        assert reply == holders.local_reply()
        assert chatter.counts.failovers

    def test_from_a_holder_that_is_alive_but_never_answers(self, holders, monkeypatch):
        holder, release = holders.holder(), threading.Event()
        holders.callback(release.set)
        chatter = holders.chatter()

        def stall():
            monkeypatch.setattr(span, "PATIENCE_S", 0)
            holder.meddle = lambda request, answer: release.wait() and answer()

        assert chatter.reply(midway=stall) == holders.local_reply()
        assert chatter.counts.failovers
        assert chatter.counts.round_trip_s > 0.9 * span.SILENCE_S, "the wait is not local compute"

    def test_a_failure_that_ended_a_reply_is_not_held_against_the_next(self, holders, monkeypatch):
        holder = holders.holder()
        chatter, honest = holders.chatter(), holder.meddle
        holder.meddle = FAULTS["overloaded"]
        with monkeypatch.context() as patch:
            patch.setattr(chatter.pack.store, "fetch", lambda *_: _raise(Unavailable("offline")))
            with pytest.raises(Unavailable, match="offline"):
                chatter.reply()
        holder.meddle = honest
        assert chatter.reply() == holders.local_reply()
        assert (chatter.places, chatter.counts.failovers) == ([holder.id], 1)

    def test_a_holder_is_shunned_for_longer_only_while_it_keeps_failing(self, holders, monkeypatch):
        holder, clock = holders.holder(), SimpleNamespace(monotonic=lambda: now_s)
        measured, now_s = holders.chatter(holder).layers._survey, 0
        monkeypatch.setattr(survey, "time", clock)
        for failed_s, back_s in ((0, 4), (10, 18), (20, 36), (5000, 5004)):
            now_s = failed_s
            measured.shun(holder.id)
            for now_s, offered in ((back_s - 1, False), (back_s, True)):  # noqa: B007
                assert (holder.id in measured.terrain().places) == offered

    def test_an_idle_conversation_expires_and_is_replayed_on_the_same_holder(self, holders):
        holder = holders.holder(span_idle_s=1)
        chatter = holders.chatter()

        def idle():
            wait_until(lambda: not holder.conversations._owners, "the expiry")

        assert chatter.reply(midway=idle) == holders.local_reply()
        assert rows_fed(holder) > 2 * len(PROMPT)
        assert chatter.places == [holder.id]

    def test_a_conversation_that_outgrows_the_budget_moves(self, holders):
        holders.holder(span_gb=1e-4)
        chatter, options = holders.chatter(), {"prompt": PROMPT[:4], "count": 90}
        assert chatter.reply(prompt=[1], count=2) == holders.local_reply(prompt=[1], count=2)
        assert not chatter.counts.failovers
        assert chatter.reply(**options) == holders.local_reply(**options)
        assert chatter.counts.failovers


class TestAudits:
    def test_honest_holders_pass_through_drafts_rewinds_and_forks(self, holders):
        whole, chatter = holders.holder(), holders.chatter(verify=100, speculate=True)
        chatter.wait_for(*(parts := list(map(holders.holder, holders.thirds))))
        for length in (140, 130, 10):
            options = {"prompt": TWO_LETTERS[:length], "logit_bias": ONLY_THOSE}
            assert chatter.reply(**options) == holders.local_reply(**options)
        assert chatter.counts.audits
        assert not chatter.counts.audits_skipped
        assert all(holder.requests for holder in (whole, *parts))
        assert dense_layers_fetched(chatter) == []

    def test_the_reply_runs_ahead_of_the_auditor_and_ends_only_with_its_verdict(self, holders):
        twins, release = [holders.holder() for _ in range(2)], threading.Event()
        holders.callback(release.set)
        chatter = holders.chatter(*twins, verify=99.999999)
        liar, auditor = by_use(chatter, *twins)
        liar.flip_a_bit(after=1)
        auditor.meddle = lambda request, answer: release.wait() and answer()
        with pytest.raises(Tainted, match=liar.id):
            chatter.reply(midway=release.set)
        assert chatter.reply() == holders.local_reply()
        assert chatter.places == [auditor.id]

    def test_a_lying_auditor_is_the_one_that_is_banned(self, holders):
        holders.holder()
        chatter = holders.chatter(verify=100)
        chatter.wait_for(*(parts := list(map(holders.holder, holders.thirds))))
        parts[1].meddle = _spoiled
        with pytest.raises(Tainted):
            chatter.reply()
        assert chatter.swarm.table.permits.banned == {parts[1].key}

    def test_a_dispute_that_cannot_be_settled_fails_only_its_own_reply(self, holders, monkeypatch):
        twins = [holders.holder() for _ in range(2)]
        chatter = holders.chatter(*twins, verify=100)
        suspect, auditor = by_use(chatter, *twins)
        suspect.flip_a_bit()
        monkeypatch.setattr(chatter.pack.store, "fetch", lambda *_: _raise(Unavailable("offline")))
        with pytest.raises(Tainted, match="offline"):
            chatter.reply()
        assert not chatter.swarm.table.permits.banned
        wait_until(lambda: not auditor.conversations._owners, "the auditor to be let go")
        assert chatter.reply() == holders.local_reply()

    def test_without_a_second_holder_the_audit_is_counted_as_skipped(self, holders):
        holders.holder()
        chatter = holders.chatter(verify=100)
        chatter.reply()
        assert (chatter.counts.audits, chatter.counts.audits_skipped) == (0, 12)

    @pytest.mark.parametrize(("percent", "least", "most"), [(0, 0, 0), (25, 180, 320)])
    def test_that_share_of_conversations_is_picked(self, holders, percent, least, most):
        layers = holders.chatter(verify=percent).layers
        assert least <= sum(layers.open().audited for _ in range(1000)) <= most


def _spoiled(request, answer):
    reply = answer()
    reply.carry["hidden"] = (np.frombuffer(reply.carry["hidden"], np.float32) * 2).tobytes()
    return reply
