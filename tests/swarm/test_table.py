"""What a chatter keeps of peers that have left, and of a model that it has closed."""

import gc
import itertools
import weakref
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import psutil
import pytest

from lumabri import kernels, limits
from lumabri.bitset import Bitset
from lumabri.errors import Unavailable
from lumabri.settings import Settings
from lumabri.swarm.peers.listing import Peer
from lumabri.swarm.peers.replica import Status
from lumabri.swarm.peers.table import ReplicaTable
from lumabri.swarm.snapshot import snapshot
from lumabri.swarm.spans.plan import Leg
from lumabri.swarm.spans.survey import Survey
from lumabri.tracker.holdings import ExpertHolding
from lumabri.v1.expert_pb2 import ExecRequest
from tests.support.models import open_pack
from tests.support.nodes import version
from tests.support.swarm import wait_until

CROWD = 300


@pytest.fixture
def churn(pack_dir, tmp_path):
    """`churn()` lists a new crowd in place of the last, and returns its ids."""
    kernels.configure(None, 1)
    pack, numbers = open_pack(pack_dir), itertools.count()
    holding = ExpertHolding(
        replace(version(), root=pack.store.root), Bitset([0]), pack.experts.count, Bitset([0])
    )

    def churn(keys=None):
        keys = keys or [next(numbers).to_bytes(32) for _ in range(CROWD)]
        listed = tuple(Peer(key, (), (), (holding,)) for key in keys)
        directory.peers = lambda name: listed
        churn.table._survey()
        return [key.hex() for key in keys]

    directory = SimpleNamespace(peers=None)
    churn.pack, churn.table = pack, ReplicaTable(directory, "tiny", pack, Settings(tmp_path))
    churn.table._wants_spans = False
    with closing(churn.table):
        yield churn


def test_ever_new_keys_do_not_pile_up(churn):
    table, survey = churn.table, Survey(churn.pack, churn.table, "remote", 0, always=False)
    for _ in range(4):
        for peer in churn():
            survey.shun(peer)
            survey.record(Leg(range(1), peer), 1)
    survey.terrain()
    kept = {
        len(known) for known in (table.replicas, table.numbers, survey._shunned, survey._speeds)
    }
    assert max(kept) < 2 * CROWD
    assert kept == {CROWD + limits.MAX_DEPARTED_PEERS}
    assert [peer.number for peer in snapshot("tiny", table, ()).peers] == [*range(901, 1201)]


def test_peers_that_answer_or_run_a_span_outlast_the_crowd(churn):
    table = churn.table
    answering, spanning = (table.replicas[peer] for peer in churn()[:2])
    answering.status, answering.probe_at = Status.READY, float("inf")
    spanning.spans.add(object())
    churn(), churn()
    assert {answering, spanning} <= set(table.replicas.values())


def test_a_call_or_an_audit_may_outlive_the_memory_of_its_peer(churn):
    table, peer = churn.table, churn()[0]
    churn(), churn()
    assert peer not in table.replicas
    assert isinstance(table.replicas[peer].send(ExecRequest()).exception(), Unavailable)
    assert peer in table.ban(peer)
    churn([bytes.fromhex(peer)])
    assert table.replicas[peer].status is Status.BANNED


def test_a_replica_does_not_keep_its_last_call(churn):
    peer = churn()[0]
    ride = weakref.ref(churn.table.replicas[peer].send(ExecRequest()))
    gc.collect()
    assert not ride()


@pytest.mark.parametrize("spans", ["never", "always"])
def test_a_closed_model_is_freed_without_the_collector(holders, tmp_path, spans):
    holder, home, process = holders.holder(), tmp_path / "chatter", psutil.Process()
    gc.disable()
    try:
        chatter = holders.chatter(holder, spans=spans, home=home)
        chatter.reply()
        mirror = chatter.pack.store
        large = [weakref.ref(thing) for thing in (chatter.pack, mirror, mirror._upstream)]
        holders.close()
        del chatter, mirror
        wait_until(lambda: not any(thing() for thing in large), "its objects to go", 10)
        files = (file.path for file in (*process.open_files(), *process.memory_maps()))
        assert not [path for path in files if path.startswith(str(home))]
    finally:
        gc.enable()
