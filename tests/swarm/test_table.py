"""What a chatter keeps of peers that have left, and of a model that it has closed."""

import gc
import itertools
import weakref
from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import psutil
import pytest

from lumabri import limits
from lumabri.bitset import Bitset
from lumabri.settings import Settings
from lumabri.swarm.peers.backoff import Fault
from lumabri.swarm.peers.bans import Bans
from lumabri.swarm.peers.contact import Status
from lumabri.swarm.peers.listing import Peer
from lumabri.swarm.peers.table import PeerTable
from lumabri.tracker.holdings import ExpertHolding, Service
from tests.support.nodes import version
from tests.support.swarm import wait_until

CROWD = 300


@pytest.fixture
def churn(tmp_path):
    """`churn()` lists a new crowd in place of the last, and returns its contacts."""
    numbers, holding = itertools.count(), ExpertHolding(version(), Bitset([0]), 8, Bitset([0]))

    def churn(keys=None):
        keys = keys or [next(numbers).to_bytes(32) for _ in range(CROWD)]
        listed = tuple(Peer(key, (), (), (holding,)) for key in keys)
        directory.peers = lambda name: listed
        churn.table.refresh()
        churn.table.drop_silent()
        return [churn.table.contacts[key.hex()] for key in keys]

    link = SimpleNamespace(close=lambda: None)
    settings = Settings(tmp_path, tracker="127.0.0.1:1", trusted_peers="anyone")
    directory = SimpleNamespace(settings=settings, connect=lambda peer, service: link)
    directory.bans = Bans(tmp_path)
    churn.table = PeerTable(directory, version())
    with closing(churn.table):
        yield churn


def test_ever_new_keys_do_not_pile_up(churn):
    for _ in range(4):
        churn()
    assert len(churn.table.contacts) == CROWD + limits.MAX_DEPARTED_PEERS
    assert [contact.number for contact, _ in churn.table.offers(0)] == [*range(901, 1201)]


def test_peers_that_answer_or_run_a_span_outlast_the_crowd(churn):
    answering, spanning, *_ = churn()
    churn.table.connect(answering, Service.EXECUTOR)
    answering.probed = True
    spanning.executor.users.add(object())
    churn(), churn()
    assert {answering, spanning} <= set(churn.table.contacts.values())
    assert answering in dict(churn.table.offers(0))


def test_a_ban_holds_even_if_the_peer_was_forgotten(churn):
    liar = churn()[0]
    churn(), churn()
    assert liar.id not in churn.table.contacts
    liar.ban(Service.EXECUTOR)
    assert churn([liar.key])[0].status is Status.BANNED


def test_a_ban_that_lands_during_a_probe_holds(churn):
    [liar] = churn([bytes(32)])
    liar.experts_backoff.fail(Fault.DOWN, "gone")
    liar.ban(Service.EXECUTOR)
    churn.table.connect(liar, Service.EXECUTOR)
    liar.probed, liar.experts_backoff.fault = True, None
    assert (liar.status, liar.executor.link) == (Status.BANNED, None)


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


@pytest.mark.parametrize(
    ("one", "other", "are_apart"),
    [
        ({"a": 1}, {"a": 2}, True),
        ({"a": 1}, {"a": 1}, False),
        ({"a": 1}, {"b": 2}, False),
        ({"a": 1, "b": 3}, {"a": 2, "b": 3}, False),
    ],
    ids=["two addresses", "one address", "two trackers", "one address at one of two"],
)
def test_only_one_trackers_tags_can_show_that_two_peers_are_apart(churn, one, other, are_apart):
    first, second = contacts = churn([bytes(32), bytes([1] * 32)])
    for contact, tags in zip(contacts, (one, other), strict=True):
        contact.listing = replace(contact.listing, sites=tuple(tags.items()))
    assert first.is_apart_from(second) == second.is_apart_from(first) == are_apart
