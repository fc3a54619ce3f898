"""What every verb has in common: however it fails, there is no traceback."""

import subprocess
import sys

import pytest

from lumabri.errors import BadInput
from tests.support.swarm import Swarm

CTRL_C_DURING_IMPORTS = """
import signal, sys
from lumabri.cli import main
sys.addaudithook(
    lambda event, details: event == "import"
    and details[0].startswith("lumabri.")
    and signal.raise_signal(signal.SIGINT)
)
getattr(main, sys.argv.pop(1))()
"""


@pytest.mark.parametrize("entry", ["main", "server", "chat", "expert_node"])
def test_ctrl_c_before_a_command_has_loaded(entry):
    command = [sys.executable, "-c", CTRL_C_DURING_IMPORTS, entry]
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert (result.returncode, result.stderr.strip()) == (1, "Aborted!")


@pytest.mark.parametrize("verb", [("pack",), ("needs",), ("chat", "--local")])
@pytest.mark.parametrize("path", ["a" * 300, "~nobody-here/tiny"], ids=["long", "tilde"])
def test_a_path_that_cannot_be_looked_up(tmp_path, verb, path):
    result = Swarm(tmp_path).run(*verb, path)
    assert result.returncode == 1
    assert result.stderr.startswith("error: ")
    assert path in result.stderr


INVITATION = f"lumabri://127.0.0.1:9/{'a' * 64}/{'b' * 64}/s3cret-word"


@pytest.mark.parametrize(
    ("words", "status"),
    [
        ((), 2),
        (("serve",), 2),
        (("chat",), 2),
        (("status",), 2),
        (("chat", "--max-new"), 2),
        (("serve", "--model"), 1),
        (("chat", "--local"), 1),
        (("verify",), 1),
    ],
)
def test_an_error_never_shows_the_token_of_a_misplaced_invitation(tmp_path, words, status):
    result = Swarm(tmp_path).run(*words, INVITATION)
    assert result.returncode == status
    assert "/127.0.0.1:9/..." in result.stderr
    assert "s3cret" not in result.stdout + result.stderr


@pytest.mark.parametrize(
    "given", [INVITATION.upper(), f"{INVITATION}/,{INVITATION}", "lumabri://host:9/s3cret"]
)
def test_a_mistyped_invitation_is_cut_short_too(given):
    start = given[: given.index(":9/") + 3]
    assert str(BadInput(f"no folder {given!r}; try again")) == f"no folder '{start}...'; try again"
