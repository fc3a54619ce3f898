"""Every method that a real origin serves, called without the token and past each limit.

The methods come from the servers' own reflection, so a new one is covered when it is added.
"""

import re
import threading
from contextlib import closing, contextmanager

import grpc
import pytest
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_health.v1.health_pb2 import HealthCheckRequest
from grpc_health.v1.health_pb2_grpc import HealthStub
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from lumabri import limits
from lumabri.rpc import tls
from lumabri.rpc.access import PROOF_HEADER, token_proof
from lumabri.rpc.address import Address
from lumabri.rpc.dialer import Dialer
from lumabri.rpc.invitation import Invitation
from lumabri.rpc.server import Capacity, Server
from lumabri.rpc.status import Overloaded, calling
from lumabri.settings import Settings
from lumabri.tracker.holdings import Offer
from lumabri.trust.keys import SecretKey
from lumabri.v1.relay_pb2 import Target
from tests.support.manual import REPOSITORY
from tests.support.nodes import register
from tests.support.swarm import Swarm, wait_until

TOKEN = "open sesame"
PORTS = ("tracker", "maintainer", "executor")
ACCEPT = "/lumabri.v1.Relay/Accept"
each_port = pytest.mark.parametrize("port", PORTS)


@pytest.fixture(scope="module")
def origin(tmp_path_factory, pack_dir):
    with Swarm(tmp_path_factory.mktemp("swarm")) as swarm:
        yield swarm.serve("--model", pack_dir, env={"LUMABRI_TOKEN": TOKEN})


def member(origin, port):
    dialer = Dialer(Settings(origin.home, token=TOKEN))
    target = Target(peer_key=origin.key, service=1)
    return closing(dialer.direct(Address("127.0.0.1", origin.port(port)), target, 60))


def methods(origin, port):
    with member(origin, port) as link:
        database = ProtoReflectionDescriptorDatabase(link.channel)
        services = list(map(DescriptorPool(database).FindServiceByName, database.get_services()))
    assert {"Health", "ServerReflection"} < {service.name for service in services}
    return [f"/{s.full_name}/{method.name}" for s in services for method in s.methods]


def outcome(channel, method, request=b"", metadata=()):
    call = channel.unary_stream(method)(request, metadata=metadata, timeout=60)
    with pytest.raises(grpc.RpcError):
        next(call)
    return call.code().name, call.details()


@contextmanager
def open_streams(channel, count):
    streams = [HealthStub(channel).Watch(HealthCheckRequest()) for _ in range(count)]
    assert all(next(stream).status for stream in streams)
    yield
    for stream in streams:
        stream.cancel()


def is_healthy(link):
    try:
        return HealthStub(link.channel).Check(HealthCheckRequest(), timeout=60).status == 1
    except grpc.RpcError:
        return False


def test_the_methods_tried_here_are_all_that_the_protos_declare(origin):
    declared = [
        f"/lumabri.v1.{service}/{method}"
        for proto in (REPOSITORY / "protos/lumabri/v1").glob("*.proto")
        for service, body in re.findall(r"^service (\w+) (.*?)^}", proto.read_text(), re.M | re.S)
        for method in re.findall(r"^ *rpc (\w+)", body, re.M)
    ]
    served = [method for port in PORTS for method in methods(origin, port) if "lumabri" in method]
    # Pairing has a port of its own, which tests/pairing tries.
    assert set(served) == set(declared) - {"/lumabri.v1.Pairing/Pair"}


@each_port
def test_every_method_needs_the_token(origin, port):
    proofs = {
        None: "needs a token",
        TOKEN: "wrong token",
        token_proof(Settings(origin.home, token="guess"), origin.key): "wrong token",
        token_proof(Settings(origin.home, token=TOKEN), b"another peer".ljust(32)): "wrong token",
    }
    with grpc.secure_channel(
        f"127.0.0.1:{origin.port(port)}",
        grpc.ssl_channel_credentials(tls.authority_pem(origin.key)),
        [("grpc.ssl_target_name_override", tls.SERVER_NAME), ("grpc.enable_http_proxy", 0)],
    ) as channel:
        for method in methods(origin, port):
            for proof, words in proofs.items():
                code, details = outcome(channel, method, b"", proof and [(PROOF_HEADER, proof)])
                assert (code, words in details) == ("UNAUTHENTICATED", True), method
    assert TOKEN not in origin.log()


@each_port
def test_every_method_refuses_an_oversized_message(origin, port):
    limit = limits.MAX_MESSAGE_BYTES if port == "executor" else limits.MAX_SMALL_MESSAGE_BYTES
    oversized = bytes(limit + 1)
    with member(origin, port) as link:
        for method in methods(origin, port):
            code, details = outcome(link.channel, method, oversized)
            assert code == "RESOURCE_EXHAUSTED", method
            assert str(limit) in details
        assert is_healthy(link)


@each_port
def test_every_method_refuses_a_source_with_too_many_streams(origin, port):
    is_tracker = port == "tracker"
    limit = limits.MAX_TRACKER_STREAMS_PER_SOURCE if is_tracker else limits.MAX_STREAMS_PER_SOURCE
    with member(origin, port) as greedy, member(origin, port) as other:
        with open_streams(greedy.channel, limit):
            for method in set(methods(origin, port)) - {ACCEPT}:
                code, details = outcome(greedy.channel, method)
                assert (code, f"{limit} calls" in details) == ("RESOURCE_EXHAUSTED", True), method
            assert is_healthy(other)
        wait_until(lambda: is_healthy(greedy))


def test_answers_to_knocks_have_a_limit_of_their_own(nodes, monkeypatch):
    monkeypatch.setattr(limits, "MAX_TRACKER_STREAMS_PER_SOURCE", 4)
    link, released = nodes.link(nodes.tracker()), threading.Event()
    nodes.callback(released.set)
    accept = link.channel.stream_stream(ACCEPT)
    calls = [accept(iter(released.wait, True)) for _ in range(5)]
    [refused] = wait_until(lambda: [call for call in calls if call.done()])
    assert (refused.code().name, "4 calls" in refused.details()) == ("RESOURCE_EXHAUSTED", True)
    assert register(link, SecretKey.generate(), Offer()).accepted


def test_a_full_server_refuses_rather_than_hangs(tmp_path):
    server = Server(settings := Settings(tmp_path), "127.0.0.1", 0, Capacity(streams=4))
    server.start("lumabri.v1.Tracker")
    try:
        link = Dialer(settings).tracker(Invitation(Address("127.0.0.1", server.port)))
        streams = []
        with closing(link), pytest.raises(Overloaded), calling("server"):  # noqa: PT012
            while len(streams) < 5:
                streams.append(HealthStub(link.channel).Watch(HealthCheckRequest(), timeout=60))
                next(streams[-1])
    finally:
        server.stop()
