"""Routes and failover, on one family."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from lumabri.engine.generate import scheduler
from lumabri.engine.generate.job import CHUNK_ROWS
from lumabri.engine.generate.sampler import Sampling
from lumabri.errors import BadInput, Unavailable
from lumabri.rpc.status import Overloaded
from lumabri.store.source import Extent
from lumabri.swarm import layers as swarm_layers
from lumabri.swarm.peers import waiting
from lumabri.swarm.peers.backoff import Fault
from lumabri.swarm.peers.contact import Status
from lumabri.swarm.peers.prober import Prober
from lumabri.swarm.spans import estimator, routing, span_call
from lumabri.swarm.spans.plan import HERE, Leg
from lumabri.swarm.view import LegView
from lumabri.v1.span_pb2 import SpanReply
from tests.support.holders import PROMPT, by_use, dense_layers_fetched, rows_fed, tokens_of
from tests.support.swarm import wait_until

FAR_S = 0.06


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

    @pytest.mark.parametrize("spans", ["auto", "never"])
    def test_a_model_that_is_all_on_this_disk_runs_here_beside_a_near_peer(
        self, holders, tmp_path, spans
    ):
        holder = holders.holder()
        store = holders.chatter(home=tmp_path / "warm", experts="local", spans="never").pack.store
        store.fetch(*(Extent(file, 0, size) for file, size in store.sizes.items()))
        swarm_layers.REPLAN_S = 0  # `holders` restores it
        chatter = holders.chatter(holder, home=tmp_path / "warm", experts="auto", spans=spans)
        assert chatter.reply(count=3) == holders.local_reply(count=3)
        assert (chatter.places, chatter.counts.rows_sent) == ([HERE], 0)

    def test_a_model_on_this_disk_goes_to_a_peer_that_is_clearly_quicker(self, holders, tmp_path):
        holder = holders.holder()
        store = holders.chatter(home=tmp_path / "warm", experts="local", spans="never").pack.store
        store.fetch(*(Extent(file, 0, size) for file, size in store.sizes.items()))
        chatter = holders.chatter(holder, home=tmp_path / "warm", experts="auto", spans="auto")

        def slow_down():
            for _ in range(18):
                chatter.layers._routing.estimator.record(Leg(range(4), HERE), 100)
            chatter.layers._replan_at = 0

        assert chatter.reply(midway=slow_down) == holders.local_reply()
        assert chatter.places == [holder.id]

    def test_an_untrusted_holder_sees_nothing(self, holders):
        stranger, friend = holders.holder(), holders.holder(span_gb=0)
        chatter = holders.chatter(friend, verify=100)
        assert chatter.reply() == holders.local_reply()
        assert not stranger.requests

    def test_a_reply_moves_to_a_much_nearer_holder_that_arrives(self, holders):
        swarm_layers.REPLAN_S = 0.1  # `holders` restores it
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
        contact = chatter.swarm.table.contacts[holder.id]
        contact.probe_at = 0  # as if it had long been idle, when a surplus peer is let go
        Prober(chatter.layers._routing.executors, spans=True, dialling=True).close()
        assert contact.status is Status.READY

    def test_a_failed_probe_does_not_make_the_holders_experts_look_free(self, holders):
        holder = holders.holder(rtt_s=FAR_S)
        chatter = holders.chatter(experts="auto", spans="auto")
        chatter.wait_for(holder)
        chatter.swarm.table.contacts[holder.id].experts_backoff.fail(Fault.STALLED, "a probe")
        chatter.layers._replan_at = 0
        assert chatter.layers.prepare()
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

    def test_a_long_prompt_has_several_passes_in_flight(self, holders):
        """The first holder begins the second pass while the other has yet to end the first."""
        first, second = holders.holder((0, 1)), holders.holder((2, 3))

        def after_the_second_pass_began(request, answer):
            wait_until(lambda: rows_fed(first) > CHUNK_ROWS, "the second pass", 30)
            return answer()

        second.meddle, chatter = after_the_second_pass_began, holders.chatter(first, second)
        options = {"prompt": PROMPT * 8, "count": 2}
        assert chatter.reply(**options) == holders.local_reply(**options)
        assert not chatter.counts.failovers

    def test_only_what_enters_a_peer_is_taped(self, holders):
        holder = holders.holder((1, 2))
        chatter = holders.chatter(holder, experts="local")
        chatter.reply()
        [track] = chatter.layers._states
        rows = {layer: tape.end - tape.first for layer, tape in track.tapes.items()}
        assert rows == {0: 0, 1: len(PROMPT) + 11, 3: 0, 4: 0}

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

    def test_a_cancelled_prompt_does_not_wait_for_a_slow_holder(self, holders, monkeypatch):
        holder, release = holders.holder(), threading.Event()
        holders.callback(release.set)
        chatter = holders.chatter()
        generation = chatter.generator.generate(PROMPT, Sampling(), 1)
        holder.meddle = lambda request, answer: generation.cancel() or (release.wait() and answer())
        monkeypatch.setattr(scheduler, "_PATIENCE_S", 0)
        assert list(generation) == []
        wait_until(lambda: not chatter.generator._scheduler._jobs)
        monkeypatch.undo()
        release.set()
        assert chatter.reply() == holders.local_reply()
        assert not chatter.counts.failovers

    def test_a_cancelled_prompt_stops_between_chunks(self, holders, monkeypatch):
        first, _ = holders.holder((0, 1)), holders.holder((2, 3))
        generator = holders.chatter().generator
        generation = generator.generate(PROMPT * 3, Sampling(), 1)
        first.meddle = lambda request, answer: generation.cancel() or answer()
        monkeypatch.setattr(scheduler, "_PATIENCE_S", 0)
        assert list(generation) == []
        wait_until(lambda: not generator._scheduler._jobs)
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
        monkeypatch.setattr(estimator, "_FETCH_BYTE_S", 1)
        holder = holders.holder()
        chatter, honest = holders.chatter(holder, ram_gb=ram_gb), holder.meddle
        monkeypatch.setattr(routing, "REPAIR_S", 100)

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
            monkeypatch.setattr(span_call, "MOVE_PATIENCE_S", 0)
            holder.meddle = lambda request, answer: release.wait() and answer()

        assert chatter.reply(midway=stall) == holders.local_reply()
        assert chatter.counts.failovers
        assert chatter.counts.round_trip_s > 0.9 * waiting.CALL_PATIENCE_S, "it is no compute"

    def test_a_failure_that_ended_a_reply_is_not_held_against_the_next(self, holders, monkeypatch):
        holder = holders.holder()
        chatter, honest = holders.chatter(), holder.meddle
        holder.meddle = FAULTS["overloaded"]
        with monkeypatch.context() as patch:
            patch.setattr(chatter.pack.store, "fetch", lambda *_: _raise(Unavailable("offline")))
            with pytest.raises(Unavailable, match="offline"):
                chatter.reply()
        holder.meddle = honest
        wait_until(lambda: not chatter.swarm.table.contacts[holder.id].spans_backoff.resting)
        assert chatter.reply() == holders.local_reply()
        assert (chatter.places, chatter.counts.failovers) == ([holder.id], 1)

    def test_an_idle_conversation_expires_and_is_replayed_on_the_same_holder(self, holders):
        holder = holders.holder(span_idle_s=1)
        chatter = holders.chatter()

        def idle():
            wait_until(lambda: not holder.conversations._held_bytes, "the expiry")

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
