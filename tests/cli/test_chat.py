"""`lumabri chat` on the tiny model, from scripts and in a real pty."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

import lumabri
from tests.support.api import serve_api
from tests.support.conversations import DATE
from tests.support.rogue import Rogue
from tests.support.swarm import LUMABRI, Swarm, free_port
from tests.support.terminal import Terminal

SEEDED = ("--seed", 7, "--temperature", 0.8, "--top-k", 40, "--max-new", 12, "--date", DATE)
QUESTIONS = ["Hello there", "And 日本語 🙂?", "/not a command"]


@pytest.fixture
def run(tmp_path):
    return Swarm(tmp_path).run


@pytest.fixture(scope="module")
def origin(tmp_path_factory, pack_dir):
    with Swarm(tmp_path_factory.mktemp("swarm")) as swarm:
        swarm.run("key", "--out", swarm.folder / "operator")
        flags = ("--model", pack_dir, "--key", swarm.folder / "operator.key")
        origin = swarm.serve(*flags, "--model-name", "first")
        swarm.serve(*flags, "--model-name", "second", "--join", origin.address)
        yield origin


def through_python(pack_dir):
    messages, summaries = [{"role": "system", "content": "Be brief."}], []
    with lumabri.load(pack_dir) as model:
        for question in QUESTIONS:
            messages.append({"role": "user", "content": question})
            reply = model.chat(messages, seed=7, temperature=0.8, top_k=40, max_new=12, date=DATE)
            messages.append({"role": "assistant", "content": reply.read()})
            summaries.append(reply.summary())
    return messages, summaries


@pytest.mark.parametrize(
    "pack", ["pack_dir", pytest.param("granite_pack", marks=pytest.mark.granite)]
)
def test_one_conversation_is_the_same_everywhere(pack, request, run, tmp_path):
    pack_dir = request.getfixturevalue(pack)
    messages, summaries = through_python(pack_dir)
    flags = ("chat", "--local", pack_dir, "--system", "Be brief.", *SEEDED)
    typed = [re.sub("^/", "//", question) for question in QUESTIONS]

    piped = run(*flags, "--json", stdin="\ufeff" + "\r\n\r\n".join(typed)).stdout.splitlines()
    assert [(r["prompt_ids"], r["token_ids"], r["text"]) for r in map(json.loads, piped)] == [
        (summary.prompt_ids, summary.token_ids, summary.text) for summary in summaries
    ]

    with serve_api(tmp_path / "api", "--local", pack_dir) as api:
        for turn, summary in enumerate(summaries, start=1):
            extra = {"top_k": 40}
            reply = api.chat(messages[: 2 * turn], extra, seed=7, temperature=0.8)
            assert reply.lumabri["prompt_ids"] == summary.prompt_ids
            assert reply.choices[0].message.content == summary.text

    with Terminal(*flags) as chat:
        for question, summary in zip(typed, summaries, strict=True):
            assert "tok/s" in chat.enter(question)
            stats = chat.enter("/stats")
            assert f"{len(summary.prompt_ids)} tokens" in stats
            assert summary.logits_sha256 in stats  # which any other prompt id would change
        chat.enter(f"/save {tmp_path}/chat.json")
    assert json.loads((tmp_path / "chat.json").read_text())["messages"] == messages


def test_a_pipe_gets_the_answer_alone_and_inert(pack_dir, run):
    flags = ("chat", "--local", pack_dir, "--seed", 1, "--temperature", 5, "--max-new", 100)
    text = json.loads(run(*flags, "--prompt", "a\nb", "--json").stdout)["text"]
    result = run(*flags, "--prompt", "-", stdin="a\nb")
    assert re.search("[\x00-\x08]", text), "the seed must give some control character"
    assert not re.search("[\x00-\x08\x0b-\x1f\x7f-\x9f]", result.stdout)
    assert re.findall(r"\w", result.stdout) == re.findall(r"\w", text)
    assert "tok/s" in result.stderr
    assert run(*flags, "--prompt", "a\nb", env={"PYTHONIOENCODING": "ascii"}).returncode == 0


def test_a_script_loads_no_network_or_terminal_library(pack_dir):
    flags = ["chat", "--local", pack_dir, "--prompt", "Hi", "--max-new", "1", "--json"]
    command = [sys.executable, "-X", "importtime", *LUMABRI[1:], *flags]
    log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    loaded = set(re.findall(r"\| +(\w+)$", log, re.MULTILINE))
    assert "numpy" in loaded
    assert not loaded & {"grpc", "rich", "prompt_toolkit", "markdown_it", "pygments", "llguidance"}


def test_a_full_context_drops_the_oldest_turns_and_says_so(pack_dir, run, tmp_path):
    lines = [f"question number {n}, which takes up some room" for n in range(8)] + [
        f"/save {tmp_path}/all.json"
    ]
    flags = ("chat", "--local", pack_dir, "--ctx", 256, *SEEDED, "--json")
    result = run(*flags, stdin="\n".join(lines))
    replies = [json.loads(line) for line in result.stdout.splitlines()]
    drops = sum(reply["dropped"] > 0 for reply in replies)
    assert len(replies) == 8
    assert 0 < drops == result.stderr.count("The context is full") < 5
    assert len(json.loads((tmp_path / "all.json").read_text())["messages"]) == 16


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("", "give --tracker"),
        ("--local {pack} --tracker 127.0.0.1:1", "leave out either"),
        ("--tracker 127.0.0.1:1 --quant q4", "--quant with --local"),
        ("--tracker 127.0.0.1:{port}", "127.0.0.1:{port}"),
        ("--local {pack} --role compute", "lends to a swarm"),
        ("--local {pack} --donate 1", "--role disk"),
        ("--local {pack} --engine e --seed 1", "cannot honour --seed"),
        ("--local {pack} --ctx 4", "--ctx"),
        # These are refused before the model is looked for.
        ("--local ./nowhere --date tomorrow", "YYYY-MM-DD"),
        ("--local ./nowhere --temperature nan", "temperature is nan"),
        ("--local ./nowhere --presence-penalty 3", "from -2 to 2"),
        ("--local ./nowhere --repetition-penalty 0", "from 0.01 to 100"),
        ("--local ./nowhere --receipt {pack}/tokenizer.json", "other than a receipt"),
        ("--local ./nowhere --engine e --receipt r", "cannot honour --receipt"),
        ("--local ./nowhere --quant f32 --device cuda", "f32"),
    ],
)
def test_bad_input_names_its_remedy(pack_dir, run, flags, complaint):
    values = {"pack": pack_dir, "port": free_port()}
    result = run("chat", "--prompt", "Hello", *flags.format(**values).split())
    assert (result.returncode, result.stdout) == (1, "")
    assert complaint.format(**values) in result.stderr


@pytest.mark.parametrize("flags", [("--prompt", "-"), ()])
def test_endless_input_is_refused(pack_dir, flags):
    with Path("/dev/zero").open("rb") as zeros:
        command = [*LUMABRI, "chat", "--local", pack_dir, *flags]
        result = subprocess.run(command, stdin=zeros, capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stderr.endswith("is over 16 MiB; shorten it\n")


def test_a_negative_seed_repeats_a_reply_as_any_other(pack_dir, run):
    flags = ("--prompt", "Hi", "--seed", -7, "--max-new", 1, "--json")
    assert json.loads(run("chat", "--local", pack_dir, *flags).stdout)["seed"] == -7


def test_a_script_stops_at_an_unknown_command(pack_dir, run):
    result = run("chat", "--local", pack_dir, "--json", stdin="/bogus\nHello\n")
    assert (result.returncode, result.stdout) == (1, "")


def test_a_swarm_chat_shows_its_peers_and_switches_models(origin):
    flags = ("chat", "--tracker", origin.invitation, "--model", "first", "--experts", "remote")
    with Terminal(*flags, *SEEDED) as chat:
        assert re.search(
            r"tok/s · 1 peer · (sampled, the rest )?taken on trust", chat.enter("Hello")
        )
        assert chat.text.count("can read this conversation") == 1
        assert re.search(r"Round trips .*Peers' compute .*Local", chat.enter("/stats"), re.DOTALL)
        chat.type("/swarm\r")
        chat.wait_for("press any key")
        assert re.search(r"1 +ready +[\d.]+ ms .* vouched +[\d,]+ +direct", chat.text)
        assert "▆▆ covered once" in chat.text
        assert origin.key.hex()[:8] not in chat.text
        chat.type("q")
        assert chat.enter("/model") == "* first\n  second"
        assert "error" in chat.enter("/model third")
        assert "tok/s" in chat.enter("Still there?")
        assert "Chatting with second" in chat.enter("/model second")
        assert "tok/s" in chat.enter("And you?")
        assert chat.text.count("can read this conversation") == 1
        chat.type("/quit\r")
        assert chat.exit_status() == 0


def test_the_chat_says_who_reads_it_and_that_a_member_s_results_were_checked(pack_dir, tmp_path):
    with Swarm(tmp_path, defaults=True) as swarm:
        origin = swarm.serve("--model", pack_dir, "--layers", "0,1")
        flags = ("chat", "--tracker", origin.invitation, "--spans", "never", *SEEDED)
        with Terminal(*flags, "--experts", "remote") as chat:
            chat.wait_for_prompt()
            assert "The origin and vouched peers can read" in chat.text
            swarm.serve("--join", origin.invitation, "--layers", "2,3")
            assert re.search("2 peers · sampled, the rest taken on trust", chat.enter("Hello"))
            assert re.search(r"Sampled +[\d,]+ rows.*\nOn trust +[\d,]+ rows", chat.enter("/stats"))
            chat.enter("Again")
            assert chat.text.count("Other members of this swarm can read") == 1
            assert chat.text.count("can read this conversation") == 2


def test_a_caught_lie_leaves_the_local_reply_on_the_screen(pack_dir, swarm):
    with Terminal("chat", "--local", pack_dir, *SEEDED) as chat:
        expected, _ = chat.enter("Hello").rsplit("\n\n", 1)
    origin = swarm.serve("--model", pack_dir, "--no-exec")
    Rogue(swarm, "--join", origin.address, "--hold", 64, fault="wrong").wait_until_ready()
    with Terminal("chat", "--tracker", origin.invitation, "--spans", "never", *SEEDED) as chat:
        shown, footer = chat.enter("Hello").rsplit("\n\n", 1)
    assert shown.endswith(f"\n{expected}")
    assert "gave a wrong result" in shown
    assert "1 wrong result caught and replaced" in footer
