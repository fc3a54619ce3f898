"""The guided start, and donations that last as long as the chat."""

import pytest

from lumabri.cli.shared.own_swarm import keep_token
from lumabri.config_file import read_config, remember
from lumabri.peer.files.publisher import operator_key_path
from lumabri.rpc.invitation import Invitation
from lumabri.settings import Settings
from lumabri.trust.vouched import Vouched
from tests.support.swarm import Swarm, free_port, wait_until
from tests.support.terminal import Terminal, is_alive

TOKEN = "not-for-screens"
ASKED = ("tracker", "pubkey", "role", "donate_gb", "machine_name")


@pytest.fixture(scope="module")
def origin(tmp_path_factory, pack_dir):
    with Swarm(tmp_path_factory.mktemp("swarm")) as swarm:
        yield swarm.serve("--model", pack_dir, env={"LUMABRI_TOKEN": TOKEN})


@pytest.fixture(autouse=True)
def _on_loopback(monkeypatch):
    monkeypatch.setenv("LUMABRI_LISTEN", "127.0.0.1")


@pytest.fixture
def config():
    return Settings.load().home / "config"


def test_the_second_start_is_enter_enter(origin, config):
    with Terminal(columns=250) as start:
        start.answer("Swarm", "127.0.0.1:99999")
        start.answer("Swarm", "7")
        start.answer("Swarm", origin.invitation)
        start.answer("Role", "5")
        start.answer("Role", "4")
        start.answer("Disk", "lots")
        start.answer("Disk", "0.5 GB")
        start.answer("This machine's name", "12")
        start.answer("This machine's name", "desk #2")
        start.wait_for_prompt()
        assert "can read this conversation" in start.text
        start.type("\x04")
        assert start.exit_status() == 0
    answers = {"tracker": origin.invitation, "role": "all", "donate_gb": "0.5"}
    assert read_config(config, ASKED) == answers | {"machine_name": "desk #2"}
    assert config.stat().st_mode & 0o077 == 0

    with Terminal() as start:
        start.wait_for(f"1  Go on with the swarm at {origin.address}")
        start.answer("Swarm", "")
        start.answer("Role [4]", "")
        start.wait_for("Lending 0.5 GB of disk and spare RAM")
        [donor] = start.servers()
        wait_until(lambda: "\nready " in "\n" + (config.parent / "donor.log").read_text())
        assert donor.nice() == 19
        listening = {c.laddr.ip for c in donor.net_connections() if c.status == "LISTEN"}
        assert {ip.removeprefix("::ffff:") for ip in listening} == {"127.0.0.1"}
        assert TOKEN not in start.raw + " ".join(donor.cmdline())
        start.wait_for_prompt()
        start.type("\x04")
        assert start.exit_status() == 0
    assert not is_alive(donor)


def test_a_bare_address_needs_the_key_once_and_a_wrong_one_is_not_kept(origin, config):
    key = Invitation.parse(origin.invitation).operator_key.hex()
    with Terminal(LUMABRI_TOKEN=TOKEN) as start:
        start.answer("Swarm", origin.address)
        start.answer("Operator's public key", origin.key.hex())
        start.answer("Role", "")
        assert start.exit_status() == 1
    assert not config.exists()

    with Terminal(LUMABRI_TOKEN=TOKEN, columns=200) as start:
        start.answer("Swarm", origin.address)
        start.answer("Operator's public key", "abc")
        start.answer("Operator's public key", key.upper())
        start.answer("Role", "")
        start.wait_for_prompt()
    assert read_config(config, ASKED) == {"tracker": origin.address, "pubkey": key, "role": "chat"}


def test_there_is_a_picker_for_several_models(swarm, pack_dir, config):
    first = swarm.serve("--model", pack_dir, "--model-name", "first", "--no-exec")
    second = ("--model", pack_dir, "--model-name", "second", "--no-exec")
    swarm.serve(*second, "--join", first.address, "--key", operator_key_path(Settings(first.home)))
    with Terminal("--tracker", first.invitation) as start:
        start.answer("Role", "")
        start.answer("Model", "third")
        assert "  1  first\n  2  second\nModel [1]: third\nerror: " in start.text
        start.answer("Model", "2")
        start.wait_for_prompt()
        assert "\nsecond · " in start.text
    assert read_config(config, ASKED) == {"role": "chat"}


@pytest.mark.system
@pytest.mark.parametrize("keeps", ["y", "n"])
def test_a_new_swarm_asks_about_the_members_of_the_last(pack_dir, config, keeps):
    token, friend = keep_token(Settings.load()), frozenset([bytes(32)])
    Vouched(friend).save(config.parent)
    (config.parent / "invitation").write_text(f"lumabri://127.0.0.1:{free_port()}/-/-/{token}")
    with Terminal() as start:
        start.answer("Swarm", "1")
        start.answer("Model", pack_dir)
        start.answer("Keep the earlier members", keeps)
        start.answer("Will every machine", "y")
        start.wait_for("This machine's name")
        assert keep_token(Settings.load()) == token  # Ctrl-C would still change nothing.
        start.answer("This machine's name", "desk")
        start.wait_for_prompt()
        start.type("\x04")
        assert start.exit_status() == 0
    assert (keep_token(Settings.load()) == token) == (keeps == "y")
    assert Vouched.load(config.parent).peers == (friend if keeps == "y" else frozenset())


def test_a_new_swarm_never_shares_the_token_of_one_that_was_joined(config):
    remember(config, before := {"tracker": "127.0.0.1:1", "token": TOKEN})
    with Terminal(columns=250) as start:
        start.answer("Swarm", "2")
        start.wait_until(lambda: "error: " in start.text or "Model (" in start.text)
        assert "the token of another swarm" in start.text
        assert start.exit_status() == 1
    assert read_config(config, before) == before


def test_flags_win_and_scripts_are_never_asked(origin, config, tmp_path):
    remember(config, before := {"tracker": "127.0.0.1:1", "role": "all"})
    flags = ("--tracker", f"@{origin.home}/invitation", "--max-new", 4)
    with Terminal(*flags, "--role", "chat") as start:
        start.wait_for_prompt()
        assert not start.servers()
    piped = Swarm(tmp_path).run(*flags, home=config.parent, stdin="Hello\n")
    assert piped.returncode == 0
    assert "tok/s" in piped.stderr
    assert "Lending" not in piped.stderr
    assert read_config(config, ASKED) == before


def test_the_chat_outlasts_its_donor(origin):
    flags = ("--tracker", f"@{origin.home}/invitation", "--max-new", 4, "--experts", "local")
    with Terminal("chat", *flags, "--role", "compute") as chat:
        chat.wait_for_prompt()
        chat.servers()[0].kill()
        chat.wait_for("the donor stopped")
        assert "computed here" in chat.enter("Hello")
        assert "can read this conversation" not in chat.text


def test_a_donor_listens_where_any_server_would(origin, config):
    flags = ("--tracker", f"@{origin.home}/invitation", "--role", "compute")
    with Terminal("chat", *flags, LUMABRI_LISTEN="127.0.0.2") as chat:
        chat.wait_for_prompt()
        wait_until(lambda: "ready " in (config.parent / "donor.log").read_text())
        assert "executor=127.0.0.2:" in (config.parent / "donor.log").read_text()


def test_remembering_keeps_the_rest_of_the_file(config):
    config.write_bytes(b"\xef\xbb\xbf# mine\r\nTracker = old\r\npubkey=old\r\nthreads=2")
    remember(config, {"tracker": "new", "pubkey": ""})
    assert config.read_text() == "# mine\nthreads=2\ntracker=new\n"


def test_an_invitation_that_is_replaced_is_not_lost(config):
    a, b = (f"lumabri://{host}/-/-/secret" for host in "ab")
    for tracker in (a, a, b, a, b, "@file"):
        remember(config, {"tracker": tracker})
    assert config.read_text() == f"# tracker={a}\n# tracker={b}\ntracker=@file\n"


@pytest.mark.parametrize("answer", ["@/swarms/club #2", '"quoted"', 'a" #b', " padded "])
def test_an_answer_is_remembered_whole(config, answer):
    remember(config, {"tracker": answer})
    assert Settings.load().tracker == answer
