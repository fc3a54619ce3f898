"""The chat in a real pty, with replies that the test dictates."""

import json
import re
import signal
import subprocess
import sys
import termios
from subprocess import PIPE

import pytest

from lumabri.settings import Settings
from tests.support.terminal import Terminal

RECITE = '[{"recite": true}]'


def scripted(*flags, **options):
    return Terminal(*flags, module="tests.support.scripted_chat", **options)


def script(**steps):
    return json.dumps([{name: value} for name, value in steps.items()])


def saved_messages(chat):
    chat.enter("/save test")
    return json.loads((Settings.load().home / "chats/test.json").read_text())["messages"]


@pytest.fixture
def chat():
    with scripted() as terminal:
        terminal.wait_for_prompt()
        yield terminal


def test_ctrl_c_stops_the_reply_and_keeps_the_conversation(chat):
    jobs = [{"job": ["Reading the prompt", 300, 1200]}, {"job": ["Fetching", 5, 5]}]
    chat.type(json.dumps([{"say": "half a"}, *jobs, {"hang": True}]) + "\r")
    chat.wait_until(lambda: re.search("half a\n\n. ━{5}─{15} 300/1,200 Reading", chat.text))
    chat.type("\x03")
    chat.wait_for("1 token · stopped")
    assert "300/1,200" not in chat.text
    assert "heard user assistant user" in chat.enter(RECITE)
    assert saved_messages(chat)[1]["content"] == "half a"
    chat.type("\x04")
    assert chat.exit_status() == 0
    assert termios.tcgetattr(chat.child.child_fd)[3] & termios.ECHO
    assert not chat.screen.cursor.hidden


def test_a_second_ctrl_c_leaves_a_reply_that_will_not_stop(chat):
    chat.type(script(freeze=True) + "\r")
    chat.wait_for("Ctrl-C stops the reply")
    chat.type("\x03")
    chat.wait_for("Stopping")
    chat.type("\x03")
    assert chat.exit_status() != 0
    assert termios.tcgetattr(chat.child.child_fd)[3] & termios.ECHO
    assert not chat.screen.cursor.hidden


@pytest.mark.parametrize("flags", [(), ("--plain",)])
def test_ctrl_c_outside_a_reply_keeps_the_conversation(flags):
    with scripted(*flags) as chat:
        chat.wait_for(">>>")
        chat.type(script(say="first") + "\r")
        chat.wait_until(lambda: re.search("1 token\\s+>>>", chat.text))
        chat.type("\x03")
        chat.wait_until(lambda: re.search(r"/quit leaves the chat.\s+>>>", chat.text))
        chat.type("stall\r")
        chat.wait_for("stalling")
        chat.type("\x03")
        chat.wait_until(lambda: re.search(r"Stopped.\s+>>>", chat.text))
        chat.type(RECITE + "\r")
        chat.wait_for("heard user assistant user")


def test_ctrl_c_ends_a_script():
    command = [sys.executable, "-m", "tests.support.scripted_chat", "--plain"]
    with subprocess.Popen(command, stdin=PIPE, stdout=PIPE, text=True) as process:
        print(script(say="x", hang=True), RECITE, sep="\n", file=process.stdin, flush=True)
        assert process.stdout.read(1) == "x"
        process.send_signal(signal.SIGINT)
        assert (process.communicate()[0], process.returncode) == ("\n", 130)


def test_notices_and_keys_do_not_disturb_a_reply_taller_than_the_screen():
    first, second = ("".join(f"- L{n}\n" for n in range(start, start + 20)) for start in (0, 20))
    steps = [{"say": first}, {"warn": "peer 2 left\x1b[2J"}, {"say": second}, {"hang": True}]
    with scripted(columns=30, rows=8) as chat:
        chat.wait_for_prompt()
        chat.type(json.dumps(steps) + "\r")
        chat.wait_for("• L39")
        chat.type("\r\r\r\x03")
        chat.wait_for("stopped")
        assert re.findall(r"• L(\d+)", chat.text) == [str(n) for n in range(40)]
        assert chat.text.count("peer 2 left\ufffd[2J") == 1


def test_reasoning_is_dimmed_and_wide_characters_survive(chat):
    shown = chat.enter(script(think="pondering", say="日本語 🙂 **yes**"))
    assert shown.endswith("pondering\n\n日本語 🙂 yes\n\n1 token")
    assert "\x1b[2;3mpondering" in chat.raw


def test_unchecked_text_is_dimmed_and_leaves_no_trace_when_it_is_taken_back():
    lie = "".join(f"\n\nforged {n}" for n in range(30))
    steps = [
        {"say": "Sound"},
        {"unchecked": " maybe\x1b[2J"},
        {"until": "first"},
        {"unchecked": lie},
        {"until": "second"},
        {"unchecked": ""},
        {"say": " and true."},
    ]
    with scripted(rows=10) as chat:
        chat.wait_for_prompt()
        chat.type(json.dumps(steps).replace("forged", "\\u0066orged") + "\r")
        chat.wait_for("Sound maybe\ufffd[2J\n\n")
        assert "Sound\x1b[2m maybe" in chat.raw
        (Settings.load().home / "first").touch()
        chat.wait_until(lambda: re.search("forged 29\n\n. Checking", chat.text))
        (Settings.load().home / "second").touch()
        chat.wait_until(lambda: re.search(r"\]\n\nSound and true.\n\n2 tokens\s+>>>", chat.text))
        assert "forged" not in chat.text
        assert saved_messages(chat)[1]["content"] == "Sound and true."


@pytest.mark.parametrize("ending", [{"hang": True}, {"fail": "gone"}])
def test_unchecked_text_goes_with_a_reply_that_is_cut_short(chat, ending):
    steps = [{"unchecked": "forged"}, {"until": "seen"}, ending]
    chat.type(json.dumps(steps).replace("forged", "\\u0066orged") + "\r")
    chat.wait_for("forged")
    (Settings.load().home / "seen").touch()
    if "hang" in ending:
        chat.type("\x03")
    chat.wait_until(lambda: re.search(r"(stopped|error: gone)\s+>>>", chat.text))
    assert "forged" not in chat.text


def test_a_pipe_gets_no_unchecked_text():
    command = [sys.executable, "-m", "tests.support.scripted_chat", "--plain"]
    with subprocess.Popen(command, stdin=PIPE, stdout=PIPE, stderr=PIPE, text=True) as process:
        print(script(unchecked="forged", say="x", until="read"), file=process.stdin, flush=True)
        assert process.stdout.read(1) == "x"
        (Settings.load().home / "read").touch()
        assert process.communicate() == ("\n", "1 token\n")


def test_saving_over_another_conversation_keeps_both(chat):
    chat.enter(script(say="first"))
    chat.enter("/save notes")
    chat.enter(RECITE)
    chat.enter("/save notes")
    chat.enter("/system Be brief.")
    assert "other conversation" not in chat.enter("/save notes")
    chat.enter("/reset")
    chat.enter(script(say="second"))
    assert "The other conversation that had this name is now" in chat.enter("/save notes")
    assert chat.enter("/load").split() == ["notes", "notes.1"]
    assert "first" in chat.enter("/load notes.1")
    assert "second" in chat.enter("/load notes")


def test_a_failed_reply_ends_neither_the_chat_nor_the_order_of_roles(chat):
    assert "error: [red]gone\ufffd]0;" in chat.enter(script(say="so", fail="[red]gone\x1b]0;"))
    assert "error: [red]gone" in chat.enter("/retry")
    assert [message["role"] for message in saved_messages(chat)] == ["user"]
    assert chat.enter(RECITE).startswith("heard user\n")


def test_commands_shape_what_the_model_hears(chat):
    assert "nothing to retry" in chat.enter("/retry")
    assert "did you mean /reset?" in chat.enter("/rest")
    assert "was not sent" in chat.enter("/etc/passwd is what?")
    assert "takes nothing" in chat.enter("/reset everything")
    chat.enter("/SYSTEM Be brief.")
    assert "Be brief." in chat.enter("/system")
    assert chat.enter(RECITE).startswith("heard system user\n")
    assert chat.enter("/retry").startswith("heard system user\n")
    assert "Saved 3 messages" in chat.enter("/save first try")
    chat.enter("/reset")
    chat.enter("/system off")
    assert chat.enter(RECITE).startswith("heard user\n")
    chat.enter("/reset")
    assert "nothing to save" in chat.enter("/save first try")
    assert chat.enter("/load") == "first try"
    assert "heard system user" in chat.enter("/load first try")
    assert chat.enter(RECITE).startswith("heard system user assistant user\n")
    listed = re.findall(r"^/(\w+)", chat.enter("/help"), re.MULTILINE)
    assert " ".join(listed) == "swarm stats model system retry reset save load receipt help quit"
    chat.type("/exit\r")
    assert chat.exit_status() == 0


def test_only_a_slash_that_would_begin_a_command_is_doubled(chat):
    for typed in ("//etc is what?", "// a comment", "/// another"):
        chat.enter(typed)
    heard = [message["content"] for message in saved_messages(chat)[::2]]
    assert heard == ["/etc is what?", "// a comment", "/// another"]


def test_editing_pasting_completion_and_history(chat):
    chat.enter('\x1b[200~[{"say":\r"pasted"}]\x1b[201~')
    chat.enter('[{"say":\x1b\r"typed"}]')
    chat.enter('"""[{"say":\r"quoted"}]"""')
    chat.enter('{"say": "edited"}]\x01[')
    assert [message["content"] for message in saved_messages(chat)[::2]] == [
        '[{"say":\n"pasted"}]',
        '[{"say":\n"typed"}]',
        '[{"say":\n"quoted"}]',
        '[{"say": "edited"}]',
    ]
    chat.type("/sw")
    chat.wait_for("Watch the peers")
    chat.type("\t\r")
    chat.wait_for("No peer computes")
    with scripted() as later:
        later.wait_for_prompt()
        later.type("\x12edited")
        later.wait_for('[{"say": "edited"}]')
    assert (Settings.load().home / "history").stat().st_mode & 0o077 == 0


def test_the_prompt_takes_one_line_of_a_narrow_screen():
    with scripted(columns=30) as chat:
        chat.wait_for_prompt()
        assert chat.screen.all_lines()[-1] == ">>> Send a message"


def test_no_color():
    with scripted(NO_COLOR="1") as chat:
        assert "def f(): pass" in chat.enter(script(say="# Title\n```python\ndef f(): pass\n```"))
        chat.enter("/help")
        chat.enter("/nonsense")
    codes = {code for run in re.findall(r"\x1b\[([\d;]*)m", chat.raw) for code in run.split(";")}
    assert codes <= {"", "0", "1", "2", "3", "4", "7"}


def test_plain_writes_no_escape_sequence():
    with scripted("--plain") as chat:
        chat.wait_for(">>>")
        chat.type(script(think="hm", say="**raw**\x1b[31m") + "\r/help\r/quit\r")
        assert chat.exit_status() == 0
    assert "hm\n**raw**\ufffd[31m\n" in chat.text
    assert "\x1b" not in chat.raw
