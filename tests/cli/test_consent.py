"""In an open swarm, a stranger computes only for a user who has agreed."""

import pytest

from tests.support.swarm import Swarm
from tests.support.terminal import Terminal

QUESTION = "Let them compute for this chat?"
ROWS = "lumabri_expert_rows_total"
REMOTE = ("--experts", "remote", "--max-new", 2)


@pytest.fixture(scope="module")
def swarm(tmp_path_factory, pack_dir):
    """Only a stranger, `donor`, runs experts."""
    with Swarm(tmp_path_factory.mktemp("swarm"), defaults=True) as swarm:
        swarm.origin = swarm.serve("--model", pack_dir, "--open", "--no-exec")
        swarm.donor = swarm.serve("--join", swarm.origin.address, "--hold", "auto", "--metrics", 0)
        yield swarm


@pytest.fixture(autouse=True)
def _no_consent(monkeypatch):
    monkeypatch.delenv("LUMABRI_TRUSTED_PEERS")


def test_yes_lets_a_stranger_compute(swarm):
    before = swarm.donor.metric(ROWS)
    with Terminal("chat", "--tracker", swarm.origin.address, *REMOTE, "--prompt", "Hi") as chat:
        chat.wait_for(QUESTION)
        assert swarm.donor.metric(ROWS) == before
        chat.answer(QUESTION, "y")
        assert chat.exit_status() == 0, chat.text
        assert chat.text.count(QUESTION) == 1
    assert swarm.donor.metric(ROWS) > before


def test_verify_asks_too(swarm, pack_dir, tmp_path):
    swarm.chat("--local", pack_dir, "--receipt", tmp_path / "receipt")
    flags = ("--tracker", swarm.origin.address, "--experts", "remote")
    with Terminal("verify", tmp_path / "receipt", *flags) as verify:
        verify.answer(QUESTION, "y")
        assert verify.exit_status() == 0, verify.text


def test_the_guided_start_asks_too(swarm):
    with Terminal("--role", "chat", *REMOTE) as chat:
        chat.answer("Swarm", swarm.origin.invitation)
        chat.answer(QUESTION, "y")
        chat.wait_for_prompt()


@pytest.mark.parametrize(
    ("flags", "variables"),
    [(("--experts", "local"), {}), ((), {"LUMABRI_TRUSTED_PEERS": "anyone"})],
)
def test_nothing_is_asked_that_is_settled(swarm, flags, variables):
    words = ("--tracker", swarm.origin.address, "--prompt", "Hi", "--max-new", 2, *flags)
    with Terminal("chat", *words, **variables) as chat:
        assert chat.exit_status() == 0, chat.text
        assert QUESTION not in chat.text
