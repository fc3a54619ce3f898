"""Holders that pass their output straight on, and guesses that follow each other through them."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

from lumabri.engine.generate.drafts.model import DraftModel
from lumabri.engine.generate.sampler import Sampling
from lumabri.engine.run.experts import LocalExperts
from lumabri.engine.run.layers import LocalLayers
from lumabri.engine.seams import Abandoned, Feed
from lumabri.errors import BadInput, Unavailable
from lumabri.limits import KIB
from lumabri.peer.compute import ram_pool
from lumabri.peer.compute.neighbours import Outbox
from lumabri.rpc.handovers import digest_of
from lumabri.swarm.spans import remote_stage, span_call
from lumabri.trust.keys import SecretKey
from lumabri.v1.span_pb2 import Forward, Handover, MeetRequest, SpanRequest
from lumabri.v1.span_pb2_grpc import SpanStub
from tests.support.holders import PROMPT, by_use, rows_fed, tokens_of
from tests.support.span_stream import Stream
from tests.support.swarm import wait_until

LONG = {"count": 30}


def chain(holders, *spares, **settings):
    """Three holders, and a chatter for which they forward."""
    parts = list(map(holders.holder, holders.thirds))
    chatter = holders.chatter(*parts, *spares, **settings)
    chatter.wait_for_hops()
    return parts, chatter


def stub_of(chatter, holder):
    return SpanStub(chatter.swarm.table.contacts[holder.id].executor.link.channel)


def alter_handovers(monkeypatch, sender, alter):
    """`alter` is given each carry that `sender` forwards, and returns another, or None for none."""
    honest = Outbox.send

    def send(outbox, forward, layer, carry):
        if outbox._neighbours is sender.neighbours and (carry := alter(dict(carry))) is None:
            return True
        return honest(outbox, forward, layer, carry)

    monkeypatch.setattr(Outbox, "send", send)


def flipped(carry):
    return {"hidden": bytes([carry["hidden"][0] ^ 1]) + carry["hidden"][1:]}


class TestForwarding:
    def test_a_token_takes_one_round_trip(self, holders):
        _, chatter = chain(holders)
        before, options = chatter.counts, {"prompt": PROMPT[:20]}
        assert chatter.reply(**options) == holders.local_reply(**options)
        spent = chatter.counts - before
        assert (spent.round_trips, spent.forwards, spent.failovers) == (12, 24, 0)

    def test_a_long_prompt_is_forwarded_in_chunks(self, holders):
        parts, chatter = chain(holders)
        before, options = chatter.counts, {"prompt": PROMPT * 4, "count": 1}
        assert chatter.reply(**options) == holders.local_reply(**options)
        assert (chatter.counts - before).forwards == 2 * 5
        assert {rows_fed(part) for part in parts} == {1 + 280}

    def test_rows_that_would_pile_up_at_their_sender_go_by_the_chatter(self, holders, monkeypatch):
        """The sender would drop them, and the hop would be rested just as the reply begins."""
        for module in (ram_pool, remote_stage):  # This is room for two chunks.
            monkeypatch.setattr(module, "MAX_HANDOVER_BYTES_PER_PEER", 70 * KIB)
        quick, slow = holders.holder((0, 1)), holders.holder((2, 3))
        chatter, options = holders.chatter(quick, slow), {"prompt": PROMPT * 4, "count": 1}
        chatter.wait_for_hops()
        sender, receiver = (chatter.swarm.table.contacts[place] for place in chatter.places)
        calls = sender.calls + 5
        slow.meddle = lambda request, answer: wait_until(lambda: sender.calls >= calls) and answer()
        assert chatter.reply(**options) == holders.local_reply(**options)
        assert chatter.layers._routing.estimator.hops._hop(sender, receiver).backoff.fault is None

    def test_no_call_waits_for_rows_from_a_holder_that_has_been_replaced(self, holders):
        """Not even that of an abandoned conversation, which would hold up all behind it."""
        spare, both_sent = holders.holder(holders.thirds[0]), threading.Event()
        (first, *_), chatter = chain(holders, spare)
        layers, carry = chatter.layers, holders.pack.ends().embed(np.int32([1]))

        def refuse(request, answer):
            both_sent.wait(60)
            raise Unavailable("it is stopping")

        by_use(chatter, first, spare)[0].meddle = refuse
        for state in (layers.open(), layers.open()):
            assert layers.start(carry, [Feed(state, 1)], lambda: None)() is None
            state.track.error = Abandoned()
        both_sent.set()
        assert chatter.reply() == holders.local_reply()

    def test_conversations_occupy_different_holders_at_once(self, holders):
        (first, _, last), chatter = chain(holders)
        prompts, seen = [[n, *PROMPT[:9]] for n in range(6)], threading.Event()

        def hold_up(request, answer):
            """The first holder gets a conversation that the last is not busy with."""
            busy = {feed.conversation for feed in request.feeds}
            if request.feeds[0].position > 10 and not seen.is_set():
                wait_until(lambda: first.requests[-1].feeds[0].conversation not in busy)
                seen.set()
            return answer()

        last.meddle = hold_up
        generations = [chatter.generator.generate(p, Sampling(temperature=0), 12) for p in prompts]
        with ThreadPoolExecutor(6) as threads:
            list(threads.map(list, generations))
        assert [each.logits_sha256 for each in generations] == [
            holders.local_reply(prompt=prompt) for prompt in prompts
        ]
        assert seen.is_set()
        assert not chatter.counts.failovers

    def test_holders_that_cannot_meet_are_fed_by_the_chatter(self, holders, monkeypatch):
        def fail(*_):
            raise Unavailable("no route")

        parts = list(map(holders.holder, holders.thirds))
        for part in parts:
            monkeypatch.setattr(part.neighbours._open_directory(), "connect", fail)
        chatter = holders.chatter(*parts)
        assert chatter.reply() == holders.local_reply()
        assert (chatter.counts.forwards, chatter.counts.failovers) == (0, 0)

    def test_a_hop_that_is_slower_than_the_chatter_is_not_used(self, holders):
        _, chatter = chain(holders)
        hops, contacts = chatter.layers._routing.estimator.hops, chatter.swarm.table.contacts
        hops._hop(*(contacts[place] for place in chatter.places[:2])).round_trip_s = 100
        before, options = chatter.counts, {"prompt": PROMPT[:20]}
        assert chatter.reply(**options) == holders.local_reply(**options)
        spent = chatter.counts - before
        assert (spent.round_trips, spent.forwards) == (24, 12)

    @pytest.mark.parametrize("fault", ["hung up", "dropped", "not finite", "misshapen", "unsigned"])
    def test_a_handover_that_fails_costs_no_failover(self, holders, monkeypatch, fault):
        (first, second, _), chatter = chain(holders)
        not_a_number = np.float32(np.nan).tobytes()
        alterations = {
            "dropped": lambda carry: None,
            "not finite": lambda carry: {"hidden": not_a_number + carry["hidden"][4:]},
            "misshapen": lambda carry: {"hidden": b"1234"},
        }

        def break_it():
            monkeypatch.setattr(span_call, "HANDOVER_PATIENCE_S", 0.2)
            if fault == "hung up":
                first.neighbours._known[second.key].hang_up()
            elif fault == "unsigned":
                first.neighbours.identity = SecretKey.generate()
            else:
                alter_handovers(monkeypatch, first, alterations[fault])

        assert chatter.reply(midway=break_it, **LONG) == holders.local_reply(**LONG)
        assert (chatter.counts.failovers, chatter.banned) == (0, set())
        assert not second.requests[-1].HasField("source") or fault == "hung up"
        monkeypatch.undo()


class TestBlame:
    @pytest.fixture
    def cast(self, holders):
        """Every holder has a twin, which checks it and takes over."""
        twins = [[holders.holder(third) for _ in range(2)] for third in holders.thirds]
        chatter = holders.chatter(*itertools.chain(*twins), verify=100, speculate=True)
        chatter.wait_for_hops()
        return [by_use(chatter, *pair)[0] for pair in twins], chatter

    def test_a_holder_that_forwards_other_rows_than_it_reports(self, cast, monkeypatch):
        (first, *_), chatter = cast
        expected = chatter.draft(0.8, **LONG)
        reply = chatter.reply(midway=lambda: alter_handovers(monkeypatch, first, flipped), count=90)
        assert (reply, chatter.banned) == (chatter.draft(0.8, count=90), {first.id})
        assert chatter.reply(**LONG) == expected

    def test_a_holder_that_is_caught_twice_is_replaced_once(self, holders, cast, monkeypatch):
        (first, second, _), chatter = cast
        liar, legs = chatter.swarm.table.contacts[first.id], chatter.layers.route
        prompts, calls = [[n, *PROMPT[:9]] for n in (2, 3)], liar.calls + 2
        alter_handovers(monkeypatch, first, flipped)
        second.meddle = lambda request, answer: wait_until(lambda: liar.calls >= calls) and answer()
        with ThreadPoolExecutor(2) as threads:
            replies = list(threads.map(lambda prompt: chatter.reply(prompt=prompt), prompts))
        assert replies == [holders.local_reply(prompt=prompt) for prompt in prompts]
        assert [leg.layers for leg in chatter.layers.route] == [leg.layers for leg in legs]
        assert chatter.banned == {first.id}

    def test_a_lie_in_rows_that_are_run_again_is_not_passed_on(self, holders, cast):
        """Nobody checks those, and the next holder is judged by what was said the first time."""
        (first, second, _), chatter = cast

        def cannot_rewind(request, answer):
            reply = answer()
            for reach in reply.reach:
                reach.Clear()
            return reply

        def negate_first_row(request, answer):
            reply = answer()
            if request.feeds[0].position == 0:
                rows = np.frombuffer(reply.carry["hidden"], "f4").reshape(-1, 128)
                reply.carry["hidden"] = np.concatenate([-rows[:1], rows[1:]]).tobytes()
            return reply

        first.meddle = second.meddle = cannot_rewind
        chatter.reply(count=1)
        first.meddle, options = negate_first_row, {"prompt": [*PROMPT[:40], 1]}
        assert chatter.reply(**options) == holders.local_reply(**options)
        assert second.id not in chatter.banned

    @pytest.mark.parametrize("admits_it", [True, False])
    def test_a_holder_that_lies_about_what_it_was_sent(self, cast, admits_it):
        """It runs other rows, and reports either their digest or that of the true ones."""
        (_, second, _), chatter = cast

        def lie(request, answer):
            if request.HasField("source"):
                request.carry["hidden"] = (
                    np.frombuffer(request.carry["hidden"], "f4") * 2
                ).tobytes()
                if admits_it:
                    request.source.digest = digest_of(request.carry)
            return answer()

        second.meddle, expected = lie, chatter.draft(0.8, **LONG)
        assert (chatter.reply(**LONG), chatter.banned) == (expected, {second.id})


class TestGuesses:
    def test_they_follow_each_other_without_waiting(self, holders):
        (first, _, last), chatter = chain(holders, speculate=True)
        expected = chatter.draft(1, **LONG)

        def await_later_guesses(request, answer):
            if (position := request.feeds[-1].position) == len(PROMPT) + 2:
                wait_until(lambda: first.requests[-1].feeds[0].position > position)
            return answer()

        last.meddle = await_later_guesses
        reply = tokens_of(chatter.generator, **LONG)
        assert reply.logits_sha256 == expected
        assert reply.guesses[0] == reply.guesses[1] > 15
        assert rows_fed(last) == 1 + len(PROMPT) + 29

    def test_a_draft_model_reads_the_prompt_while_the_holders_do(self, holders):
        holder, pack, read = holders.holder(), holders.pack, []
        chatter = holders.chatter(holder, speculate=True)
        draft = DraftModel(pack, LocalLayers(pack, LocalExperts(pack)), 999, pack.vocab_size)
        chatter.generator.draft_source, honest = draft, draft.logits
        draft.logits = lambda state, ids: read.extend(ids) or honest(state, ids)
        holder.meddle = lambda request, answer: wait_until(lambda: read[:70] == PROMPT) and answer()
        assert chatter.reply() == holders.local_reply()

    def test_a_holder_skips_a_request_that_is_withdrawn_before_its_turn(self, holders):
        holder, release = holders.holder(), threading.Event()
        chatter = holders.chatter(holder)
        chatter.reply(prompt=[1], count=1)
        [request] = holder.requests
        holder.meddle = lambda request, answer: release.wait(60) and answer()
        stream = Stream(stub_of(chatter, holder))
        for _ in range(3):
            stream.send(request)
        wait_until(lambda: len(holder.requests) == 2)
        stream.send(SpanRequest(end_layer=request.end_layer, withdrawn=[0, 1, 99]))
        wait_until(lambda: any(inbox._withdrawn for inbox in holder.inboxes.values()))
        release.set()
        assert [next(stream.replies).skipped for _ in range(4)] == [False, True, False, True]
        stream.close()


class TestRefusals:
    @pytest.mark.parametrize(
        ("whom", "why"), [("itself", "a loop"), ("a stranger", "no executor of this model")]
    )
    def test_a_holder_meets_only_others_of_its_swarm(self, holders, whom, why):
        holder = holders.holder()
        key = holder.key if whom == "itself" else SecretKey.generate().public
        with pytest.raises(grpc.RpcError, match=why):
            stub_of(holders.chatter(holder), holder).Meet(MeetRequest(peer_key=key))
        assert not holder.neighbours._known

    def test_a_listed_peer_without_the_token_is_no_member(self, holders):
        holder, other = holders.holder(), holders.holder()
        directory = holder.neighbours._open_directory()
        assert holder.neighbours._find(directory, other.key).key == other.key
        directory.settings = holders.settings(token="a secret")
        with pytest.raises(BadInput, match="no executor of this model"):
            holder.neighbours.meet(other.key)

    def test_nothing_goes_to_a_key_that_it_has_not_met_or_past_the_last_layer(self, holders):
        (first, _, last), chatter = chain(holders)
        for holder in (first, last):
            holder.requests[0].forward.CopyFrom(Forward(peer_key=holder.key))
        reply = Stream(stub_of(chatter, first)).call(first.requests[0])
        assert reply.carry
        assert not reply.forwarded
        with pytest.raises(grpc.RpcError, match="would make a loop"):
            Stream(stub_of(chatter, last)).call(last.requests[0])

    def test_a_handover_must_be_for_an_open_stream_and_its_first_layer(self, holders):
        (first, *_), chatter = chain(holders)
        [inbox] = first.inboxes
        for handover, why in [
            (Handover(inbox=b"unknown"), "has ended"),
            (Handover(inbox=inbox, layer=1), "does not begin at layer 1"),
            (Handover(inbox=inbox, carry={"hidden": bytes(3 << 20)}), "hand over up to"),
        ]:
            with pytest.raises(grpc.RpcError, match=why):
                next(stub_of(chatter, first).Deliver(iter([handover])))
