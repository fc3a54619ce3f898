"""What was written against a release still runs, and what was stored with one still opens."""

import json
import tarfile

import pytest

from lumabri.settings import Settings
from lumabri.swarm.peers.permits import Permits
from tests.promises.record import BANNED, NAME, RELEASES
from tests.promises.surface import surface
from tests.support.terminal import Terminal


@pytest.fixture(params=sorted(path.name for path in RELEASES.iterdir()))
def release(request):
    return RELEASES / request.param


@pytest.fixture
def kept(release, tmp_path):
    with tarfile.open(release / "stored.tar.xz") as archive:
        archive.extractall(tmp_path / "kept", filter="tar")
    return tmp_path / "kept"


@pytest.fixture
def facts(kept):
    return json.loads((kept / "facts.json").read_text())


def test_nothing_has_left_the_surface(release, pack_dir):
    promised = set((release / "surface.txt").read_text().splitlines())
    assert sorted(promised - surface(pack_dir)) == []


@pytest.mark.parametrize("quant", ["q8", "q4"])
def test_a_pack_gives_the_same_bits(kept, facts, swarm, quant):
    assert swarm.chat("--local", kept / f"pack-{quant}")["logits_sha256"] == facts[quant]


@pytest.mark.parametrize("signing", [("--signature", "model.sig"), ("--key", "operator.key")])
def test_an_origin_keeps_its_identity_and_its_version(kept, facts, swarm, signing):
    model = ("--model", kept / "pack-q4", "--model-name", NAME)
    origin = swarm.serve(*model, signing[0], kept / signing[1], home=kept / "origin")
    assert origin.key.hex() == facts["origin"]
    flags = ("--tracker", origin.address, "--pubkey", kept / "operator.pub", "--experts", "local")
    reply = swarm.chat(*flags, home=kept / "chatter")
    assert (reply["logits_sha256"], reply["bytes_fetched"]) == (facts["q4"], 0)
    assert "older" not in reply["stderr"]


def test_a_donor_s_slice_serves_the_model_with_no_origin(kept, facts, swarm):
    tracker = swarm.serve("--tracker-only").address
    trust = ("--pubkey", facts["operator"])
    donor = swarm.serve(
        "--join", tracker, "--model-name", NAME, *trust, "--donate", 1, home=kept / "donor"
    )
    assert donor.key.hex() == facts["donor"]
    reply = swarm.chat("--tracker", tracker, *trust, "--experts", "local")
    assert reply["logits_sha256"] == facts["q4"]


def test_a_chatter_s_home_opens_whole(kept, facts, swarm):
    """Its tracker's port may be anyone's by now, so an empty one of ours stands in."""
    home, tracker = kept / "chatter", swarm.serve("--tracker-only")
    old_address = Settings.load(home=home).tracker
    for name in ("config", "known_hosts", "known_operators"):
        (home / name).write_text((home / name).read_text().replace(old_address, tracker.address))
    assert "has changed" in swarm.run("status", home=home).stderr
    (home / "known_hosts").unlink()

    assert swarm.run("cache", "verify", home=home).returncode == 0
    assert swarm.chat("--experts", "local", home=home)["logits_sha256"] == facts["q4"]
    assert bytes.fromhex(BANNED) not in Permits(Settings(home))
    with Terminal("chat", "--experts", "local", LUMABRI_HOME=str(home)) as chat:
        chat.wait_for_prompt()
        chat.type("\x1b[A")
        chat.wait_for("/save talk")
        chat.type("\x15")
        assert "Remember me" in chat.enter("/load talk")
        assert "Be brief." in chat.enter("/system")
