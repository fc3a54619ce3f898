"""What was written against a release still runs, and what was stored with one still opens."""

import json
import re
import shutil
import tarfile

import pytest

from lumabri.engine.families import glm_moe_dsa
from lumabri.settings import Settings
from tests.promises import packs
from tests.promises.record import NAME, PACK, RELEASES
from tests.promises.surface import surface
from tests.support.manual import REPOSITORY
from tests.support.terminal import Terminal

# Names that were taken away on purpose. The changelog must give the upgrade step for each.
RETIRED = {"--exec-cache", "LUMABRI_ROLE_LISTEN"}


@pytest.fixture(scope="module", params=sorted(path.name for path in RELEASES.iterdir()))
def release(request):
    return RELEASES / request.param


@pytest.fixture(scope="module")
def stored(release, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    with tarfile.open(release / "stored.tar.xz") as archive:
        archive.extractall(folder, filter="tar")
    return folder


@pytest.fixture
def kept(stored, tmp_path):
    """A copy of the homes, and of the one pack that they know, for a test to change."""
    shutil.copytree(stored, tmp_path / "kept", ignore=shutil.ignore_patterns("packs"))
    shutil.copytree(stored / PACK, tmp_path / "kept" / PACK)
    return tmp_path / "kept"


@pytest.fixture
def facts(kept):
    return json.loads((kept / "facts.json").read_text())


def test_nothing_has_left_the_surface(release, stored, swarm):
    promised = set((release / "surface.txt").read_text().splitlines())
    origin = swarm.serve("--model", stored / PACK, "--model-name", NAME)
    gone = promised - surface(stored / PACK, origin.address)
    assert sorted(fact for fact in gone if RETIRED.isdisjoint(fact.split())) == []


@pytest.mark.parametrize("name", sorted(RETIRED))
def test_a_retired_name_has_its_upgrade_step(name):
    changelog = (REPOSITORY / "CHANGELOG.md").read_text()
    assert re.search(name.removeprefix("LUMABRI_"), changelog, re.I)


def test_every_pack_gives_the_same_bits(release, stored, monkeypatch):
    """Unless they were wrong. Such a fault is put back here, to show that nothing else changed."""
    monkeypatch.setattr(glm_moe_dsa.Model, "latent_eps", 1e-6)
    recorded = json.loads((release / "logits.json").read_text())
    assert {pack.name: packs.results(pack) for pack in (stored / "packs").iterdir()} == recorded


@pytest.mark.parametrize("signing", [("--signature", "model.sig"), ("--key", "operator.key")])
def test_an_origin_keeps_its_identity_and_its_version(kept, facts, swarm, signing):
    model = ("--model", kept / PACK, "--model-name", NAME)
    origin = swarm.serve(*model, signing[0], kept / signing[1], home=kept / "origin")
    assert origin.key.hex() == facts["origin"]
    flags = ("--tracker", origin.address, "--pubkey", kept / "operator.pub", "--experts", "local")
    reply = swarm.chat(*flags, home=kept / "chatter")
    assert (reply["logits_sha256"], reply["bytes_fetched"]) == (facts["reply"], 0)
    assert "older" not in reply["stderr"]


def test_a_ban_holds_until_its_line_is_deleted(kept, facts, swarm):
    model = ("--model", kept / PACK, "--model-name", NAME, "--signature", kept / "model.sig")
    origin, home = swarm.serve(*model, home=kept / "origin"), kept / "chatter"
    flags = ("--tracker", origin.address, "--pubkey", kept / "operator.pub", "--experts", "remote")
    refused = swarm.run("chat", *flags, "--prompt", "Hello", home=home)
    assert (refused.returncode, refused.stdout) == (1, "")

    bans = home / "banned_peers"
    bans.write_text(bans.read_text().replace(facts["origin"], ""))
    assert swarm.chat(*flags, home=home)["logits_sha256"] == facts["reply"]


def test_a_donor_s_slice_serves_the_model_with_no_origin(kept, facts, swarm):
    tracker = swarm.serve("--tracker-only").address
    trust = ("--pubkey", facts["operator"])
    donor = swarm.serve(
        "--join", tracker, "--model-name", NAME, *trust, "--donate", 1, home=kept / "donor"
    )
    assert donor.key.hex() == facts["donor"]
    reply = swarm.chat("--tracker", tracker, *trust, "--experts", "local")
    assert reply["logits_sha256"] == facts["reply"]


def test_a_chatter_s_home_opens_whole(kept, facts, swarm):
    """Its tracker's port may be anyone's by now, so an empty one of ours stands in."""
    home, tracker = kept / "chatter", swarm.serve("--tracker-only")
    old_address = Settings.load(home=home).tracker
    for name in ("config", "known_hosts", "known_operators"):
        (home / name).write_text((home / name).read_text().replace(old_address, tracker.address))
    assert "has changed" in swarm.run("status", home=home).stderr
    (home / "known_hosts").unlink()

    assert swarm.run("cache", "verify", home=home).returncode == 0
    assert swarm.chat("--experts", "local", home=home)["logits_sha256"] == facts["reply"]
    with Terminal("chat", "--experts", "local", LUMABRI_HOME=str(home)) as chat:
        chat.wait_for_prompt()
        chat.type("\x1b[A")
        chat.wait_for("/save talk")
        chat.type("\x15")
        assert "Remember me" in chat.enter("/load talk")
        assert "Be brief." in chat.enter("/system")
