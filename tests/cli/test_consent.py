"""In an open swarm, a stranger computes only for a user who has agreed."""

import pytest

import lumabri
from tests.support.swarm import Swarm
from tests.support.terminal import Terminal

pytestmark = pytest.mark.system

QUESTION = "Let them compute for this chat?"
REMEDY = "LUMABRI_TRUSTED_PEERS=anyone"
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


def work_done(swarm):
    return sum(swarm.donor.metric(f"lumabri_{kind}_rows_total") for kind in ("expert", "span"))


def test_yes_lets_a_stranger_compute(swarm):
    before = work_done(swarm)
    with Terminal("chat", "--tracker", swarm.origin.address, *REMOTE, "--prompt", "Hi") as chat:
        chat.wait_for(QUESTION)
        assert work_done(swarm) == before
        chat.answer(QUESTION, "y")
        assert chat.exit_status() == 0, chat.text
        assert chat.text.count(QUESTION) == 1
    assert work_done(swarm) > before


def test_verify_asks_too(swarm, pack_dir, tmp_path):
    swarm.chat("--local", pack_dir, "--receipt", tmp_path / "receipt")
    flags = ("--tracker", swarm.origin.address, "--experts", "remote")
    with Terminal("verify", tmp_path / "receipt", *flags) as verify:
        verify.answer(QUESTION, "y")
        assert verify.exit_status() == 0, verify.text


@pytest.mark.parametrize("answer", ["", "n"])
def test_no_is_the_default_and_sends_nothing(swarm, answer):
    before = work_done(swarm)
    with Terminal("chat", "--tracker", swarm.origin.address, *REMOTE, "--prompt", "Hi") as chat:
        chat.answer(QUESTION, answer)
        assert chat.exit_status() == 1
        assert REMEDY in chat.raw.partition("error:")[2]
    assert work_done(swarm) == before


def test_pipes_and_python_are_never_asked(swarm):
    before, tracker = work_done(swarm), swarm.origin.invitation
    piped = swarm.run("chat", "--tracker", tracker, *REMOTE, "--prompt", "Hi", stdin="y\n")
    assert (piped.returncode, piped.stdout) == (1, "")
    assert REMEDY in piped.stderr
    assert QUESTION not in piped.stderr
    with (
        pytest.raises(lumabri.Unavailable, match=REMEDY),
        lumabri.connect(tracker, experts="remote") as model,
    ):
        list(model.chat([{"role": "user", "content": "Hi"}], max_new=2))
    assert swarm.chat("--tracker", tracker, "--spans", "auto")["rows_sent"] == 0
    assert work_done(swarm) == before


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
