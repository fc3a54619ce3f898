"""The names that machines give themselves, which only a private swarm sees."""

import pytest

from lumabri.errors import BadInput
from lumabri.settings import Settings
from lumabri.tracker import wire
from lumabri.tracker.holdings import Offer
from lumabri.trust.keys import SecretKey
from lumabri.v1 import tracker_pb2
from tests.support.nodes import holding, register

NOT_NAMES = ["a\x1b[2J", "two\nlines", "\u202edesk", "a\u200bb", "x" * 33, "3", " desk"]


def test_a_private_swarm_sees_a_name(nodes):
    tracker = nodes.tracker(token="t")
    nodes.peer(tracker, token="t", machine_name="Zoë's laptop")
    [peer] = nodes.directory(tracker, token="t").peers("tiny")
    assert peer.machine_name == "Zoë's laptop"


def test_an_open_swarm_is_told_no_name_and_lists_none(nodes, long_leases, monkeypatch):
    tracker, sent, to_wire = nodes.tracker(), [], wire.offer_to_wire
    monkeypatch.setattr(wire, "offer_to_wire", lambda offer: sent.append(offer) or to_wire(offer))
    nodes.peer(tracker, machine_name="desk")
    assert {offer.machine_name for offer in sent} == {""}

    insisting = Offer(files=(holding(),), machine_name="desk")
    register(nodes.link(tracker), SecretKey.generate(), insisting)
    assert [peer.machine_name for peer in nodes.directory(tracker).peers("tiny")] == ["", ""]


@pytest.mark.parametrize("text", NOT_NAMES)
def test_what_is_no_name_is_refused_from_a_user_and_dropped_from_a_peer(text):
    with pytest.raises(BadInput, match="printable"):
        Settings.load(machine_name=text)
    assert wire.offer_from_wire(tracker_pb2.Offer(machine_name=text)).machine_name == ""
