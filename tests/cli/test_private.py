"""An origin that is started with no flags, as its operator, a friend and a stranger meet it."""

import importlib
import re
import stat
from contextlib import closing

import grpc
import psutil
import pytest
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection_pb2

from lumabri.rpc import tls
from lumabri.rpc.credentials import accept_invitations
from lumabri.rpc.invitation import Invitation
from lumabri.settings import Settings
from tests.support.manual import REPOSITORY, run_commands
from tests.support.swarm import LAX, Swarm, free_port
from tests.support.terminal import Terminal

PROTOS = [
    importlib.import_module(f"lumabri.v1.{path.stem}_pb2")
    for path in (REPOSITORY / "protos/lumabri/v1").glob("*.proto")
]
METHODS = [
    f"/{service.full_name}/{method.name}"
    for module in (*PROTOS, health_pb2, reflection_pb2)
    for service in module.DESCRIPTOR.services_by_name.values()
    for method in service.methods
]


@pytest.fixture
def swarm(tmp_path):
    with Swarm(tmp_path / "swarm", defaults=True) as swarm:
        yield swarm


@pytest.fixture(scope="module")
def origin(tmp_path_factory, pack_dir):
    with Swarm(tmp_path_factory.mktemp("swarm"), defaults=True) as swarm:
        yield swarm.serve("--model", pack_dir)


def token_of(server):
    return Invitation.parse(server.invitation).token


def refused_methods(server, port, metadata=()):
    """Call every method of every service. Each must be refused, or not be served on this port."""
    credentials = grpc.ssl_channel_credentials(tls.authority_pem(server.key))
    options = [("grpc.ssl_target_name_override", tls.SERVER_NAME), ("grpc.enable_http_proxy", 0)]
    refused = set()
    with closing(grpc.secure_channel(server.facts[port], credentials, options)) as channel:
        for method in METHODS:
            with pytest.raises(grpc.RpcError) as failure:
                next(channel.stream_stream(method)(iter([b""]), timeout=60, metadata=metadata))
            if failure.value.code() != grpc.StatusCode.UNIMPLEMENTED:
                assert failure.value.code() == grpc.StatusCode.UNAUTHENTICATED, method
                refused.add(method)
    return refused


def test_a_stranger_gets_nothing_from_any_method_of_origin_or_donor(swarm, origin):
    donor = swarm.serve("--join", origin.invitation, "--hold", "auto", "--donate", 1)
    for metadata in ((), [("lumabri-proof", "0" * 64)]):
        on_tracker = refused_methods(origin, "tracker", metadata)
        for server in (origin, donor):
            on_peer = [refused_methods(server, p, metadata) for p in ("maintainer", "executor")]
            # Pairing has a port of its own, and only while a code is on show.
            assert on_tracker.union(*on_peer) == set(METHODS) - {"/lumabri.v1.Pairing/Pair"}


def test_a_home_with_a_token_is_its_owners_alone(swarm, origin):
    def mode(path):
        return stat.S_IMODE(path.stat().st_mode)

    assert mode(origin.home) == 0o700
    assert {mode(origin.home / name) for name in ("token", "invitation", "peer.key")} == {0o600}

    old, cache, lent = (swarm.folder / name for name in ("old", "cache", "lent"))
    for folder in (old, cache / "v1"):
        folder.mkdir(parents=True)
        folder.chmod(0o755)
    swarm.chat("--tracker", origin.invitation, home=old, env={"LUMABRI_CACHE": cache})
    donor = swarm.serve("--join", origin.invitation, "--donate", 1, "--model", lent)
    assert {mode(folder) for folder in (old, cache / "v1", donor.home, lent / "v1")} == {0o700}

    old.chmod(0o755)
    (old / "config").write_text(f"tracker={origin.invitation}\n")
    (old / "config").chmod(0o644)
    swarm.run("cache", home=old)
    assert (mode(old), mode(old / "config")) == (0o700, 0o600)


def test_a_folder_that_is_everyones_is_left_so_with_a_warning(swarm, origin):
    (shared := swarm.folder / "shared").mkdir()
    shared.chmod(0o1777)
    result = swarm.run("status", "--tracker", origin.invitation, home=shared)
    assert f"other users can read {shared}" in result.stderr
    assert stat.S_IMODE(shared.stat().st_mode) == 0o1777


@pytest.mark.parametrize("words", ["chat --prompt Hi --tracker", "serve --hold 2 --join"])
def test_a_bare_address_is_told_to_ask_for_the_invitation(swarm, origin, words):
    result = swarm.run(*words.split(), origin.address, env={"LUMABRI_LISTEN": "127.0.0.1"})
    assert result.returncode == 1
    assert "ask its operator for the invitation" in result.stderr


def test_the_origins_home_needs_only_the_address(swarm, origin):
    address = f"localhost:{origin.port('tracker')}"
    reply = swarm.chat("--tracker", address, "--experts", "remote", home=origin.home)
    assert reply["round_trips"] > 0
    assert not re.search("first (use|visit)", reply["stderr"])


def test_the_guided_start_in_the_origins_home_asks_for_no_key(origin):
    with Terminal(LUMABRI_HOME=str(origin.home)) as start:
        start.answer("Swarm", origin.address)
        start.wait_for("Role")
        assert "public key" not in start.text


def test_the_origins_home_proves_its_token_to_no_other_swarm(swarm, origin):
    other = swarm.serve("--tracker-only", "--open")

    def token_for(trackers):
        return accept_invitations(Settings(origin.home, tracker=trackers)).token

    assert token_for(origin.address) == token_of(origin)
    assert token_for(other.address) is None
    assert token_for(f"{origin.address},{other.address}") is None


def test_another_swarm_at_the_same_address_is_not_taken_for_ours(swarm):
    ours = swarm.serve("--tracker-only", "--port", port := free_port())
    ours.stop()
    settings = Settings(ours.home, tracker=ours.address)
    assert accept_invitations(settings).tracker == ours.invitation
    swarm.serve("--tracker-only", "--open", "--port", port)
    assert accept_invitations(settings).token is None


def test_an_invitation_works_as_an_argument_and_is_hidden_there(swarm, origin):
    line = swarm.run("invite", home=origin.home).stdout.split()[-1]
    donor = swarm.serve("--join", line, "--hold", "auto")
    shown = " ".join(psutil.Process(donor.process.pid).cmdline())
    assert f"--join {line.replace(token_of(origin), '*' * 32)} --hold auto" in shown
    reply = swarm.chat(f"--tracker={line}", "--experts", "remote")
    assert token_of(origin) not in origin.log() + donor.log() + reply["stderr"]


def test_the_token_is_kept_until_another_is_set(swarm, origin):
    def restart(*flags, **env):
        server = swarm.serve("--tracker-only", *flags, home=swarm.folder / "kept", env=env)
        server.stop()
        return token_of(server)

    made = restart()
    assert len(made) == 32
    assert made != token_of(origin)
    assert restart("--open") is None
    assert restart() == made
    assert restart(LUMABRI_TOKEN="# my own") == "# my own"
    assert restart() == "# my own"


def test_an_open_swarm_cannot_have_a_token(swarm):
    flags = ("--tracker-only", "--open", "--listen", "127.0.0.1", "--port", 0)
    result = swarm.run("serve", *flags, env={"LUMABRI_TOKEN": "t"})
    assert (result.returncode, "leave out --open" in result.stderr) == (1, True)


def test_the_commands_on_a_terminal_work_as_pasted(pack_dir, tmp_path):
    flags = ("--model", pack_dir, "--listen", "127.0.0.1", "--port", 0)
    with Terminal("serve", *flags, columns=60) as server:
        server.wait_for("ready ")
        chat, lend = re.findall(r"^  (LUMABRI_TRACKER=.*?)\r$", server.raw, re.M)
        commands = f"{lend} &\n{chat} --prompt Hi --max-new 2 --experts remote --json"
        variables = {"LUMABRI_LISTEN": "127.0.0.1"} | dict.fromkeys(LAX)
        assert "logits_sha256" in run_commands(commands, tmp_path, variables)
