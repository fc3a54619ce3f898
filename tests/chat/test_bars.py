import io
import sys

import pytest

from lumabri import terminal
from lumabri.cli.shared.progress import show_progress
from tests.support.swarm import wait_until
from tests.support.terminal import Screen

LABEL = "Downloading ibm-granite/granite-3.1-1b-a400m-instruct"


class Tty(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(terminal, "_PATIENCE_S", 0)


@pytest.mark.parametrize("columns", [50, 80])
def test_a_bar_keeps_its_figures_and_leaves_no_trace(impatient, monkeypatch, columns):
    monkeypatch.setenv("COLUMNS", str(columns))
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", tty := Tty())

    def shown():
        screen = Screen(columns, 10)
        screen.feed(tty.getvalue().replace("\n", "\r\n"))
        return "\n".join(screen.all_lines())

    with show_progress() as progress:
        progress(LABEL, 1_335_000_000, 2_670_000_000)
        wait_until(lambda: "1,335/2,670 MB" in shown() and "━" in shown(), timeout_s=20)
        progress(LABEL, 2_670_000_000, 2_670_000_000)
        assert shown() == ""


def test_without_a_terminal_a_job_is_one_line(impatient, capsys):
    with show_progress() as progress:
        for done in range(4):
            progress("Reading\x1b", done, 3)
    assert capsys.readouterr().err == "Reading\ufffd (0/3)\n"
