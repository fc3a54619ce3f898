import json
import re
import signal

import pytest

from tests.support.swarm import Swarm, wait_until
from tests.support.terminal import Terminal, is_alive


def test_without_a_terminal_it_answers_one_question_as_a_local_run_would(checkpoint, tmp_path):
    run = Swarm(tmp_path).run
    flags = ("--max-new", 8, "--seed", 1, "--json")
    env = {"LUMABRI_DATE": "2026-01-31", "LUMABRI_TRACKER": "127.0.0.1:1"}
    demo = run("demo", "--model", checkpoint, *flags, env=env)
    question = re.search(">>> (.*)", demo.stderr)[1]
    local = run("chat", "--local", checkpoint, "--prompt", question, *flags, env=env)
    reply = json.loads(demo.stdout)
    assert reply["logits_sha256"] == json.loads(local.stdout)["logits_sha256"]
    assert reply["round_trips"] > 0
    assert reply["rows_checked"] > 0 == reply["rows_unchecked"]


def test_a_bad_instruction_set_is_named_before_packing(checkpoint, tmp_path):
    home, env = tmp_path / "home", {"LUMABRI_ISA": "mmx"}
    demo = Swarm(tmp_path).run("demo", "--model", checkpoint, home=home, env=env)
    assert "set LUMABRI_ISA to one of" in demo.stderr
    assert not (home / "packs").exists()


def test_each_peer_runs_half_and_neither_outlives_the_chat(checkpoint):
    with Terminal("demo", "--model", checkpoint, "--max-new", 8) as demo:
        demo.wait_for_prompt()
        demo.type("\x03")
        demo.wait_for("Ctrl-D or /quit")
        assert "2 peers · checked" in demo.enter("Hello")
        demo.type("/swarm\r")
        demo.wait_for("press any key")
        total = int(re.search(r"(\d+) of \1 experts covered", demo.text)[1])
        peers = re.findall(r"ready .* ([\d,]+) +direct +(\d+)", demo.text)
        assert [(int(held), calls != "0") for calls, held in peers] == [(total // 2, True)] * 2
        servers = demo.servers()
        demo.type("q")
        demo.wait_for_prompt()
        demo.type("\x04")
        assert demo.exit_status() == 0
    assert [is_alive(server) for server in servers] == [False, False]


@pytest.mark.parametrize("ending", ["ctrl-c while starting", signal.SIGHUP, signal.SIGKILL])
def test_no_process_is_left_behind(checkpoint, ending):
    with Terminal("demo", "--model", checkpoint) as demo:
        if isinstance(ending, str):
            demo.wait_until(lambda: len(demo.servers()) == 2)
            servers = demo.servers()
            demo.type("\x03")
        else:
            demo.wait_for_prompt()
            servers = demo.servers()
            demo.child.kill(ending)
        demo.exit_status()
        assert len(servers) == 2
        wait_until(lambda: not any(map(is_alive, servers)), "the servers to end")
        assert "Traceback" not in demo.text
