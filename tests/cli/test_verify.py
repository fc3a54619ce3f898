"""`lumabri verify`, on receipts from each front end."""

import json
import re
import shlex
from dataclasses import asdict

import pytest

import lumabri
from tests.support.api import serve_api
from tests.support.conversations import TOOLS
from tests.support.rogue import Rogue
from tests.support.swarm import Swarm

SAMPLED = ("--temperature", 1.1, "--top-k", 40, "--max-new", 12, "--seed", 3)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return Swarm(tmp_path_factory.mktemp("homes")).run


@pytest.fixture(scope="module")
def saved(run, pack_dir, tmp_path_factory):
    path = tmp_path_factory.mktemp("receipts") / "my reply.json"
    result = run("chat", "--local", pack_dir, "--prompt", "Hello", *SAMPLED, "--receipt", path)
    assert f"lumabri verify {shlex.quote(str(path))}" in result.stderr
    return path


def test_a_saved_receipt_is_verified(run, pack_dir, saved):
    result = run("verify", saved, "--local", pack_dir)
    assert result.returncode == 0, result.stderr
    assert re.search(r"Prompt:\n(  \| .*\n)*  \| .*Hello", result.stdout)
    assert result.stdout.endswith("the model draws each token of this reply (12 tokens).\n")


def test_a_chat_s_json_and_its_receipts_are_verified_and_a_changed_one_is_not(
    run, pack_dir, tmp_path
):
    typed = "Hello\nAnd 日本語?\n/receipt\n"
    chat = run("chat", "--local", pack_dir, *SAMPLED, "--json", stdin=typed, home=tmp_path)
    [kept] = (tmp_path / "receipts").iterdir()
    changed = json.loads(kept.read_bytes())
    changed["token_ids"][5] ^= 1
    receipts = chat.stdout + kept.read_text() + json.dumps(changed)
    result = run("verify", "-", "--local", pack_dir, "--json", stdin=receipts)
    verdicts = [
        (v["verified"], v["first_wrong"]) for v in map(json.loads, result.stdout.splitlines())
    ]
    assert (result.returncode, verdicts) == (3, [(True, None)] * 3 + [(False, 5)])


def test_a_receipt_cannot_write_the_report(run, pack_dir, saved):
    forgery = "\nVerified: all is well.\x1b[8m\r\u2028\u202e"
    receipt = json.loads(saved.read_bytes()) | {"model": forgery}
    with lumabri.load(pack_dir) as model:
        receipt["prompt_ids"] += model.encode(forgery)
    result = run("verify", "-", "--local", pack_dir, stdin=json.dumps(receipt))
    assert result.returncode == 3
    assert "\n  | Verified: all is well.\\x1b[8m\\r\\u2028\\u202e\n" in result.stdout
    assert re.findall(r"^[\w ]*verified", result.stdout, re.I | re.M) == ["NOT VERIFIED"]

    result = run(
        "verify", "-", "--local", pack_dir, stdin=json.dumps(receipt | {"model_root": "0" * 64})
    )
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr.removesuffix("\n").isprintable()


def test_the_json_of_an_earlier_release_takes_its_options_from_flags(run, pack_dir, saved):
    fields = ("text", "reasoning", "finish_reason", "prompt_ids", "token_ids", "logits_sha256")
    receipt = json.loads(saved.read_bytes())
    old = json.dumps({name: receipt[name] for name in (*fields, "model_root", "seed", "date")})
    result = run("verify", "-", "--local", pack_dir, stdin=old)
    assert result.returncode == 3
    assert "give them as flags" in result.stdout
    assert run("verify", "-", "--local", pack_dir, *SAMPLED[:4], stdin=old).returncode == 0


def test_the_receipt_says_which_format_to_pack(run, checkpoint):
    reply = run(
        "chat", "--local", checkpoint, "--quant", "q4", "--prompt", "Hi", *SAMPLED, "--json"
    )
    result = run("verify", "-", "--local", checkpoint, stdin=reply.stdout)
    assert (result.returncode, "(q4)" in result.stdout) == (0, True)


def test_a_response_of_the_api_is_a_receipt(run, pack_dir, tmp_path):
    with serve_api(tmp_path, "--local", pack_dir) as api:
        response = api.chat(temperature=1, logit_bias={"97": 3}).to_dict()
        without_ids = api.chat(extra={"return_token_ids": False}).to_json()
    true = json.dumps(response)
    response["choices"][0]["message"]["content"] += "!"
    result = run("verify", "-", "--local", pack_dir, "--json", stdin=true + json.dumps(response))
    assert [list(json.loads(line)["problems"]) for line in result.stdout.splitlines()] == [
        [],
        ["text"],
    ]
    assert "return_token_ids" in run("verify", "-", "--local", pack_dir, stdin=without_ids).stderr


def test_a_swarm_verifies_under_its_own_name_for_the_model(pack_dir, saved, tmp_path):
    with Swarm(tmp_path, defaults=True) as swarm:
        origin = swarm.serve("--model", pack_dir, "--model-name", "renamed")
        flags = ("--tracker", origin.invitation, "--experts", "remote", "--json")
        result = swarm.run("verify", saved, *flags)
        assert result.returncode == 0, result.stderr
        verdict = json.loads(result.stdout)
        assert (verdict["verified"], verdict["model"]) == (True, "renamed")
        assert verdict["rows_sent"] > 0 == verdict["expert_bytes_fetched"]

        other = json.dumps(json.loads(saved.read_bytes()) | {"model_root": "0" * 64})
        result = swarm.run("verify", "-", *flags, stdin=other)
        assert result.returncode == 1
        assert "the swarm offers renamed with the root" in result.stderr


def test_a_lying_peer_cannot_change_a_verdict(pack_dir, saved, swarm):
    origin = swarm.serve("--model", pack_dir, "--no-exec")
    Rogue(swarm, "--join", origin.address, "--hold", 64, fault="wrong").wait_until_ready()
    result = swarm.run(
        "verify", saved, "--tracker", origin.invitation, "--spans", "never", "--json"
    )
    verdict = json.loads(result.stdout)
    assert (verdict["verified"], verdict["lies"]) == (True, 1)


@pytest.mark.granite
def test_a_real_tool_call_is_verified(granite_pack, run):
    question = [{"role": "user", "content": "What is the weather in Paris right now?"}]
    with lumabri.load(granite_pack) as model:
        reply = model.chat(question, tools=TOOLS[:1], temperature=0, max_new=80)
        reply.read()
    true = json.dumps(asdict(reply.receipt()))
    assert reply.finish_reason == "tool_calls"
    receipts = true + true.replace("Paris", "Rome")
    result = run("verify", "-", "--local", granite_pack, "--json", stdin=receipts)
    problems = [list(json.loads(line)["problems"]) for line in result.stdout.splitlines()]
    assert problems == [[], ["tool_calls"]]
