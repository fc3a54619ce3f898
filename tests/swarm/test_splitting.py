"""Replies whose experts and dense products are divided among unequal peers and the chatter.

Each family meets one of the nine cases. With EVERY_FAULT=1, as in `make soak`, it meets them all.
"""

import itertools
import math
import os
import threading
import time
import zlib
from collections import Counter
from unittest import mock

import numpy as np
import pytest

from lumabri.engine.seams import NO_EXPERT, ProductCall
from lumabri.errors import BadInput, Tainted, Unavailable
from lumabri.kernels import EVERY_SLICE
from lumabri.kernels.awake import AWAKE
from lumabri.peer.compute.ram_pool import CallRam
from lumabri.rpc.dialer import Link
from lumabri.rpc.status import Overloaded
from lumabri.store.source import Extent
from lumabri.swarm.calls import dispatch
from lumabri.swarm.peers import waiting
from lumabri.swarm.peers.contact import Contact
from lumabri.swarm.peers.divider import Divider
from lumabri.swarm.peers.executors import set_aside
from lumabri.swarm.peers.own_machine import OwnMachine
from lumabri.swarm.peers.prober import Prober
from lumabri.swarm.peers.speed import Speed
from lumabri.swarm.peers.work import Work
from lumabri.swarm.trial import Trial
from lumabri.v1.expert_pb2 import ExecRequest
from tests.support.experts_suite import random_call
from tests.support.families import DESIGNS, FAMILIES, Zoo
from tests.support.holders import PROMPT, Holders
from tests.support.models import open_pack
from tests.support.products_suite import ProductsSuite, random_product
from tests.support.swarm import wait_until

CASES = list(itertools.product((2, 3, 5), ("killed", "frozen", "lying")))
SLOWNESS = (1, 2.5, 1.5, 3, 2)  # This is each peer's time for a byte, against the first's.
REPLY = {"prompt": PROMPT[:20], "count": 16, "temperature": 0.8}


@pytest.fixture(scope="module")
def zoo(tmp_path_factory):
    return Zoo(tmp_path_factory.mktemp("zoo"))


@pytest.fixture(autouse=True)
def _keep_dividing(monkeypatch):
    """All these machines share a processor, so a trial would rightly stop it."""
    monkeypatch.setattr(Trial, "divides", lambda *_: True)
    monkeypatch.setattr(Trial, "record", lambda *_, **__: None)
    # At these made-up speeds, a check in flight would make a peer seem busy for seconds.
    never_busy = property(lambda _: 0, lambda *_: None)
    monkeypatch.setattr(Contact, "busy_until", never_busy, raising=False)


def cases_for(name):
    return CASES if os.environ.get("EVERY_FAULT") else [CASES[zlib.crc32(name.encode()) % 9]]


def fix(rate, byte_s):
    for median in (rate.read, rate.short_product, rate.product):
        median.value, median.sampled_at, median.add = byte_s, math.inf, lambda sample: None
    rate.short_product.value, rate.product.value = 0, byte_s / 16


def with_the_model(holders, home, peers, **settings):
    """A chatter that has every weight. The first peer seems to take 0.1 s for a layer."""
    modes = {"experts": "auto", "spans": "never", "split": "auto"}
    chatter = holders.chatter(*peers, home=home, **modes, **settings)
    store, divider = chatter.pack.store, chatter.layers._routing.divider
    store.fetch(*(Extent(file, 0, size) for file, size in store.sizes.items()))
    divider.own._held.clear()
    byte_s = 0.1 / chatter.pack.active_bytes(chatter.pack.experts.layers[:1])
    for rate in (divider.own.expert_rate, divider.own.dense_rate, divider.own.share_rate):
        fix(rate, 2 * byte_s)
    for peer, slowness in zip(peers, SLOWNESS, strict=False):
        speed = chatter.swarm.table.contacts[peer.id].speed = Speed()
        speed.record_call = lambda *_, **__: None
        for rate in (speed.experts, speed.dense):
            fix(rate, slowness * byte_s)
    return chatter


class Watched:
    """Counts the work that a peer is given, and can make it fail once a reply is under way."""

    def __init__(self, holder, pack):
        self.holder, self.fate, self.calls, self.outputs = holder, None, Counter(), 0
        self._pack, self._honest = pack, holder.executor.batcher.run
        holder.executor.batcher.run = self._run

    def _run(self, chatter, call):
        timed, kind = self._honest(chatter, call), self._kind(call)
        if not call.rows.any():
            return timed
        self.calls[kind] += 1
        self.outputs += timed.result.shape[1] * (kind == "head")
        if self.fate and kind == self.fate[1] and self.calls["head"] > 4:
            if self.fate[0] == "frozen":
                self.holder.line.rtt_s = 1000
            elif self.fate[0] == "killed":
                self.holder.line.close()
            else:
                timed.result.view("u1")[0, 0] ^= 1
            self.fate = None
        return timed

    def _kind(self, call):
        if not isinstance(call, ProductCall):
            return "experts"
        is_head = self._pack.matrices[call.matrix].layer == self._pack.layer_count
        return "head" if is_head else "dense"


def survive(holders, home, cases):
    expected = holders.local_reply(**REPLY)
    for number, (count, fate) in enumerate(cases):
        kind = ("experts", "dense", "head")[(count + number + len(fate)) % 3]
        peers = [holders.holder(rtt_s=0) for _ in range(count)]
        watched = [Watched(peer, holders.pack) for peer in peers]
        chatter = with_the_model(holders, home, peers, verify=100)
        watched[0].fate = fate, kind
        assert chatter.reply(**REPLY) == expected, (count, fate, kind)
        assert watched[0].fate is None
        assert set(watched[0].calls) == {"experts", "dense", "head"}
        # A tiny matrix has too few strips for the slowest of five to be sure of one.
        assert sum(bool(each.calls) for each in watched) >= min(count, 3)
        assert chatter.banned == ({peers[0].id} if fate == "lying" else set())
        assert (chatter.counts.lies, chatter.counts.failovers > 0) == (
            fate == "lying",
            fate != "lying",
        )
        chatter.close()
        for peer in peers:
            peer.kill()


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    "family",
    [
        name if name == "deepseek_v4" else pytest.param(name, marks=pytest.mark.system)
        for name in (FAMILIES if os.environ.get("EVERY_FAULT") else DESIGNS)
    ],
)
def test_every_family(zoo, family, tmp_path):
    with Holders(tmp_path, zoo.pack_dir(family, "q8")) as holders:
        survive(holders, tmp_path / "chatter", cases_for(family))


@pytest.mark.granite
@pytest.mark.timeout(1800)
def test_granite(granite_pack, tmp_path):
    with Holders(tmp_path, granite_pack) as holders:
        survive(holders, tmp_path / "chatter", cases_for("granite"))


class TestSplitProducts(ProductsSuite):
    @pytest.fixture(scope="class", params=["deepseek_v4"])
    @staticmethod
    def swarm(request, zoo, tmp_path_factory):
        pack_dir = zoo.pack_dir(request.param, "q8")
        with Holders(tmp_path_factory.mktemp("split"), pack_dir) as holders:
            peers = [holders.holder() for _ in range(2)]
            yield holders, peers, open_pack(pack_dir)

    @pytest.fixture
    def pack(self, swarm):
        return swarm[2]

    @pytest.fixture
    def products(self, swarm, request):
        holders, peers, _ = swarm
        chatter = holders.chatter(*peers, spans="never", split="always")
        yield chatter.swarm.crew.products
        assert chatter.counts.rows_sent or "malformed" in request.node.name
        chatter.close()


def test_shares_follow_speed_and_the_chatter_takes_one(holders, tmp_path):
    peers = [holders.holder() for _ in range(2)]
    quick, slow = (Watched(peer, holders.pack) for peer in peers)
    chatter = with_the_model(holders, tmp_path / "chatter", peers)
    assert chatter.reply(**REPLY) == holders.local_reply(**REPLY)
    every_output = REPLY["count"] * holders.pack.vocab_size
    assert every_output > quick.outputs + slow.outputs
    assert quick.outputs > 1.5 * slow.outputs > 0
    assert quick.calls["experts"]
    assert {peer.idle for peer in chatter.swarm.view().peers} == {None}


def test_a_router_in_floats_stays_whole_and_is_not_timed(holders, tmp_path):
    chatter = with_the_model(holders, tmp_path / "chatter", [holders.holder()])
    divider, pack = chatter.layers._routing.divider, chatter.pack
    routers = {name for name, matrix in pack.matrices.items() if matrix.shape.is_f32}
    assert routers
    with mock.patch.object(divider.own, "record") as record:
        for name in routers:
            assert not divider.divide_product(name, 64).peers
            chatter.swarm.crew.products.start(random_product(pack, name, rows=1)[1])()
    record.assert_not_called()


class TestKeptPlans:
    @pytest.fixture(autouse=True)
    def _keep_them_for_long(self, monkeypatch, holders, tmp_path):
        monkeypatch.setattr("lumabri.swarm.peers.divider._LEAST_FRESH_S", 1000)
        monkeypatch.setattr("lumabri.swarm.peers.divider._MOST_FRESH_S", 1000)
        peer = holders.holder()
        self.chatter = with_the_model(holders, tmp_path / "chatter", [peer])
        self.table = self.chatter.swarm.table
        self.contact = self.table.contacts[peer.id]

    def plan(self, layer=0, is_any_busy=False):
        name = [name for name in self.chatter.pack.matrices if name.endswith(".qkv")][layer]
        divider = self.chatter.layers._routing.divider
        return divider.product(name, EVERY_SLICE, 1, is_any_busy=is_any_busy)

    def test_alike_matrices_are_divided_once(self, monkeypatch):
        monkeypatch.setattr(Divider, "_expire", lambda _: None)
        assert self.plan().peers
        assert self.plan(1) is self.plan()

    def test_a_busy_moment_does_not_idle_a_peer_afterwards(self):
        with mock.patch.object(Contact, "busy_until", time.monotonic() + 1000):
            assert not self.plan(is_any_busy=True).peers
        assert self.plan().peers

    def test_slices_that_a_peer_has_shed_are_not_sent_to_it(self):
        assert self.plan().peers
        self.contact.slices = {}
        self.table._index()
        assert not self.plan().peers

    def test_a_peer_that_proves_skewed_gets_no_more(self):
        assert self.plan().peers
        self.contact.skewed = True
        assert not self.plan().peers

    def test_a_peer_that_recovers_gets_a_share_at_once(self):
        with mock.patch.object(Prober, "_is_due", return_value=False):
            wait_until(lambda: not self.contact.executor.dialling)
            set_aside(self.contact, Overloaded("it was late"))
            assert not self.plan().peers
        wait_until(lambda: self.plan().peers)


def test_calls_are_withdrawn_if_the_chatters_own_share_cannot_start(holders, tmp_path):
    peer = holders.holder(rtt_s=0)
    chatter = with_the_model(holders, tmp_path / "chatter", [peer])
    contact, failing = chatter.swarm.table.contacts[peer.id], Unavailable("the disk has failed")
    with mock.patch.object(Prober, "_is_due", return_value=False):
        wait_until(lambda: not contact.executor.dialling)
        peer.line.rtt_s = 30
        own = mock.patch.object(chatter.swarm.crew.own.experts, "start", side_effect=failing)
        with own, pytest.raises(Unavailable, match="disk"):
            chatter.swarm.experts.start(random_call(chatter.pack, rows=8))
        assert not contact.awaited_s


def test_a_product_of_too_many_rows_is_refused_before_it_waits_for_ram(holders):
    peer = holders.holder()
    chatter, name = holders.chatter(peer, spans="never"), next(iter(holders.pack.matrices))
    rows = bytes(20_000 * holders.pack.matrices[name].shape.row_bytes)
    request = ExecRequest(matrix=name, slice_count=32, rows=rows)
    executors, contact = chatter.layers._routing.executors, chatter.swarm.table.contacts[peer.id]
    no_ram = mock.patch.object(CallRam, "for_messages", side_effect=Overloaded("no RAM"))
    with no_ram, pytest.raises(BadInput, match="send 1 to 2048 rows"):
        executors.send(contact, request).result(60)


@pytest.mark.parametrize(("read_bytes_s", "takes_the_span"), [(1e5, True), (1e12, False)])
def test_the_first_route_goes_by_this_machines_own_speed(holders, read_bytes_s, takes_the_span):
    peer = holders.holder(rtt_s=0)
    with mock.patch("lumabri.swarm.connect.read_speed_bytes_s", return_value=read_bytes_s):
        chatter = holders.chatter(peer, experts="local", spans="auto")
    assert (chatter.places == [peer.id]) == takes_the_span


def test_a_guess_at_a_prompts_time_does_not_outweigh_a_measurement(holders):
    own, prompt = OwnMachine(holders.pack, 10**9, 10e9, runs_experts=True), Work(30e6, 128)
    own.record(own.dense_rate, Work(30e6, 1), 0.001)
    own.record(own.share_rate, Work(30e6, 1), 0.001)
    own.record(own.share_rate, prompt, 0.07)
    assert own.dense_s(prompt) == pytest.approx(0.07)


def test_a_peer_that_would_slow_a_reply_down_is_idle_and_the_view_says_why(holders, tmp_path):
    peer = holders.holder()
    chatter = with_the_model(holders, tmp_path / "chatter", [peer])
    chatter.swarm.table.contacts[peer.id].speed.latency.add(30)
    assert chatter.reply(**REPLY) == holders.local_reply(**REPLY)
    assert chatter.counts.rows_sent == 0
    [idle] = {peer.idle for peer in chatter.swarm.view().peers} - {None}
    assert idle.startswith("it would slow a reply down: it is 30000.0 ms away")
    assert idle.endswith("this machine is quicker alone")


def test_a_peer_whose_help_proves_slower_is_idle_and_the_view_says_why(
    holders, tmp_path, monkeypatch
):
    monkeypatch.undo()
    record = Trial.record
    monkeypatch.setattr(
        Trial, "record", lambda t, rows, _, divided: record(t, rows, 1 + divided, divided=divided)
    )
    chatter = with_the_model(holders, tmp_path / "chatter", [holders.holder()])
    assert chatter.reply(count=24) == holders.local_reply(count=24)
    before = chatter.counts
    assert chatter.reply(prompt=[3], count=2) == holders.local_reply(prompt=[3], count=2)
    assert chatter.counts.rows_sent == before.rows_sent > 0
    [idle] = {peer.idle for peer in chatter.swarm.view().peers} - {None}
    assert idle.startswith("replies were slower with its help")


@pytest.mark.parametrize(
    "settings", [{"experts": "local"}, {"experts": "remote", "split": "never"}]
)
def test_no_product_leaves_a_chatter_that_was_told_so(holders, settings):
    watched = Watched(holders.holder(), holders.pack)
    chatter = holders.chatter(spans="never", **{"split": "always"} | settings)
    assert chatter.reply() == holders.local_reply()
    assert set(watched.calls) == ({"experts"} if "split" in settings else set())


def test_experts_that_no_peer_and_no_disk_has_are_fetched(holders):
    chatter = holders.chatter(experts="auto", spans="never")
    assert chatter.reply() == holders.local_reply()


@pytest.mark.parametrize("experts", ["auto", "remote"])
def test_a_call_with_no_expert_gives_zeros(holders, experts):
    chatter = holders.chatter(holders.holder(), experts=experts, spans="never")
    call = random_call(holders.pack, rows=2)
    call.experts[:] = NO_EXPERT
    sums = chatter.swarm.experts.start(call)()
    assert np.array_equal(sums, np.zeros((2, holders.pack.experts.shape.width)))


def test_a_peer_that_may_not_see_the_conversation_gets_no_product(holders):
    friend, stranger = (Watched(holders.holder(), holders.pack) for _ in range(2))
    for hedge_ms in (None, 0.001):  # A hedged product may be withdrawn before its peer sees it.
        chatter = holders.chatter(friend.holder, spans="never", split="always", hedge_ms=hedge_ms)
        assert chatter.reply() == holders.local_reply()
    assert (bool(friend.calls["dense"]), stranger.calls) == (True, {})


def test_a_late_product_is_made_here_when_hedging_is_on(holders):
    peer = holders.holder(rtt_s=0)
    chatter = holders.chatter(peer, experts="auto", spans="never", split="always", hedge_ms=2000)
    Watched(peer, holders.pack).fate = "frozen", "head"
    with mock.patch("lumabri.swarm.peers.waiting.CALL_PATIENCE_S", 3600):
        assert chatter.reply(**REPLY) == holders.local_reply(**REPLY)
    assert chatter.counts.hedges >= 1


def multiply_by_the_head(chatter):
    crew, pack = chatter.swarm.crew, chatter.pack
    head = max(pack.matrices, key=lambda name: pack.matrices[name].layer)
    _, call = random_product(pack, head, rows=1)
    assert np.array_equal(crew.products.start(call)(), crew.own_products.start(call)())


def test_a_product_that_trickles_is_made_here_however_large(holders, monkeypatch):
    peer, released = holders.holder(), threading.Event()
    holders.callback(released.set)
    chatter = holders.chatter(peer, spans="never", split="always")
    honest = peer.executor.batcher.run

    def run(chatter, call):
        if isinstance(call, ProductCall):
            released.wait()
        return honest(chatter, call)

    peer.executor.batcher.run = run
    monkeypatch.setattr(Link, "moved_at", math.inf)
    monkeypatch.setattr(waiting, "_BYTES_PER_PATIENCE", 1e-9)
    for module in (waiting, dispatch):
        monkeypatch.setattr(module, "CALL_PATIENCE_S", 0.1)
    multiply_by_the_head(chatter)
    assert chatter.counts.failovers == 1


def test_a_peer_that_is_slow_on_products_is_seldom_probed(holders, monkeypatch):
    peer = holders.holder()
    chatter = holders.chatter(peer, spans="never", split="always")
    contact = chatter.swarm.table.contacts[peer.id]
    monkeypatch.setattr(Prober, "_is_due", lambda *_: False)
    wait_until(lambda: not contact.executor.dialling)
    for _ in range(9):
        contact.speed.latency.add(1)
    began = time.monotonic()
    multiply_by_the_head(chatter)
    assert contact.probe_at >= began + 100


def test_a_vouched_peer_whose_sampled_product_is_wrong_taints_the_reply(holders, monkeypatch):
    monkeypatch.setattr("lumabri.swarm.calls.verification.draw_lot", lambda: 0)
    peer = holders.holder()
    chatter = holders.chatter(peer, experts="auto", spans="never", split="always", verify=None)
    Watched(peer, holders.pack).fate = "lying", "head"
    with pytest.raises(Tainted, match="now banned"):
        chatter.reply(**REPLY)


@pytest.mark.parametrize("spoil", [lambda y: y * np.float32("nan"), lambda y: y[:, 1:]])
def test_a_product_that_is_not_finite_or_too_short_is_made_here(holders, spoil):
    peer = holders.holder()
    chatter = holders.chatter(peer, experts="auto", spans="never", split="always")
    honest = peer.executor.batcher.run

    def run(chatter, call):
        timed = honest(chatter, call)
        return (
            timed._replace(result=spoil(timed.result)) if isinstance(call, ProductCall) else timed
        )

    peer.executor.batcher.run = run
    assert chatter.reply() == holders.local_reply()
    assert chatter.counts.failovers


@pytest.mark.parametrize("is_on", [True, False])
def test_a_chatter_stays_awake_only_if_the_setting_lets_it(holders, monkeypatch, is_on):
    monkeypatch.setattr(AWAKE, "is_allowed", True)
    chatter = holders.chatter(holders.holder(), spans="never", stay_awake=is_on)
    with mock.patch("lumabri.kernels.awake.native") as native:
        assert chatter.reply() == holders.local_reply()
    assert native.lib.lk_begin_wait.called == is_on
