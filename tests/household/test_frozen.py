"""No frozen server is waited for twice."""

import threading

import pytest

from lumabri.errors import Unavailable
from lumabri.rpc.dialer import Dialer
from lumabri.store.source import Extent
from lumabri.tracker.holdings import Service
from tests.support.maintainers import Market
from tests.support.swarm import wait_until


def test_a_maintainer_that_was_mute_is_dialled_again_but_not_awaited(
    tmp_path, pack_dir, monkeypatch
):
    thawed, dials = threading.Event(), []
    with Market(tmp_path) as market:
        market.publish(pack_dir)
        mirror = market.open()
        table, wanted = mirror.table, Extent("pack.json", 0, 1)
        [contact], connect = table.contacts.values(), table.connect

        def frozen(*arguments):
            dials.append(arguments)
            if len(dials) == 1:
                raise Unavailable("no answer")
            thawed.wait()
            connect(*arguments)

        market.callback(thawed.set)
        monkeypatch.setattr("lumabri.swarm.weights.maintainers.CALL_PATIENCE_S", 0)
        monkeypatch.setattr(table, "connect", frozen)
        contact.hang_up()
        for count in (1, 2):
            with pytest.raises(Unavailable, match=r"no answer.*`lumabri pull`"):
                mirror.read(wanted)
            wait_until(lambda: len(dials) == count)  # noqa: B023
        thawed.set()
        wait_until(lambda: contact.maintainer.link)
        assert mirror.read(wanted) == b"{"


def test_the_relay_of_a_lost_tracker_is_not_tried(nodes, monkeypatch):
    tracker = nodes.tracker()
    node, directory = nodes.peer(tracker), nodes.directory(tracker)
    wait_until(lambda: any(end.relayed for end in directory.peers("tiny")[0].endpoints))
    [peer] = directory.peers("tiny")
    tracker.close()
    node.close()
    wait_until(lambda: directory.outage("tiny"))
    monkeypatch.setattr(Dialer, "relayed", lambda *_: pytest.fail("the relay was dialled"))
    with pytest.raises(Unavailable):
        directory.connect(peer, Service.MAINTAINER)
