import itertools
import threading
from dataclasses import replace
from types import SimpleNamespace

import pytest

from lumabri.bitset import Bitset
from lumabri.errors import Unavailable
from lumabri.rpc.address import Address
from lumabri.rpc.status import Denied
from lumabri.swarm.coverage import Coverage, take_census
from lumabri.swarm.peers.known_peers import KnownPeers
from lumabri.swarm.peers.listing import Listing, Peer, read_peer
from lumabri.tracker import wire
from lumabri.tracker.holdings import Offer, Service
from lumabri.tracker.leases import Leases
from lumabri.v1 import tracker_pb2 as pb
from tests.support.nodes import FakeMaintainer, Nodes, holding, read, version
from tests.support.swarm import free_port, wait_until


@pytest.fixture
def nodes(tmp_path):
    before = set(threading.enumerate())
    with Nodes(tmp_path) as nodes:
        yield nodes
    wait_until(lambda: all(t.name[:3] == "rpc" for t in set(threading.enumerate()) - before))


def keys(directory):
    return {peer.key for peer in directory.peers("tiny")}


def test_it_follows_peers_as_they_join_change_and_leave(nodes):
    tracker = nodes.tracker()
    directory = nodes.directory(tracker)
    assert directory.peers("tiny") == ()
    peer = nodes.peer(tracker, role=(maintainer := FakeMaintainer()))
    listed = wait_until(
        lambda: (peers := directory.peers("tiny")) and peers[0].endpoints[1:] and peers
    )
    assert directory.versions() == (version(),)
    directory.refresh("tiny")
    assert directory.peers("tiny") is listed

    maintainer.held = [holding(held=[0])]
    maintainer.changed()
    wait_until(lambda: directory.peers("tiny")[0].files[0].held == Bitset([0]))
    peer.close()
    wait_until(lambda: not keys(directory))


def test_losing_one_of_two_trackers_is_harmless(nodes):
    first, second = nodes.tracker(), nodes.tracker()
    early = nodes.peer(first, second)
    assert keys(nodes.directory(first)) == keys(nodes.directory(second)) == {early.key}
    directory = nodes.directory(first, second)
    assert keys(directory) == {early.key}

    first.close()
    donor = FakeMaintainer(holding(held=(), quota_bytes=4 << 20))
    late = nodes.peer(first, second, role=donor)
    wait_until(lambda: keys(directory) == {early.key, late.key})
    wait_until(lambda: any(donor.shares))
    assert list(directory.refresh("tiny")) == [first.tracker]
    assert read(nodes.connect(nodes.directory(first, second), late), 3) == b"xxx"


def test_a_restarted_tracker_refills_and_no_peer_goes_missing_meanwhile(nodes, tmp_path):
    same = {"port": free_port(), "home": tmp_path / "tracker"}
    tracker = nodes.tracker(**same)
    peer, directory = nodes.peer(tracker), nodes.directory(tracker)
    assert keys(directory) == {peer.key}
    tracker.close()
    with pytest.raises(Unavailable, match="tracker at"):
        directory.versions("tiny")
    assert keys(directory) == {peer.key}

    fresh = nodes.directory(nodes.tracker(**same))

    def refilled():
        assert keys(directory) == {peer.key}
        return keys(fresh) and not directory.refresh("tiny")

    wait_until(refilled)


def test_a_wrong_token_is_not_reported_as_a_missing_swarm(nodes):
    private, dead = nodes.tracker(token="right"), nodes.tracker()
    dead.close()
    with pytest.raises(Denied, match="wrong token"):
        nodes.directory(dead, private, token="wrong").versions()
    with pytest.raises(Denied, match="needs a token"):
        nodes.peer(dead, private)


@pytest.mark.parametrize(
    ("host", "dialled"),
    [("", "8.8.8.8"), ("9.9.9.9", "9.9.9.9"), ("10.0.0.5", None), ("127.0.0.1", None), ("a", None)],
)
def test_a_public_tracker_cannot_steer_us_home(host, dialled):
    """On the parser alone: nothing is dialled."""
    offer = wire.offer_to_wire(Offer(host, {Service.MAINTAINER: 22}))
    peer = read_peer(pb.Peer(key=bytes(32), offer=offer), Address("origin", 1), "8.8.8.8")
    assert [endpoint.address for endpoint in peer.endpoints] == [Address(dialled, 22)] * bool(
        dialled
    )


def test_census_counts_replicas_and_passes_over_a_misstated_size():
    claims = [holding(held=[0, 1]), holding(held=[1, 2]), replace(holding(), piece_count=99)]
    peers = [Peer(bytes([n]) * 32, (), (claim,), ()) for n, claim in enumerate(claims)]
    assert take_census(version(), peers).pieces == Coverage(total=4, held=3, replicated=1)
    assert take_census(version(serial=2), peers).peers == []


def test_a_forged_version_is_left_out_with_one_warning(nodes, monkeypatch, caplog):
    forged = replace(version(), serial=2)
    monkeypatch.setattr(Leases, "versions", lambda _: [forged, version(), forged])
    assert nodes.directory(nodes.tracker()).versions() == (version(),)
    assert caplog.text.count("wrong signature") == 1


def test_a_donor_that_is_loading_waits_out_a_restart_of_its_tracker(nodes, tmp_path):
    same = {"port": free_port(), "home": tmp_path / "tracker"}
    tracker, polls = nodes.tracker(**same), itertools.count()

    class Slow(FakeMaintainer):
        def ready(self):
            if (poll := next(polls)) == 0:
                tracker.close()
            elif poll == 3:
                nodes.tracker(**same)
            return True

    peer = nodes.peer(tracker, role=Slow())
    assert keys(nodes.directory(tracker)) == {peer.key}


def test_the_list_of_all_models_is_asked_for_only_on_demand(nodes, monkeypatch):
    asked, locate = [], Listing._locate
    monkeypatch.setattr(Listing, "_locate", lambda self: asked.append(self._name) or locate(self))
    directory = nodes.directory(tracker := nodes.tracker())
    assert directory.versions() == directory.peers("tiny") == ()
    wait_until(lambda: asked.count("tiny") > 2)
    assert asked.count("") == 1
    nodes.peer(tracker)
    assert directory.versions() == (version(),)


def test_a_tracker_that_claims_to_restart_at_every_reply_cannot_pile_up_peers(nodes, monkeypatch):
    monkeypatch.setattr("lumabri.swarm.peers.listing.MAX_PEERS", 2)
    monkeypatch.setattr("lumabri.routine.Routine.start", lambda *_: None)
    tracker = SimpleNamespace(address=Address("origin", 1))
    known = KnownPeers(nodes.settings().home, tracker.address, "tiny")
    listing = Listing(tracker, "tiny", threading.Condition(), known)
    for n in range(1, 10):
        listing._read(pb.LocateReply(refilling=n, peers=[pb.Peer(key=n.to_bytes(32))]), "127.0.0.1")
    assert [int.from_bytes(peer.key) for peer in listing.peers] == [7, 8, 9]
