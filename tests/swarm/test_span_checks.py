"""Checking spans, by default with default settings and nobody vouched for."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from lumabri.engine.generate.drafts.budget import Budget, PassCost
from lumabri.engine.generate.drafts.drafter import Outlook
from lumabri.engine.generate.drafts.speculation import Speculation
from lumabri.engine.generate.sampler import Sampling
from lumabri.errors import BadInput, Tainted, Unavailable
from lumabri.rpc import expert_wire
from lumabri.rpc.status import Overloaded
from lumabri.swarm.peers.claims import SAMPLED_PERCENT
from lumabri.swarm.peers.contact import Contact
from lumabri.swarm.peers.standing import Standing, Standings
from tests.support.drafts import ScriptedDrafter
from tests.support.holders import (
    ONLY_THOSE,
    PROMPT,
    TWO_LETTERS,
    by_use,
    dense_layers_fetched,
    rows_fed,
    tokens_of,
)
from tests.support.swarm import wait_until

NO_RAM = {"ram_gb": 1e-6}  # so that this machine cannot be the checker


def checked(holders, *awaited, **settings):
    chatter = holders.chatter(**{"verify": None} | settings)
    chatter.wait_for(*awaited)
    return chatter


def reading(chatter, prompt, count):
    """A greedy reply, and the thread that is reading it."""
    generation = chatter.generator.generate(prompt, Sampling(temperature=0), count)
    reader = threading.Thread(target=list, args=[generation], daemon=True)
    reader.start()
    return generation, reader


def doubled(request, answer):
    reply = answer()
    if reply.carry:
        reply.carry["hidden"] = (np.frombuffer(reply.carry["hidden"], np.float32) * 2).tobytes()
    return reply


@pytest.fixture
def gate(holders):
    """`gate.hold` is a meddle that answers only once the gate is set."""
    gate = threading.Event()
    gate.hold = lambda request, answer: gate.wait() and answer()
    holders.callback(gate.set)
    yield gate
    gate.set()


@pytest.fixture
def twins(holders):
    """A chatter, the holder on its route, and the one that will check it."""
    pair = holders.holder(), holders.holder()
    chatter = checked(holders, *pair)
    return chatter, *by_use(chatter, *pair)


class TestHonestPeers:
    def test_every_row_is_checked_through_drafts_rewinds_and_forks(self, holders):
        whole = holders.holder()
        chatter = checked(holders, speculate=True)
        chatter.wait_for(*(parts := list(map(holders.holder, holders.thirds))))
        for length in (140, 130, 10):
            options = {"prompt": TWO_LETTERS[:length], "logit_bias": ONLY_THOSE}
            assert chatter.reply(**options) == holders.local_reply(**options)
        # A pass of guesses that all proved wrong needs no check.
        assert 139 + 3 * 12 <= chatter.counts.rows_checked <= rows_fed(whole)
        assert (chatter.counts.rows_unchecked, chatter.counts.lies) == (0, 0)
        assert all(139 + 3 * 12 <= rows_fed(part) <= rows_fed(whole) for part in parts)
        assert dense_layers_fetched(chatter) == []

    def test_checks_come_in_batches(self, holders, twins):
        chatter, holder, checker = twins
        assert chatter.reply(count=100) == holders.local_reply(count=100)
        assert rows_fed(checker) == rows_fed(holder)
        assert len(checker.requests) < len(holder.requests) / 5

    def test_decoding_runs_ahead_and_the_reader_gets_nothing_unchecked(self, holders, twins, gate):
        chatter, _, checker = twins
        checker.meddle = gate.hold
        generation = chatter.generator.generate(PROMPT, Sampling(temperature=0), 200)
        reader = threading.Thread(target=list, args=[generation])
        reader.start()
        wait_until(lambda: len(generation.unchecked_ids) == 128)
        assert generation.token_ids == []
        wait_until(lambda: chatter.counts.audit_wait_s > 0.2)
        assert len(generation.unchecked_ids) == 128
        gate.set()
        reader.join()
        assert generation.logits_sha256 == holders.local_reply(count=200)

    def test_under_steady_load_the_checker_forgets_what_has_ended(self, holders, twins):
        chatter, _, checker = twins
        checker.meddle, kept = lambda request, answer: time.sleep(0.05) or answer(), []

        def client(number):
            for turn in range(12):
                key = f"{number} {turn}"
                list(chatter.generator.generate([40, 70], Sampling(), 3 + number, cache_key=key))
                [follower] = chatter.layers._reviewer._checker._spans._followers.values()
                kept.append(len(follower._seen))

        with ThreadPoolExecutor(5) as threads:
            list(threads.map(client, range(5)))
        assert max(kept) < 24

    def test_a_checker_that_dies_is_replaced(self, holders):
        trio = [holders.holder() for _ in range(3)]
        chatter = checked(holders, *trio)
        _, *others = by_use(chatter, *trio)

        def kill_the_checker():
            next(other for other in others if other.requests).kill()

        assert chatter.reply(count=120, midway=kill_the_checker) == holders.local_reply(count=120)
        assert all(other.requests for other in others)
        assert dense_layers_fetched(chatter) == []


class TestMoves:
    FRONT, BACK, SHORT = (0, 1), (2, 3), PROMPT[:20]

    def test_a_lie_is_not_erased_by_feeding_the_liar_again(self, holders, gate):
        pair = holders.holder(self.FRONT), holders.holder(self.FRONT)
        chatter = checked(holders, *pair)
        liar, checker = by_use(chatter, *pair)
        chatter.wait_for(holders.holder(self.BACK))
        checker.meddle = gate.hold
        reading(chatter, [50, 51, 52], 1)
        wait_until(lambda: checker.requests)  # so the next reply's claims all wait together
        before = len(liar.requests)

        def lie_once_and_then_move(request, answer):
            if (number := len(liar.requests) - before) == 3:
                chatter.layers._replan_at = 0
            return doubled(request, answer) if number == 1 else answer()

        liar.meddle = lie_once_and_then_move
        generation, reader = reading(chatter, self.SHORT, 8)
        wait_until(lambda: len(generation.unchecked_ids) == 8)
        gate.set()
        reader.join()
        assert generation.logits_sha256 == holders.local_reply(prompt=self.SHORT, count=8)
        assert chatter.banned == {liar.id}

    def test_tokens_that_await_their_check_outlast_a_move(self, holders, gate):
        pair = holders.holder(self.BACK), holders.holder(self.BACK)
        chatter = checked(holders, *pair)
        chatter.wait_for(holders.holder(self.FRONT), holders.holder(self.FRONT))
        by_use(chatter, *pair)[1].meddle = gate.hold
        first, reader = reading(chatter, self.SHORT, 4)
        wait_until(lambda: len(first.unchecked_ids) == 4)
        chatter.layers._replan_at = 0
        second, _ = reading(chatter, [50, 51, 52], 4)
        wait_until(lambda: len(second.unchecked_ids) == 4)
        gate.set()
        reader.join(60)
        assert first.logits_sha256 == holders.local_reply(prompt=self.SHORT, count=4)

    @pytest.mark.parametrize("verify", [0, None])
    @pytest.mark.parametrize("heirs", [[(0, 1)], [(0,), (1,)]], ids=["one heir", "two heirs"])
    def test_a_draft_is_rejected_while_another_reply_fails_over(
        self, holders, monkeypatch, gate, verify, heirs
    ):
        def choose(speculation, ids, limit, *_):
            wrong = ScriptedDrafter([7], chance=1), Outlook(1)
            return wrong if len(speculation._open) < min(limit, 3) else None

        monkeypatch.setattr(Budget, "allows_guessing", True)
        monkeypatch.setattr(PassCost, "of_row", lambda _: 0)
        monkeypatch.setattr(Speculation, "_choose", choose)
        monkeypatch.setattr(Speculation, "wants_pass", lambda *_: False)
        front, back = holders.holder(self.FRONT), holders.holder(self.BACK)
        chatter = checked(holders, front, back, verify=verify, speculate=True)
        chatter.wait_for(*(heirs := list(map(holders.holder, heirs))))
        for layer in range(4):  # so that this machine's disk is the checker
            pack = chatter.pack
            pack.store.fetch(pack.dense_extent(layer), pack.experts.all_of(layer))

        def third_waits_for_the_heir(request, answer):
            wait_until(lambda: len(back.requests) != 3 or heirs[0].requests)
            return answer()

        def refuse(request, answer):
            raise Overloaded("busy")

        back.meddle, heirs[0].meddle = third_waits_for_the_heir, gate.hold
        first, reader = reading(chatter, self.SHORT, 12)
        wait_until(lambda: len(back.requests) == 3)
        front.meddle = refuse
        reading(chatter, [50, 51, 52], 2)
        wait_until(lambda: len(first._job.ids) == 23)
        gate.set()
        reader.join()
        assert first.logits_sha256 == holders.local_reply(prompt=self.SHORT)
        assert not chatter.banned


class TestLies:
    @pytest.mark.parametrize("after", [0, 1, 11])
    def test_one_flipped_bit_costs_a_pause_and_the_fetch_of_one_layer(self, holders, twins, after):
        chatter, liar, honest = twins
        liar.flip_a_bit(after)
        assert chatter.reply() == holders.local_reply()
        assert (chatter.banned, chatter.places, chatter.counts.lies) == ({liar.id}, [honest.id], 1)

    def test_only_the_first_layer_that_differs_is_fetched(self, holders):
        trio = [holders.holder() for _ in range(3)]
        chatter = checked(holders, *trio)
        liar = by_use(chatter, *trio)[0]
        liar.meddle = lambda request, answer: (
            doubled(request, answer) if request.first_layer <= 1 < request.end_layer else answer()
        )
        assert chatter.reply() == holders.local_reply()
        assert (chatter.banned, dense_layers_fetched(chatter)) == ({liar.id}, [1])

    @pytest.mark.parametrize("how", ["always", "once"])
    def test_a_lying_checker_is_the_one_that_is_banned(self, holders, twins, how):
        chatter, honest, liar = twins
        if how == "once":
            liar.flip_a_bit()
        else:
            liar.meddle = doubled
        assert chatter.reply() == holders.local_reply()
        assert (chatter.banned, chatter.places) == ({liar.id}, [honest.id])

    def test_of_several_checkers_in_a_row_only_the_liar_is_banned(self, holders):
        holders.holder()
        chatter = checked(holders)
        chatter.wait_for(*(parts := list(map(holders.holder, holders.thirds))))
        parts[1].meddle = doubled
        assert chatter.reply() == holders.local_reply()
        assert chatter.banned == {parts[1].id}

    def test_a_liar_that_will_not_be_questioned_is_not_believed(self, holders, twins):
        chatter, liar, honest = twins

        def dodge(request, answer):
            if request.end_layer - request.first_layer < 4:
                raise Overloaded("not now")
            return doubled(request, answer)

        liar.meddle = dodge
        assert chatter.reply() == holders.local_reply()
        assert chatter.places == [honest.id]

    def test_a_peer_is_not_blamed_for_rejecting_what_a_liar_made(self, holders, monkeypatch):
        """Nor for a second reply's call, which is sound and fails along with the stream."""
        # The holder that is kept waiting seems slow, which must not be what moves the route.
        monkeypatch.setattr("lumabri.swarm.spans.routing.worth_moving", lambda *_: False)
        fronts, backs = ([holders.holder(half) for _ in "ab"] for half in ((0, 1), (2, 3)))
        chatter, prompts = checked(holders, *fronts, *backs), [[n, *PROMPT[:9]] for n in (1, 2)]
        liar, back = by_use(chatter, *fronts)[0], by_use(chatter, *backs)[0]
        honest, has_first = back.meddle, threading.Event()
        liar_when_honest, liar.meddle = liar.meddle, doubled

        def reject_once(request, answer):
            liar.meddle, back.meddle = liar_when_honest, honest
            has_first.set()
            wait_until(lambda: any(inbox._waiting for inbox in back.inboxes.values()))
            raise BadInput("the result overflows")

        back.meddle = reject_once
        first, reader = reading(chatter, prompts[0], 12)
        assert has_first.wait(60)
        assert chatter.reply(prompt=prompts[1]) == holders.local_reply(prompt=prompts[1])
        reader.join()
        assert first.logits_sha256 == holders.local_reply(prompt=prompts[0])
        assert (chatter.banned, chatter.places[-1]) == ({liar.id}, back.id)
        assert chatter.counts.failovers == 0

    def test_a_lie_in_a_shared_prompt_serves_no_later_reply(self, holders, twins, gate):
        """The first reply is given up, and the liar leaves, before any check has ended."""
        chatter, liar, honest = twins
        liar.meddle, honest.meddle = doubled, gate.hold
        first = chatter.generator.generate(PROMPT, Sampling(temperature=0), 4)
        reader = threading.Thread(target=list, args=[first])
        reader.start()
        wait_until(lambda: len(first.unchecked_ids) == 4)
        first.cancel()
        reader.join()
        liar.kill()
        gate.set()
        second = tokens_of(chatter.generator)
        assert (second.logits_sha256, second.reused) == (holders.local_reply(), 0)
        assert first.token_ids == []

    def test_logits_and_replays_are_checked_too(self, holders, twins):
        chatter, liar, _ = twins
        liar.meddle = doubled
        expected = holders.chatter(experts="local", spans="never").generator.logits(PROMPT)
        assert chatter.generator.logits(PROMPT).tobytes() == expected.tobytes()

    def test_a_dispute_that_cannot_be_settled_gives_no_token(self, holders, twins, monkeypatch):
        chatter, liar, _ = twins
        liar.flip_a_bit()

        def offline(*extents):
            raise Unavailable("offline")

        monkeypatch.setattr(chatter.pack.store, "fetch", offline)
        generation = chatter.generator.generate(PROMPT, Sampling(), 4)
        with pytest.raises(Unavailable, match=r"disagree.*offline"):
            next(generation)
        assert not chatter.banned
        assert chatter.reply() == holders.local_reply()


class TestCheckers:
    @pytest.mark.parametrize("verify", [None, 100])
    def test_a_lone_holder_is_checked_here(self, holders, verify):
        liar = holders.holder()
        chatter = checked(holders, liar, experts="auto", verify=verify)
        assert chatter.reply() == holders.local_reply()
        assert chatter.counts.rows_checked == rows_fed(liar)
        liar.flip_a_bit(3)
        assert chatter.reply(prompt=PROMPT[::-1]) == holders.local_reply(prompt=PROMPT[::-1])
        assert (chatter.banned, chatter.counts.audits_skipped) == ({liar.id}, 0)

    def test_a_peer_with_experts_alone_spares_this_machine_their_download(
        self, holders, monkeypatch
    ):
        monkeypatch.setattr(expert_wire, "MAX_ROWS_PER_CALL", 16)  # as with a wide model
        holder, experts = holders.holder(), holders.holder(span_gb=0)
        chatter = checked(holders, holder, experts)
        assert chatter.reply() == holders.local_reply()
        assert chatter.counts.rows_checked == rows_fed(holder)
        assert chatter.counts.expert_bytes_fetched == 0

    @pytest.mark.parametrize("spans", ["always", "never"])
    def test_with_no_checker_nothing_is_sent(self, holders, spans):
        holder = holders.holder()
        with pytest.raises(Unavailable, match=r"nobody can check.*RAM.*vouch --all.*VERIFY=0"):
            checked(holders, spans=spans, **NO_RAM)
        assert not holder.requests

    def test_a_reply_stops_when_its_last_checker_goes(self, holders, monkeypatch):
        monkeypatch.setattr("lumabri.swarm.checks.checkers.REPAIR_S", 0.2)
        pair = holders.holder(), holders.holder()
        chatter = checked(holders, *pair, **NO_RAM)
        liar, checker = by_use(chatter, *pair)
        chatter.reply()
        checker.kill()
        liar.meddle = doubled
        generation = chatter.generator.generate(PROMPT[::-1], Sampling(), 4)
        with pytest.raises(Unavailable, match="nobody can check"):
            next(generation)

    def test_a_second_key_at_the_same_address_is_no_checker(self, holders, monkeypatch):
        monkeypatch.setattr(Contact, "is_on_this_machine", False)  # as if they came by a tunnel
        holders.holder(), holders.holder()
        with pytest.raises(Unavailable, match="nobody can check"):
            checked(holders, **NO_RAM)

    def test_a_peer_that_may_not_see_the_conversation_is_no_checker(self, holders):
        friend, stranger = holders.holder(), holders.holder()
        with pytest.raises(Unavailable, match="nobody can check"):
            holders.chatter(friend, verify=100, **NO_RAM)
        assert not stranger.requests

    def test_a_vouched_peer_checks_before_a_quicker_member(self, holders, monkeypatch):
        """So two members cannot agree on a lie while it is there."""
        origin, liars = holders.holder(rtt_s=0.1), [holders.holder(), holders.holder()]
        vouched = {origin.key: Standing.VOUCHED}
        monkeypatch.setattr(Standings, "of", lambda _, peer: vouched.get(peer.key, Standing.MEMBER))
        chatter = checked(holders, origin, *liars)
        for liar in liars:
            liar.meddle = doubled
        assert chatter.reply() == holders.local_reply()
        assert chatter.banned == {liar.id for liar in liars}


class TestSamples:
    @pytest.mark.parametrize(("verify", "percent"), [(None, SAMPLED_PERCENT), (25, 25), (0, 0)])
    def test_a_conversation_is_checked_if_its_lot_is_below_the_share(
        self, holders, monkeypatch, verify, percent
    ):
        pair = holders.holder(), holders.holder()
        for lot in (percent, percent - 0.01)[: 1 + bool(percent)]:
            monkeypatch.setattr("lumabri.swarm.state.draw_lot", lambda lot=lot: lot)
            chatter, rows = holders.chatter(*pair, verify=verify), len(PROMPT) + 11
            chatter.reply()
            counts = chatter.counts.rows_checked, chatter.counts.rows_unchecked
            assert counts == ((rows, 0) if lot < percent else (0, rows))

    def test_a_sample_with_no_checker_is_skipped_and_fetches_nothing(self, holders):
        chatter = holders.chatter(holders.holder(), verify=99.999999)
        chatter.reply()
        assert (chatter.counts.audits, chatter.counts.audits_skipped) == (0, 12)
        assert dense_layers_fetched(chatter) == []

    def test_a_sampled_reply_runs_ahead_and_ends_only_with_the_verdict(self, holders, gate):
        pair = holders.holder(), holders.holder()
        chatter = holders.chatter(*pair, verify=99.999999)
        liar, checker = by_use(chatter, *pair)
        liar.flip_a_bit(after=1)
        checker.meddle = gate.hold
        with pytest.raises(Tainted, match=liar.id):
            chatter.reply(midway=gate.set)
        again = tokens_of(chatter.generator)
        assert (again.logits_sha256, again.reused) == (holders.local_reply(), 0)
