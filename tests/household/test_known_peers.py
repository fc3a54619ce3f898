"""A home remembers its peers, and believes them no further than their tracker."""

import json

import pytest

from lumabri.errors import BadInput, Unavailable
from lumabri.rpc.address import Address
from lumabri.swarm.peers.known_peers import KnownPeers
from lumabri.swarm.weights.versions import Trust, list_models
from lumabri.trust.ledger import Ledger
from lumabri.v1 import tracker_pb2 as pb
from tests.support.nodes import read, version


@pytest.fixture
def visited(nodes, tmp_path):
    """A home that has seen a peer at a tracker, which is now off."""
    tracker, home = nodes.tracker(), tmp_path / "home"
    peer = nodes.peer(tracker)
    with nodes.directory(tracker, home=home) as directory:
        assert len(directory.peers("tiny")) == 1
    tracker.close()
    [path] = (home / "known_peers").iterdir()
    return tracker, peer, home, path


def test_a_new_process_reaches_them_with_the_tracker_off(nodes, visited):
    tracker, peer, home, path = visited
    directory = nodes.directory(tracker, home=home)
    with pytest.raises(Unavailable):
        directory.versions()
    assert read(nodes.connect(directory, peer), 3) == b"xxx"
    assert not any(end.relayed for end in directory.peers("tiny")[0].endpoints)
    assert (directory.silences("tiny"), directory.peers("another")) == ([0], ())
    assert (json.loads(path.read_text())["format"], path.stat().st_mode & 0o077) == (1, 0)


def test_they_are_not_used_when_the_tracker_has_another_key(nodes, visited):
    tracker, _, home, _ = visited
    nodes.tracker(port=tracker.tracker.port)
    assert nodes.directory(tracker, home=home).peers("tiny") == ()


def test_the_models_that_were_used_are_listed_with_the_tracker_off(nodes, visited):
    tracker, _, home, _ = visited
    directory = nodes.directory(tracker, home=home)
    with pytest.raises(Unavailable):
        list_models(directory)
    for name in ("tiny", "other"):
        Trust(directory, directory.settings).accept(version(name=name))
    assert list_models(directory) == ["other", "tiny"]


def test_a_damaged_or_newer_file_is_passed_over(tmp_path, caplog):
    known = KnownPeers(tmp_path, Address("origin", 1), "tiny")
    entries = [pb.Peer(key=b"a")]
    for text in ("", "[]", '{"format": 2}', '{"format": 1, "tracker_ip": "", "peers": ["/w=="]}'):
        known.record("10.0.0.1", entries, is_whole=True)
        assert known.read().entries == entries
        known.path.write_text(text)
        assert known.read().entries == []
    assert caplog.text.count("cannot be read") == 1


def test_a_tracker_that_is_refilling_adds_to_them_and_a_settled_one_replaces_them(tmp_path):
    known = KnownPeers(tmp_path, Address("origin", 1), "tiny")
    first, second = pb.Peer(key=b"a"), pb.Peer(key=b"b")
    known.record("10.0.0.1", [first], is_whole=True)
    known.record("10.0.0.1", [second], is_whole=False)
    assert known.read().entries == [second, first]
    known.record("10.0.0.1", [first], is_whole=True)
    assert known.read().entries == [first]


@pytest.mark.parametrize(
    "damage", [lambda line: line[:40], lambda line: line.replace(" 1 ", " 2 ")]
)
def test_a_damaged_accepted_versions_has_its_own_remedy(tmp_path, damage):
    ledger = Ledger(tmp_path / "accepted_versions")
    ledger.path.write_text(damage(version().line()))
    with pytest.raises(BadInput, match=r"accepted_versions, line 1: .* so delete it") as error:
        ledger.record(version())
    assert "lumabri sign" not in str(error.value)
    ledger.path.write_text("")
    ledger.record(version())
    assert ledger.versions() == [version()]
