"""Discovery and the guided start, only ever inside network namespaces that these tests make."""

import json
import re
import sys
from contextlib import ExitStack

import pytest

from lumabri.settings import Settings
from lumabri.trust.vouched import Vouched
from tests.support import namespaces
from tests.support.swarm import LAX, Swarm
from tests.support.terminal import Terminal, is_alive

pytestmark = [
    pytest.mark.system,
    pytest.mark.skipif(not namespaces.available(), reason="needs root, ip and nft"),
]

AS_INSTALLED = dict.fromkeys([*LAX, "LUMABRI_DISCOVERY"])
FLAGS = ("--max-new", 4, "--temperature", 0, "--date", "2026-01-01")
NAMES = """
import sys
from lumabri.settings import Settings
from lumabri.swarm.peers.directory import Directory
with Directory(Settings.load({}, home=sys.argv[1])) as directory:
    print(*(peer.machine_name for peer in directory.peers("tiny")))
"""
# These two programs look until they have seen something, and print it as JSON.
RECORDS = """
import json, time, zeroconf
with zeroconf.Zeroconf() as mdns:
    zeroconf.ServiceBrowser(mdns, "_lumabri._tcp.local.", [lambda **_: None])
    for _ in range(1000):
        if pointers := mdns.cache.entries_with_name("_lumabri._tcp.local."):
            break
        time.sleep(0.1)
    found = mdns.get_service_info("_lumabri._tcp.local.", pointers[0].alias, 100_000)
print(json.dumps([found.name, found.server, found.parsed_addresses(), found.decoded_properties]))
"""
AMONG_ODD_ANNOUNCEMENTS = """
import json, zeroconf
from lumabri.pairing.discovery import SERVICE_TYPE, look_for_codes
from lumabri.settings import Settings
with zeroconf.Zeroconf(["10.77.0.2"]) as mdns:
    for name, host, port, version in (
        ("no port", "10.77.0.2", 0, "1"), ("loopback", "127.0.0.1", 1, "1"),
        ("link", "169.254.0.9", 2, "1"), ("later", "10.77.0.2", 3, "2"),
        ("bytes", "10.77.0.2", 4, b"\\xff"), ("good", "10.77.0.2", 5, "1"),
    ):
        mdns.register_service(zeroconf.ServiceInfo(
            SERVICE_TYPE, f"{name}.{SERVICE_TYPE}", port, properties={"v": version},
            server=f"host{port}.local.", parsed_addresses=[host],
        ), cooperating_responders=True)
    looks = (look_for_codes(Settings.load({}, home=".")) for _ in range(20))
    print(json.dumps(next(filter(None, looks))))
"""


def lumabri(host, home, *arguments, **variables):
    variables = AS_INSTALLED | {"LUMABRI_HOME": str(home)} | variables
    return Terminal(*arguments, python=(*host.prefix, sys.executable), **variables)


def code_on(terminal):
    terminal.wait_for("Whoever has it can join")
    return re.findall(r"^    (\d{4} \d{4})$", terminal.text, re.M)[-1]


def choose(terminal, entry):
    """Pick from the menu of swarms, and look again for as long as the entry is not there."""
    for _ in range(20):
        terminal.wait_until(lambda: re.search(r"\nSwarm \(.*\]:$", terminal.text))
        menu = {text: n for n, text in re.findall(r"(\d)  (.*)", terminal.text.split("\n\n")[-1])}
        wanted = [number for text, number in menu.items() if text.startswith(entry)]
        terminal.answer("Swarm", wanted[0] if wanted else menu["Look for a swarm on this network"])
        if wanted:
            return
    pytest.fail(f"never saw {entry!r}:\n{terminal.text}")


def make_swarm(terminal, model, are_all_own):
    choose(terminal, "Make a new swarm")
    terminal.answer("Model", model)
    terminal.answer("Will every machine", are_all_own)
    terminal.answer("This machine's name", "desk")


def test_three_homes_go_from_nothing_to_a_reply(tmp_path, checkpoint):
    expected = Swarm(tmp_path).chat("--local", checkpoint, max_new=4)["logits_sha256"]
    with namespaces.Network() as network, ExitStack() as stack:
        hosts = {name: network.host() for name in ("desk", "laptop", "kitchen")}
        sent = hosts["desk"].count_multicast()

        def start(name, *flags):
            return stack.enter_context(lumabri(hosts[name], tmp_path / name, *FLAGS, *flags))

        def reply_on(terminal):
            terminal.enter("Hello")
            terminal.enter(f"/receipt {tmp_path}/receipt")
            receipt = json.loads((tmp_path / "receipt").read_text())
            (tmp_path / "receipt").unlink()
            return receipt["logits_sha256"]

        desk = start("desk")
        make_swarm(desk, checkpoint, are_all_own="y")
        code = code_on(desk)
        assert "join the swarm at 10.77.0.2" in desk.text.replace("\n", " ")
        assert sent()

        laptop, kitchen = start("laptop", "--experts", "remote"), start("kitchen")
        choose(laptop, "Join the swarm at 10.77.0.2")
        laptop.answer("Code", f"{(int(code[0]) + 1) % 10}{code[1:]}")
        laptop.wait_for("the code is wrong")
        assert not (tmp_path / "laptop/config").exists()
        laptop.answer("Code", code)
        laptop.answer("Role", "1")
        choose(kitchen, "Join the swarm at 10.77.0.2")
        kitchen.answer("Code", code.replace(" ", ""))
        kitchen.answer("Role [3]", "")
        kitchen.answer("This machine's name", "kitchen")
        for news in ("10.77.0.3 tried to join", "10.77.0.3 has joined", "10.77.0.4 has joined"):
            desk.wait_for(news)

        assert reply_on(desk) == reply_on(laptop) == reply_on(kitchen) == expected
        assert "taken on trust" in laptop.text
        assert Vouched.load(tmp_path / "desk").all_members
        token = Settings.load(home=tmp_path / "laptop").tracker.rpartition("/")[2]
        assert token in (tmp_path / "desk/token").read_text()
        assert token not in desk.raw + laptop.raw + kitchen.raw
        kitchen.wait_until(lambda: "ready " in (tmp_path / "kitchen/donor.log").read_text())
        names = hosts["laptop"].run(sys.executable, "-c", NAMES, tmp_path / "laptop")
        assert names.split() == ["desk", "kitchen"]

        [origin] = desk.servers()
        for terminal in (kitchen, laptop, desk):
            terminal.type("\x04")
            assert terminal.exit_status() == 0
        assert not is_alive(origin)

        # The next day it is Enter, and Enter twice. Nobody is joining, so nothing is announced.
        desk = start("desk")
        before = sent()
        desk.answer("Swarm", "")
        desk.wait_for_prompt()
        laptop = start("laptop", "--experts", "remote")
        laptop.answer("Swarm", "")
        laptop.answer("Role [1]", "")
        assert reply_on(laptop) == expected
        assert sent() == before


def test_a_code_from_a_server_expires_and_its_announcement_says_little(tmp_path):
    with namespaces.Network() as network, Swarm(tmp_path, defaults=True) as swarm:
        desk, laptop = network.host(), network.host()
        sent, named = desk.count_multicast(), AS_INSTALLED | {"LUMABRI_MACHINE_NAME": "desk"}
        server = swarm.serve("--tracker-only", prefix=desk.prefix, env=named)
        assert sent() == 0

        with lumabri(desk, server.home, "invite", "--code", "--minutes", 0.001) as invite:
            assert invite.exit_status() == 0
            assert "The code has expired" in invite.text
            expired = code_on(invite)
        with (
            lumabri(desk, server.home, "invite", "--code", **named) as invite,
            lumabri(laptop, tmp_path / "laptop") as start,
        ):
            code = code_on(invite)
            name, host, *rest = json.loads(laptop.run(sys.executable, "-c", RECORDS))
            assert re.fullmatch(
                r"(lumabri-[0-9a-f]{12})\._lumabri\._tcp\.local\. \1\.local\.", f"{name} {host}"
            )
            assert rest == [["10.77.0.2"], {"v": "1"}]

            choose(start, "Join the swarm at 10.77.0.2")
            for _ in range(5):
                start.answer("Code", expired)
            assert invite.exit_status() == 1
            assert "withdrawn after 5 wrong guesses" in invite.text
            start.answer("Code", code)
            start.wait_for("No swarm on this network is showing a code")
            assert start.text.count("the code is wrong") == 5
            assert "nothing takes a code at 10.77.0.2" in start.text
        assert not (tmp_path / "laptop/config").exists()


@pytest.mark.parametrize("variables", [{"LUMABRI_LISTEN": "127.0.0.1"}, {"LUMABRI_DISCOVERY": "0"}])
def test_no_multicast_leaves_a_machine_on_loopback_or_with_discovery_off(
    tmp_path, pack_dir, variables
):
    with namespaces.Network() as network:
        desk = network.host()
        sent = desk.count_multicast()
        with lumabri(desk, tmp_path, **variables) as start:
            make_swarm(start, pack_dir, are_all_own="")
            start.wait_for_prompt()
            assert "There is no code" in start.text
            assert "Look for" not in start.text
            assert not Vouched.load(tmp_path).all_members
            # A swarm on loopback is known by its invitation, whatever this command's settings.
            own = {k: v for k, v in variables.items() if k != "LUMABRI_LISTEN"}
            with lumabri(desk, tmp_path, "invite", "--code", **own) as invite:
                assert invite.exit_status() == 1
                assert "no machine could find a code" in invite.text
        assert sent() == 0


def test_an_announcement_cannot_point_at_this_machine():
    with namespaces.Network() as network:
        found = network.host().run(sys.executable, "-c", AMONG_ODD_ANNOUNCEMENTS)
    assert json.loads(found) == [["10.77.0.2", 5]]
