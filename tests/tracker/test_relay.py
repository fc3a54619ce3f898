import errno
import math
import queue
import socket
import threading
import time
from types import SimpleNamespace

import grpc
import pytest

from lumabri import limits
from lumabri.errors import BadInput, Unavailable
from lumabri.rpc import sources
from lumabri.rpc.address import Address
from lumabri.rpc.status import Denied, Overloaded, calling
from lumabri.tracker import relay, service
from lumabri.tracker.holdings import Offer, Service
from lumabri.trust.keys import SecretKey
from lumabri.v1.relay_pb2 import Frame, ListenRequest, Target
from lumabri.v1.relay_pb2_grpc import RelayStub
from tests.support.nodes import holding, read, read_range, register
from tests.support.recorder import Recorder
from tests.support.swarm import free_port, wait_until

pytestmark = pytest.mark.usefixtures("long_leases")


def hidden_peer(nodes, *trackers, **fields):
    """It advertises a port that the test holds, and on which nothing listens."""
    closed = nodes.enter_context(socket.socket())
    closed.bind(("127.0.0.1", 0))
    advertise = Address("127.0.0.1", closed.getsockname()[1] - Service.MAINTAINER)
    return nodes.peer(*trackers, port=free_port(), advertise=advertise, **fields)


class Ends:
    """A listening peer and its callers, driven frame by frame."""

    def __init__(self, nodes):
        self._nodes, self.tracker, self.peer = nodes, nodes.tracker(), SecretKey.generate()
        link = nodes.link(self.tracker)
        self.stub = RelayStub(link.channel)
        self.ticket = register(link, self.peer, Offer(files=(holding(),))).relay_ticket
        self.knocks = self.stub.Listen(ListenRequest(peer_key=self.peer.public, ticket=self.ticket))
        next(self.knocks)

    def caller(self):
        return RelayStub(self._nodes.link(self.tracker).channel)

    def open(self, method, **first):
        outbox = queue.SimpleQueue()
        outbox.put(Frame(**first))
        self._nodes.callback(outbox.put, None)
        inbox = method(iter(outbox.get, None), timeout=120)
        self._nodes.callback(inbox.cancel)
        return outbox, inbox

    def dial(self, stub):
        return self.open(stub.Dial, target=Target(peer_key=self.peer.public, service=1))

    def accept(self):
        return self.open(self.stub.Accept, tunnel=next(self.knocks).tunnel)


def test_a_caller_that_is_out_of_descriptors_can_try_again(nodes, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EMFILE, "Too many open files")

    tracker = nodes.tracker()
    hidden, directory = hidden_peer(nodes, tracker), nodes.directory(tracker)
    with monkeypatch.context() as patch:
        patch.setattr(socket, "create_server", refuse)
        with pytest.raises(Unavailable, match="too many open files"):
            nodes.connect(directory, hidden)
    assert nodes.connect(directory, hidden).relayed


def test_direct_is_preferred_and_the_relay_is_the_fallback(nodes):
    tracker = nodes.tracker(token="t")
    reachable, hidden = nodes.peer(tracker, token="t"), hidden_peer(nodes, tracker, token="t")
    directory = nodes.directory(tracker, token="t")
    assert not nodes.connect(directory, reachable).relayed
    link = nodes.connect(directory, hidden)
    assert link.relayed
    assert read(link, 20 << 20) == b"x" * (20 << 20)


def test_closed_tunnels_leave_no_thread(nodes):
    tracker = nodes.tracker()
    peer, directory = hidden_peer(nodes, tracker), nodes.directory(tracker)
    directory.peers("tiny")

    def threads():
        return {t for t in threading.enumerate() if not t.name.startswith("rpc")}

    before = threads()
    for _ in range(3):
        link = nodes.connect(directory, peer)
        next(stream := read_range(link, 1, "wait"))
        link.close()
        assert stream.code() == grpc.StatusCode.CANCELLED
    wait_until(lambda: len(threads()) <= len(before))


def test_a_relayed_link_outlives_a_restart_of_the_tracker(nodes, tmp_path, monkeypatch):
    monkeypatch.setattr(service, "HEARTBEAT_S", 2)
    same = {"port": free_port(), "home": tmp_path / "tracker"}
    tracker = nodes.tracker(**same)
    peer, directory = hidden_peer(nodes, tracker), nodes.directory(tracker)
    link = nodes.connect(directory, peer)
    tracker.close()
    nodes.tracker(**same)

    def works():
        try:
            return read(link, 3) == b"xxx"
        except grpc.RpcError:
            return False

    wait_until(works)


def test_nobody_listens_or_answers_in_anothers_name(nodes):
    ends = Ends(nodes)
    with pytest.raises(Denied), calling("relay"):
        next(ends.stub.Listen(ListenRequest(peer_key=bytes(32), ticket=ends.ticket)))
    with pytest.raises(BadInput, match="no caller waits"), calling("relay"):
        next(ends.open(ends.stub.Accept, tunnel=bytes(16))[1])
    with pytest.raises(BadInput, match="first frame"), calling("relay"):
        next(ends.open(ends.stub.Dial, data=b"x")[1])
    with pytest.raises(Unavailable, match="not connected"), calling("relay"):
        next(ends.open(ends.stub.Dial, target=Target(peer_key=bytes(32)))[1])


def test_a_lease_that_expires_ends_the_knocks_but_not_the_tunnels(nodes, monkeypatch):
    ends = Ends(nodes)
    (outbox, _), (_, far) = ends.dial(ends.caller()), ends.accept()
    outbox.put(Frame(data=b"hello"))
    assert next(far).data == b"hello"
    monkeypatch.setattr(service, "MAX_GAP_S", math.inf)
    monkeypatch.setattr(service, "time", SimpleNamespace(monotonic=lambda: time.monotonic() + 1e6))
    assert list(ends.knocks) == []
    outbox.put(Frame(data=b"still here"))
    assert next(far).data == b"still here"


def test_heartbeats_do_not_share_a_connection_with_tunnels(nodes):
    tracker = nodes.tracker()
    uplink = nodes.enter_context(Recorder(tracker.tracker.port))
    peer = hidden_peer(nodes, uplink.address)
    earlier = uplink.streams[:]
    read(nodes.connect(nodes.directory(tracker), peer), 4 << 20)
    assert sum(map(len, earlier)) < 1 << 20 < sum(map(len, uplink.streams))


def test_a_silent_peer_is_reported(nodes, monkeypatch):
    monkeypatch.setattr(relay, "_ANSWER_TIMEOUT_S", 0.05)
    ends = Ends(nodes)
    with pytest.raises(Unavailable, match="does not answer"), calling("relay"):
        next(ends.dial(ends.caller())[1])


def test_tunnels_per_source(nodes, monkeypatch):
    monkeypatch.setattr(limits, "MAX_TUNNELS_PER_SOURCE", 1)
    ends = Ends(nodes)
    greedy = ends.caller()
    held = ends.dial(greedy), ends.accept()
    with pytest.raises(Overloaded, match="1 tunnels"), calling("relay"):
        next(ends.dial(greedy)[1])
    for (outbox, _), (_, inbox) in (held, (ends.dial(ends.caller()), ends.accept())):
        outbox.put(Frame(data=b"hello"))
        assert next(inbox).data == b"hello"


@pytest.mark.parametrize("sender", [0, 1])
def test_an_oversized_frame_ends_the_tunnel(nodes, sender):
    ends = Ends(nodes)
    both = ends.dial(ends.caller()), ends.accept()
    (outbox, sending), (_, inbox) = both[sender], both[1 - sender]
    outbox.put(Frame(data=bytes(limits.MAX_FRAME_BYTES + 1)))
    with pytest.raises(BadInput, match="a frame is over"), calling("relay"):
        next(inbox)
    assert sending.code() != grpc.StatusCode.DEADLINE_EXCEEDED


def test_bandwidth_is_paced_for_each_source_alone(nodes, monkeypatch):
    class Clock:
        now_s = 0.0

        def monotonic(self):
            return self.now_s

        def sleep(self, seconds):
            self.now_s += seconds

    monkeypatch.setattr(sources, "time", clock := Clock())
    monkeypatch.setattr(limits, "MAX_RELAY_BYTES_PER_S", 1000)
    ends = Ends(nodes)
    for size, elapsed_s in ((5000, 4), (1000, 4)):
        (outbox, _), (_, inbox) = ends.dial(ends.caller()), ends.accept()
        outbox.put(Frame(data=bytes(size)))
        assert (len(next(inbox).data), clock.now_s) == (size, elapsed_s)


def test_a_relayed_caller_cannot_take_all_of_a_peers_streams(nodes, monkeypatch):
    monkeypatch.setattr(relay, "source_of", lambda _: "one household")
    tracker = nodes.tracker()
    peer, greedy = hidden_peer(nodes, tracker), nodes.directory(tracker)
    link = nodes.connect(greedy, peer)
    streams = [read_range(link, 1, "wait") for _ in range(limits.MAX_STREAMS_PER_SOURCE)]
    assert all(next(stream).data for stream in streams)
    with pytest.raises(Unavailable, match="256 calls"):
        nodes.connect(greedy, peer)
    monkeypatch.setattr(relay, "source_of", lambda _: "another")
    assert read(nodes.connect(nodes.directory(tracker), peer), 3) == b"xxx"
