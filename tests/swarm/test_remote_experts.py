import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from lumabri.errors import BadInput
from lumabri.swarm.peers.contact import Contact, Status
from lumabri.swarm.peers.prober import Prober
from tests.support.chatter import PROMPT, TOKENS, pin_speed
from tests.support.experts_suite import ExpertsSuite, random_call
from tests.support.models import open_pack
from tests.support.swarm import wait_until


class TestOnOnePeer(ExpertsSuite):
    @pytest.fixture
    def pack(self, pack_dir):
        return open_pack(pack_dir)

    @pytest.fixture
    def experts(self, cast):
        return cast.chatter([cast.whole]).swarm.experts


class TestSplitAndHedged(TestOnOnePeer):
    @pytest.fixture
    def experts(self, cast):
        return cast.chatter(cast.rogues, hedge_ms=0.001, spread=True).swarm.experts


def test_nothing_keeps_a_call_that_has_ended(cast, monkeypatch):
    calls, note = weakref.WeakSet(), Contact.note_call
    monkeypatch.setattr(Contact, "note_call", lambda *given: note(*given) or calls.add(given[1]))
    chatter = cast.chatter([cast.whole])
    assert chatter.reply().round_trips
    wait_until(lambda: not calls, "the calls to be freed", 20)


def test_a_chatter_makes_one_call_per_layer_and_reads_no_expert(cast, local_reply):
    chatter = cast.chatter([cast.whole])
    reply, layers = chatter.reply(), len(chatter.layout.layers)
    assert reply.logits_sha256 == local_reply.logits_sha256
    assert reply.round_trips == chatter.calls(cast.whole) == TOKENS * layers
    assert reply.rows_sent == (len(PROMPT) + TOKENS - 1) * layers
    assert reply.peer_compute_s > 0 < reply.round_trip_s
    mirror = chatter.swarm.pack.store
    assert reply.expert_bytes_fetched == 0
    assert not any(mirror.has(chatter.layout.extent(layer, 0)) for layer in chatter.layout.layers)


def test_all_of_a_layers_peers_are_called_at_once(cast):
    chatter = cast.chatter(cast.halves)
    before = [half.activations for half in cast.halves]
    for half in cast.halves:
        half.behave("stall")
    wait = chatter.swarm.experts.start(random_call(chatter.pack, rows=32))
    wait_until(lambda: [half.activations - 1 for half in cast.halves] == before)
    for half in cast.halves:
        half.behave("honest")
    assert wait().any()


def test_a_far_replica_is_not_used(cast):
    cast.whole.behave("far")
    chatter = cast.chatter(cast.rogues)
    chatter.reply()
    assert chatter.calls(cast.whole) == 0


def test_a_peer_that_is_quick_on_probes_alone_is_seldom_tried_again(cast, monkeypatch):
    chatter = cast.chatter([cast.whole])
    contact, call = chatter.contact(cast.whole), random_call(chatter.pack, rows=1)
    monkeypatch.setattr(Prober, "_is_due", lambda *_: False)
    wait_until(lambda: not contact.executor.dialling)
    cast.whole.behave("sluggish")
    began = time.monotonic()
    for _ in range(5):
        chatter.swarm.experts.start(call)()
    assert contact.probe_at > began + 15


@pytest.mark.parametrize("spread", [False, True])
def test_spreading_shares_calls_among_equal_replicas(cast, local_reply, spread):
    chatter = cast.chatter(cast.rogues, spread=spread)
    for rogue in cast.rogues:
        pin_speed(chatter.contact(rogue), 0.001)
    call = random_call(chatter.pack, rows=1)
    call.experts[:] = range(0, 2 * chatter.layout.top_k, 2)
    for _ in range(40):
        chatter.swarm.experts.start(call)()
    assert sum(chatter.calls(donor) > 0 for donor in (cast.whole, cast.even)) == 1 + spread


def test_a_surplus_replica_is_disconnected_until_it_is_needed(cast, local_reply, monkeypatch):
    monkeypatch.setattr("lumabri.swarm.peers.prober._CONNECTED_PER_EXPERT", 1)
    cast.whole.behave("far")
    chatter = cast.chatter(cast.rogues, wait=False)
    chatter.wait_for(cast.whole, status=Status.SPARE)
    wait_until(lambda: chatter.contact(cast.whole).executor.link is None)
    reply = chatter.reply(before_call=0, do=cast.odd.freeze)
    assert reply.logits_sha256 == local_reply.logits_sha256
    assert chatter.calls(cast.whole) > 0


def test_an_untrusted_peer_gets_nothing_by_hedge_audit_or_failover(cast, local_reply):
    before = cast.whole.activations
    chatter = cast.chatter(cast.halves, experts="auto", verify=100, hedge_ms=0.001)
    chatter.wait_for(cast.whole, status=Status.UNTRUSTED)
    reply = chatter.reply(before_call=2, do=lambda: cast.odd.behave("short"))
    assert reply.logits_sha256 == local_reply.logits_sha256
    assert reply.failovers > 0 == reply.hedges
    assert cast.whole.activations == before
    assert chatter.contact(cast.whole).executor.link is None


def test_local_calls_no_peer(cast, local_reply):
    chatter = cast.chatter(experts="local")
    reply = chatter.reply()
    assert (reply.logits_sha256, reply.round_trips) == (local_reply.logits_sha256, 0)
    assert reply.expert_bytes_fetched > 0
    assert {peer.path for peer in chatter.swarm.view().peers} == {None}


def test_an_unknown_mode_is_refused(cast):
    with pytest.raises(BadInput, match="auto, remote, local"):
        cast.chatter(experts="Remote!")


def test_four_chatters_on_one_executor_each_get_their_own_reply(cast):
    chatters = [cast.chatter([cast.whole]) for _ in range(4)]

    def logits(n):
        return chatters[n].model.logits([(7 * n + i) % 200 for i in range(150)]).tobytes()

    def reply(n):
        with chatters[n].model.complete([50 + n] * 9, max_new=24, temperature=0) as reply:
            reply.read()
            return logits(n), reply.summary().logits_sha256

    alone = list(map(reply, range(4)))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(reply, range(4))) == alone
    assert len(set(alone)) == 4


def test_closing_leaves_no_thread_behind(cast):
    cast.chatter(cast.rogues).close()  # gRPC starts some threads once, and keeps them
    before = set(threading.enumerate())
    chatter = cast.chatter(cast.rogues, verify=100, hedge_ms=0.001)
    chatter.reply()
    chatter.close()
    wait_until(lambda: set(threading.enumerate()) <= before, "threads to end")
