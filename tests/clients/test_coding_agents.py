"""Real coding agents, with the settings in docs/clients.md, where only loopback can be reached."""

import json
import os
import re
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.support.manual import REPOSITORY
from tests.support.namespaces import Host
from tests.support.swarm import LUMABRI, environment

pytestmark = [pytest.mark.agents, pytest.mark.timeout(1200)]

PROGRAMS = REPOSITORY / "build/agents/node_modules/.bin"
QUESTION = "Use no tools. What is the capital of France?"
# None of them may run what the model asks for, outside a sandbox that only reads.
COMMANDS = {
    "Codex": ["codex", "exec", "--sandbox", "read-only", "--skip-git-repo-check"],
    "Claude Code": ["claude", "--permission-mode", "dontAsk", "--print"],
    "opencode": ["opencode", "run"],
}
# Granite calls tools whatever it is told. opencode must refuse them, and then ask for an answer.
OPENCODE = {
    "OPENCODE_DISABLE_MODELS_FETCH": "1",
    "OPENCODE_PERMISSION": json.dumps({"*": "ask"}),
    "OPENCODE_CONFIG_CONTENT": json.dumps(
        {"experimental": {"continue_loop_on_deny": True}, "agent": {"build": {"steps": 4}}}
    ),
}


@pytest.fixture
def host(granite_pack, tmp_path):
    """A namespace in which the API listens at its usual address."""
    with ExitStack() as stack:
        host = Host(stack, "127.0.0.1")
        log = stack.enter_context((tmp_path / "api.log").open("w"))
        named = f"granite-3.1-1b-a400m-instruct={granite_pack}"
        server = subprocess.Popen(
            [*host.prefix, *LUMABRI, "api", "--local", named, "--ctx", "65536"],
            env=environment(tmp_path / "api", {"LUMABRI_THREADS": None}),
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
        )
        stack.enter_context(server)
        stack.callback(server.kill)
        assert "ready" in server.stdout.readline()
        yield host


def write_settings(agent, home):
    page = (REPOSITORY / "docs/clients.md").read_text()
    path, text = re.search(rf"## {agent}\n\nIn `~/(.*?)`:\n\n```\w+\n(.*?)```", page, re.S).groups()
    Path(home, path).parent.mkdir(parents=True)
    Path(home, path).write_text(text)


@pytest.mark.parametrize("agent", COMMANDS)
def test_an_agent_completes_a_turn(agent, host, tmp_path):
    home, project = tmp_path / "home", tmp_path / "project"
    project.mkdir()
    write_settings(agent, home)
    program, *words = COMMANDS[agent]
    turn = subprocess.run(
        [*host.prefix, PROGRAMS / program, *words, QUESTION],
        env={"PATH": os.environ["PATH"], "HOME": home, **OPENCODE},
        cwd=project,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    print(turn.stdout, turn.stderr, (tmp_path / "api.log").read_text())
    assert turn.returncode == 0
    assert turn.stdout.strip()  # The model is too small for its answer to be relied on.
