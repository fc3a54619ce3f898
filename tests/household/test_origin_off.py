"""A household whose origin is off. Every setting is as a user gets it, so all work is checked."""

import json

import pytest

from lumabri.engine.fixture import write_fixture
from tests.support.api import serve_api
from tests.support.rogue import Rogue
from tests.support.swarm import Swarm, free_port, wait_until

pytestmark = pytest.mark.system

_NO_LAX = {"LUMABRI_TRUSTED_PEERS": None, "LUMABRI_PUBLISHERS": None}


@pytest.fixture
def household(tmp_path):
    with Swarm(tmp_path / "swarm", defaults=True) as swarm:
        yield swarm


def _ids(response):
    return response.lumabri["token_ids"]


def test_a_returning_chatter_and_a_running_api_answer_from_the_donors(household, pack_dir):
    origin = household.serve("--model", pack_dir)
    donor = Rogue(household, "--join", origin.invitation, "--hold", "auto").wait_until_ready()
    flags, home = ("--tracker", origin.invitation, "--experts", "remote"), household.new_home()
    household.chat(*flags, home=home, max_new=1)
    with serve_api(household.new_home(), *flags, env=_NO_LAX) as api:
        before = _ids(api.chat("A new question"))
        origin.kill()
        called = donor.activations
        assert _ids(api.chat("A new question", max_tokens=24))[: len(before)] == before
        assert donor.activations > called
        state = wait_until(lambda: (s := api.state())["swarm"]["trackers"][0]["silent_s"] and s)
        assert state["swarm"]["health"] == "degraded"

    reply = household.chat(*flags, home=home, prompt="A new question", max_new=12)
    assert reply["token_ids"] == before
    assert reply["rows_checked"] > 0 == reply["rows_unchecked"]
    assert "and the peers last heard of" in reply["stderr"]

    status = household.run("status", "--json", home=donor.home)
    report = json.loads(status.stdout)
    assert (status.returncode, report["trackers"][0]["error"]) == (1, "down")
    assert [peer["status"] for peer in report["models"][0]["view"]["peers"]] == ["down", "ready"]


@pytest.mark.system
def test_no_lie_gets_out_because_the_origin_is_gone(household, pack_dir):
    origin = household.serve("--model", pack_dir)
    liar = Rogue(household, "--join", origin.invitation, "--hold", "auto").wait_until_ready()
    flags, home = ("--tracker", origin.invitation, "--spans", "never"), household.new_home()
    right = household.chat(*flags, home=home)
    origin.kill()
    liar.behave("wrong")

    reply = household.chat(*flags, home=home)
    assert (reply["token_ids"], reply["lies"]) == (right["token_ids"], 1)
    assert liar.key.hex() in (home / "banned_peers").read_text()


@pytest.mark.system
def test_after_pull_a_new_question_is_answered_with_every_server_dead(household, pack_dir):
    origin = household.serve("--model", pack_dir)
    flags, home = ("--tracker", origin.invitation), household.new_home()
    refused = household.run("pull", *flags, home=home, env={"LUMABRI_CACHE_GB": 1e-6})
    assert (refused.returncode, "raise LUMABRI_CACHE_GB" in refused.stderr) == (1, True)
    assert "is all on this disk" in household.run("pull", *flags, home=home).stdout
    origin.kill()

    reply = household.chat(*flags, home=home, prompt="A new question")
    local = household.chat("--local", pack_dir, prompt="A new question")
    assert (reply["logits_sha256"], reply["bytes_fetched"]) == (local["logits_sha256"], 0)


@pytest.mark.system
def test_the_offline_error_names_pull_which_also_mends_damage(household, pack_dir):
    origin = household.serve("--model", pack_dir)
    flags = ("--tracker", origin.invitation)
    pulled, visited = household.new_home(), household.new_home()
    household.chat(*flags, home=visited)
    household.run("pull", *flags, home=pulled)
    file = min(pulled.glob("cache/v1/*/**/experts-*.safetensors"), key=lambda p: -p.stat().st_size)
    whole = file.read_bytes()
    file.write_bytes(bytes([whole[0] ^ 1]) + whole[1:])
    assert household.run("pull", *flags, home=pulled).returncode == 0
    assert file.read_bytes() == whole
    origin.kill()

    failed = household.run("chat", *flags, "--prompt", "A new question", home=visited)
    assert (failed.returncode, "`lumabri pull` fetches" in failed.stderr) == (1, True)


@pytest.mark.system
def test_a_refused_pull_leaves_the_version_that_was_pulled(household, pack_dir, tmp_path):
    flags, home = ("--port", free_port(), "--model-name", "tiny"), household.new_home()
    origin = household.serve("--model", pack_dir, *flags)
    tracker = "--tracker", origin.invitation
    household.run("pull", *tracker, home=home)
    origin.stop()
    newer = write_fixture(tmp_path / "next", seed=1)
    origin = household.serve("--model", newer, *flags, home=origin.home)
    refused = household.run("pull", *tracker, home=home, env={"LUMABRI_CACHE_GB": 1e-6})
    assert "raise LUMABRI_CACHE_GB" in refused.stderr
    origin.kill()
    assert household.chat(*tracker, home=home, max_new=1)["bytes_fetched"] == 0
