import json
import re
import signal
import socket
from contextlib import ExitStack, closing

import psutil
import pytest
from click.testing import CliRunner

from lumabri.cli import serve
from lumabri.errors import LumabriError
from lumabri.rpc.dialer import Dialer
from lumabri.rpc.invitation import Invitation, parse_trackers
from lumabri.settings import Settings
from lumabri.trust.keys import SecretKey
from lumabri.trust.version import Version
from tests.support.models import open_pack
from tests.support.swarm import free_port, wait_until

pytestmark = pytest.mark.system

LOOPBACK = ("--listen", "127.0.0.1")


@pytest.fixture
def refusal(monkeypatch):
    """The message with which `serve` refuses some flags, run in this process."""
    monkeypatch.setattr(serve, "stop_on_signals", lambda: None)
    monkeypatch.setattr(serve, "start_log", lambda: None)

    def refusal(*flags):
        result = CliRunner().invoke(serve.command, [*LOOPBACK, "--port", "0", *map(str, flags)])
        assert isinstance(result.exception, LumabriError), result.output
        return str(result.exception)

    return refusal


@pytest.fixture
def closed_address():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{held.getsockname()[1]}"


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("", "nothing to serve"),
        ("--join 127.0.0.1:1", "nothing to serve"),
        ("--hold 4", "a donor needs a swarm"),
        ("--tracker-only --model x", "--tracker-only serves no model"),
        ("--model x --no-exec --hold 4", "--no-exec"),
        ("--join 127.0.0.1:1 --donate 1 --key k", "a donor signs nothing"),
        ("--join 127.0.0.1:1 --donate 1 --open", "leave out --open"),
        ("--join http://x --donate 1", "not an address"),
        ("--tracker-only --advertise 127.0.0.1:7400", "needs --port"),
        ("--tracker-only --listen 127.0.0.1:7400", "takes no port"),
        ("--tracker-only --advertise 0.0.0.0", "nobody may dial"),
        ("--model . --model-name ../x", "not a model name"),
        ("--model /nonexistent/model", "/nonexistent/model"),
    ],
)
def test_bad_flags(refusal, flags, words):
    assert words in refusal(*flags.split())


@pytest.mark.parametrize("offset", [0, 1, 2])
def test_a_port_in_use_is_named_before_the_model_is_read(refusal, offset):
    port = free_port()
    with socket.create_server(("127.0.0.1", port + offset)):
        message = refusal("--model", "/nonexistent", "--port", port)
    assert f"127.0.0.1:{port + offset}: the port is in use" in message
    for taken_and_given_back in range(port, port + offset):
        socket.create_server(("127.0.0.1", taken_and_given_back)).close()


def test_an_unreachable_tracker_is_named_before_the_model_is_read(refusal, closed_address):
    message = refusal("--join", closed_address, "--model", "/nonexistent")
    assert f"cannot reach the tracker at {closed_address}: connection refused" in message


def test_a_peer_key_that_cannot_be_read_or_made(refusal, monkeypatch, tmp_path):
    (tmp_path / "peer.key").write_text("damaged")
    for path in (tmp_path / "peer.key", tmp_path / "peer.key" / "below"):
        monkeypatch.setenv("LUMABRI_PEER_KEY", str(path))
        assert "peer.key" in refusal("--tracker-only")
    assert (tmp_path / "peer.key").read_text() == "damaged"


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_nothing_behind(swarm, pack_dir, how):
    port = free_port()
    origin = swarm.serve("--model", pack_dir, "--port", port)
    ports = [origin.port(service) for service in ("tracker", "maintainer", "executor")]
    assert ports == [port, port + 1, port + 2]
    donor = swarm.serve("--join", origin.address, "--hold", 2, "--donate", 1)
    children = [c for s in swarm.servers for c in psutil.Process(s.process.pid).children(True)]

    assert donor.stop(how) == 0
    wait_until(lambda: f"peer {donor.key.hex()[:8]} left" in origin.log(), "the donor's goodbye")
    assert origin.stop(how) == 0
    assert not [child for child in children if child.is_running()]
    for port in ports:
        socket.create_server(("127.0.0.1", port)).close()


def test_a_server_outgrows_its_shells_allowance_of_descriptors(swarm):
    stingy = ("sh", "-c", 'ulimit -Sn 64 && exec "$@"', "sh")
    tracker = swarm.serve("--tracker-only", *LOOPBACK, "--port", 0, prefix=stingy)
    with ExitStack() as stack:
        dialer, invitation = (
            Dialer(Settings(swarm.new_home())),
            Invitation.parse(tracker.invitation),
        )
        links = [stack.enter_context(closing(dialer.tracker(invitation))) for _ in range(80)]
        assert psutil.Process(tracker.process.pid).num_fds() > len(links)


def test_a_private_swarm_needs_one_line_and_keeps_it_out_of_logs(swarm, pack_dir, monkeypatch):
    token = "swordfish0123"
    origin = swarm.serve("--model", pack_dir, "--no-exec", env={"LUMABRI_TOKEN": token})
    line = swarm.run("invite", home=origin.home).stdout.strip()
    invitation = Invitation.parse(line)
    assert (str(invitation.address), invitation.pin) == (origin.address, origin.key)
    assert invitation.token == token
    assert (origin.home / "invitation").stat().st_mode & 0o777 == 0o600
    assert swarm.run("peer-key", home=origin.home).stdout == f"{origin.key.hex()}\n"

    donor = swarm.serve("--hold", "auto", env={"LUMABRI_TRACKER": line})
    reply = swarm.chat("--experts", "remote", env={"LUMABRI_TRACKER": line})
    assert reply["round_trips"] > 0
    assert not re.search("first (use|visit)", reply["stderr"])
    assert token not in origin.log() + donor.log() + reply["stderr"]

    wrong = swarm.run("chat", "--prompt", "Hi", env={"LUMABRI_TRACKER": line + "x"})
    assert (wrong.returncode, "wrong token" in wrong.stderr) == (1, True)


def test_a_second_server_cannot_share_a_running_ones_key(swarm, refusal, pack_dir, monkeypatch):
    origin = swarm.serve("--model", pack_dir)
    monkeypatch.setenv("LUMABRI_HOME", str(origin.home))
    assert "its own LUMABRI_HOME" in refusal("--join", origin.address, "--hold", 2)


def test_the_invitation_follows_a_rotation(swarm, pack_dir, tmp_path):
    root, keys = open_pack(pack_dir).store.root, [SecretKey.generate() for _ in "12"]
    old, new = (Version.sign(key, "tiny", root, 1).line() for key in keys)
    (signatures := tmp_path / "tiny.sig").write_text(old)
    origin = swarm.serve("--model", pack_dir, "--model-name", "tiny", "--signature", signatures)
    assert Invitation.parse(origin.invitation).operator_key == keys[0].public
    signatures.write_text(old + new)
    wait_until(lambda: Invitation.parse(origin.invitation).operator_key == keys[1].public)


def test_a_swarm_on_two_trackers_outlives_one(swarm, pack_dir):
    first, second = (s.wait_until_ready() for s in [swarm.start("--tracker-only") for _ in "12"])
    both = f"{first.address},{second.address}"
    publisher = swarm.serve("--join", both, "--model", pack_dir)
    pins = [tracker.pin for tracker in parse_trackers(publisher.invitation)]
    assert pins == [first.key, second.key]
    before = swarm.chat("--tracker", both, "--experts", "remote")
    first.kill()
    after = swarm.chat("--tracker", both, "--experts", "remote")
    assert after["logits_sha256"] == before["logits_sha256"]
    trackers = json.loads(swarm.run("status", "--tracker", both, "--json").stdout)["trackers"]
    assert [bool(tracker["error"]) for tracker in trackers] == [True, False]


def test_a_compute_donor_may_read_its_own_copy_if_that_is_the_signed_one(
    swarm, refusal, checkpoint
):
    origin = swarm.serve("--model", checkpoint, "--no-exec", "--metrics", 0)
    flags = ("--join", origin.invitation, "--model", checkpoint, "--hold", "auto")
    assert "is not the signed version" in refusal(*flags, "--quant", "q4")
    swarm.serve(*flags)
    assert not origin.metric('lumabri_rpc_calls_total{method="Maintainer/')
    assert origin.metric('lumabri_rpc_calls_total{method="Tracker/Register"}')
