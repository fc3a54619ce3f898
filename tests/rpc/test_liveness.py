"""A link drops a peer that is frozen, and no other. test_thin_links.py has the slow ones."""

import signal
import subprocess
import sys
import time
from contextlib import closing, contextmanager

import grpc
import pytest
from grpc_health.v1.health_pb2 import HealthCheckRequest
from grpc_health.v1.health_pb2_grpc import HealthStub

from lumabri.rpc import dialer, sockets
from lumabri.rpc.address import Address
from lumabri.rpc.dialer import Dialer
from lumabri.rpc.invitation import Invitation
from lumabri.rpc.liveness import SWEEP_S
from lumabri.tracker.holdings import Service
from lumabri.tracker.service import BEATS_PER_LEASE, HEARTBEAT_S
from lumabri.v1.expert_pb2 import ExecRequest
from lumabri.v1.expert_pb2_grpc import ExpertStub
from lumabri.v1.relay_pb2 import Target
from lumabri.v1.tracker_pb2 import LocateRequest
from lumabri.v1.tracker_pb2_grpc import TrackerStub
from tests.support import namespaces
from tests.support.delay import DelayLine
from tests.support.swarm import TIMEOUT_S, Swarm, environment, wait_until

pytestmark = pytest.mark.skipif(not sockets.are_counted(), reason="needs Linux's TCP counters")

PATIENCE_S = dialer._PATIENCE_S[Service.EXECUTOR]
# It is generous, and still before any timeout of TCP's or gRPC's own.
NOTICED_S = 30

# Told to "wait", it reports once its call has ended. On any other line it reports at once.
CLIENT = """
import sys, time
from lumabri.settings import Settings
from tests.rpc.test_liveness import dial, open_call
link = dial(Settings.load(), sys.argv[1], bytes.fromhex(sys.argv[2]))
call = open_call(link)
print(flush=True)
if input() == "wait":
    call.code()
print(call.is_active(), time.monotonic() - link.moved_at, flush=True)
link.close()
"""


@pytest.fixture(scope="module")
def servers(tmp_path_factory, pack_dir):
    with Swarm(tmp_path_factory.mktemp("swarm")) as swarm:
        tracker = swarm.serve("--tracker-only")
        yield tracker, swarm.serve("--join", tracker.invitation, "--model", pack_dir)


@pytest.fixture
def peer(servers):
    yield servers[1]
    servers[1].thaw()


def dial(settings, address, key):
    target = Target(peer_key=key, service=Service.EXECUTOR)
    return Dialer(settings).direct(Address.parse(address), target, TIMEOUT_S)


def open_call(link):
    """A call that has begun, and on which the server will send nothing more."""
    call = HealthStub(link.channel).Watch(HealthCheckRequest())
    next(call)
    return call


@contextmanager
def start_client(peer, home, prefix=()):
    command = [*prefix, sys.executable, "-c", CLIENT, peer.facts["executor"], peer.key.hex()]
    pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    with subprocess.Popen(command, env=environment(home), **pipes) as client:
        try:
            assert client.stdout.readline()
            yield client
        finally:
            client.kill()


@pytest.fixture
def links(servers, nodes):
    """A direct link to the peer's experts, and one through the relay."""
    (tracker, peer), settings = servers, nodes.settings()
    direct = dial(settings, peer.facts["executor"], peer.key)
    relay = Dialer(settings).tracker(Invitation(Address.parse(tracker.address)))
    target = Target(peer_key=peer.key, service=Service.EXECUTOR)
    wait_until(lambda: TrackerStub(relay.channel).Locate(LocateRequest(model="tiny")).peers)
    relayed = Dialer(settings).relayed(lambda: relay, target)
    with closing(direct), closing(relay), closing(relayed):
        yield direct, relayed


def test_a_tracker_that_was_suspended_keeps_its_leases(servers):
    tracker, _ = servers
    tracker.freeze()
    expired = tracker.log().count("lease expired")
    time.sleep(HEARTBEAT_S * BEATS_PER_LEASE + 1)
    tracker.thaw()
    time.sleep(2 * SWEEP_S)
    assert tracker.log().count("lease expired") == expired


def test_a_peer_may_be_quiet_but_not_frozen(peer, links):
    calls = [open_call(link) for link in links]
    time.sleep(2 * PATIENCE_S)
    assert all(call.is_active() for call in calls)
    assert all(time.monotonic() - link.moved_at > PATIENCE_S for link in links)

    peer.freeze()
    # A frozen peer's kernel takes the start of an upload, which must not pass for life.
    uploads = [ExpertStub(x.channel).Exec.future(ExecRequest(rows=bytes(8 << 20))) for x in links]
    wait_until(lambda: all(call.done() for call in calls + uploads), "the calls to fail", NOTICED_S)
    assert {call.code() for call in calls + uploads} == {grpc.StatusCode.UNAVAILABLE}

    peer.thaw()
    for link in links:
        check = HealthStub(link.channel).Check
        assert check(HealthCheckRequest(), wait_for_ready=True, timeout=TIMEOUT_S).status


def test_an_upload_that_a_proxy_has_swallowed_still_moves(peer, nodes):
    """The sender's kernel is done at once, so only the peer's pulse can tell."""
    upload_s, bits_s = 2 * PATIENCE_S, 2e6
    line = nodes.enter_context(DelayLine(("127.0.0.1", peer.port("executor")), up_bits_s=bits_s))
    link = nodes.enter_context(closing(dial(nodes.settings(), f"127.0.0.1:{line.port}", peer.key)))
    request = ExecRequest(rows=bytes(int(upload_s * bits_s / 8) + 1))
    with pytest.raises(grpc.RpcError, match="rows has 2000001 bytes"):
        link.call(ExpertStub(link.channel).Exec, request, stall_s=PATIENCE_S)


def test_a_call_is_given_up_when_nothing_moves(peer, nodes):
    link = nodes.enter_context(closing(dial(nodes.settings(), peer.facts["executor"], peer.key)))
    peer.freeze()
    with pytest.raises(TimeoutError):
        link.call(HealthStub(link.channel).Check, HealthCheckRequest(), stall_s=0.5)


def test_a_client_that_was_suspended_does_not_blame_its_peer(peer, tmp_path):
    """Both stop, as on Ctrl-Z, and the client is the first to go on."""
    with start_client(peer, tmp_path) as client:
        peer.freeze()
        time.sleep(PATIENCE_S / 4)  # The client has then heard the last of the peer.
        client.send_signal(signal.SIGSTOP)
        time.sleep(PATIENCE_S + 1)
        client.send_signal(signal.SIGCONT)
        time.sleep(PATIENCE_S / 8)
        active, still_s = client.communicate("\n", TIMEOUT_S)[0].split()
    assert active == "True"
    assert float(still_s) < PATIENCE_S


@pytest.mark.system
@pytest.mark.skipif(not namespaces.available(), reason="needs root, ip, tc and nft")
def test_a_black_hole_is_noticed(tmp_path, pack_dir):
    with namespaces.Network() as network, Swarm(tmp_path) as swarm:
        far, near = network.host(), network.host()
        peer = swarm.serve("--model", pack_dir, prefix=far.prefix)
        with start_client(peer, tmp_path, near.prefix) as client:
            far.ip(f"route add blackhole {near.address}")
            assert client.communicate("wait\n", NOTICED_S)[0].split()[0] == "False"
