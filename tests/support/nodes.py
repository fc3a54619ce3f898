"""Nodes in the test's own process, with a role that serves a few bytes and no real model."""

import itertools
import threading
from contextlib import ExitStack, closing

import pytest

from lumabri.bitset import Bitset
from lumabri.peer.node import Node
from lumabri.rpc.dialer import Dialer
from lumabri.rpc.invitation import Invitation
from lumabri.settings import Settings
from lumabri.swarm.peers.directory import Directory
from lumabri.tracker import registration, wire
from lumabri.tracker.holdings import FileHolding, Service
from lumabri.trust.keys import SecretKey
from lumabri.trust.version import Version
from lumabri.v1 import maintainer_pb2, maintainer_pb2_grpc, tracker_pb2, tracker_pb2_grpc

OPERATOR = SecretKey.generate()


def version(name="tiny", serial=1, key=OPERATOR):
    return Version.sign(key, name, bytes([serial % 256]) * 32, serial)


def holding(name="tiny", held=range(4), **fields):
    return FileHolding(
        version(name), piece_count=4, piece_bytes=1 << 20, held=Bitset(held), **fields
    )


class FakeMaintainer(maintainer_pb2_grpc.MaintainerServicer):
    """A maintainer whose every range is the letter x. Reading the file "wait" never ends."""

    service = Service.MAINTAINER

    def __init__(self, *holdings):
        self.held, self.shares = list(holdings) or [holding()], []

    def ReadRange(self, request, context):
        for offset in range(0, request.size, 1 << 20):
            yield maintainer_pb2.Chunk(data=b"x" * min(1 << 20, request.size - offset))
        if request.file == "wait" and context.add_callback((ended := threading.Event()).set):
            ended.wait()

    def attach(self, server):
        maintainer_pb2_grpc.add_MaintainerServicer_to_server(self, server)

    def start(self, changed):
        self.changed = changed

    def holdings(self):
        return self.held

    def assign(self, root, share, slices):
        self.shares.append(share)

    def ready(self):
        return True

    def close(self):
        pass


def read_range(link, size, file=""):
    request = maintainer_pb2.ReadRangeRequest(file=file, size=size)
    return maintainer_pb2_grpc.MaintainerStub(link.channel).ReadRange(request, timeout=120)


def read(link, size):
    return b"".join(chunk.data for chunk in read_range(link, size))


def signed(link, identity, offer):
    """A registration that the tracker at `link` will accept once. `offer` may be raw bytes."""
    first = tracker_pb2.RegisterRequest(peer_key=identity.public)
    nonce = tracker_pb2_grpc.TrackerStub(link.channel).Register(first).nonce
    body = offer if isinstance(offer, bytes) else wire.offer_to_wire(offer).SerializeToString()
    return registration.sign(identity, nonce, link.key, body)


def register(link, identity, offer):
    return tracker_pb2_grpc.TrackerStub(link.channel).Register(signed(link, identity, offer))


class Nodes(ExitStack):
    """Closes all that it makes. Keyword arguments that are not a `Node`'s are settings."""

    def __init__(self, folder):
        super().__init__()
        self._homes = (folder / f"node{number}" for number in itertools.count())

    def settings(self, *trackers, home=None, **fields):
        named = (str(getattr(tracker, "tracker", tracker)) for tracker in trackers)
        return Settings(home or next(self._homes), tracker=",".join(named) or None, **fields)

    def tracker(self, port=0, listen="127.0.0.1", **fields):
        fields = {"publishers": "anyone"} | fields
        node = Node(self.settings(**fields), (), listen=listen, port=port, host_tracker=True)
        return self.enter_context(node)

    def peer(self, *trackers, role=None, port=0, advertise=None, listen="127.0.0.1", **fields):
        settings, role = self.settings(*trackers, **fields), role or FakeMaintainer()
        node = Node(settings, [role.service], listen=listen, port=port, advertise=advertise)
        self.enter_context(node).serve([role])
        return node

    def directory(self, *trackers, **fields):
        return self.enter_context(Directory(self.settings(*trackers, **fields)))

    def link(self, tracker, **fields):
        link = Dialer(self.settings(**fields)).tracker(Invitation(tracker.tracker))
        return self.enter_context(closing(link))

    def connect(self, directory, node):
        [peer] = (peer for peer in directory.peers("tiny") if peer.key == node.key)
        return self.enter_context(closing(directory.connect(peer, Service.MAINTAINER)))


@pytest.fixture
def nodes(tmp_path):
    with Nodes(tmp_path) as nodes:
        yield nodes


@pytest.fixture
def long_leases(monkeypatch):
    """For peers that register by hand, and only once, on a machine that may be slow."""
    monkeypatch.setattr("lumabri.tracker.service.HEARTBEAT_S", 100)
