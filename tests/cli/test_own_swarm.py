"""Which swarm a home's saved keys and its tools belong to."""

import json
from dataclasses import replace

import pytest

from lumabri.config_file import remember
from lumabri.rpc.address import Address
from lumabri.rpc.credentials import accept_invitations
from lumabri.rpc.invitation import Invitation
from lumabri.settings import Settings
from lumabri.trust.keys import SecretKey

OLD, NEW, OTHER, PIN = (SecretKey.generate().public for _ in range(4))
RING = f"{OLD.hex()},{NEW.hex()}"
SAVED, ELSEWHERE = Address("127.0.0.1", 7300), Address("127.0.0.2", 7300)


@pytest.mark.parametrize(
    ("tracker", "ring"),
    [
        (None, RING),
        ("127.0.0.1", RING),
        (Invitation(SAVED, OTHER, OTHER).line(), RING),
        (Invitation(ELSEWHERE, PIN, OTHER).line(), RING),
        (Invitation(ELSEWHERE, OTHER, OLD).line(), RING),
        (Invitation(ELSEWHERE, OTHER, OTHER).line(), OTHER.hex()),
        ("127.0.0.2", None),
    ],
    ids=["saved", "bare", "same address", "same peer", "same operator", "another", "another, bare"],
)
def test_a_saved_key_belongs_to_its_swarm(tracker, ring):
    config = Settings.load().home / "config"
    remember(config, {"tracker": Invitation(SAVED, PIN).line(), "pubkey": RING})
    assert accept_invitations(Settings.load(tracker=tracker)).pubkey == ring
    saved = Settings.load()
    assert accept_invitations(replace(saved, tracker=tracker or saved.tracker)).pubkey == ring

    assert accept_invitations(Settings.load(tracker=tracker, pubkey=RING)).pubkey == RING
    remember(config, {"tracker": ""})
    assert accept_invitations(Settings.load(tracker=tracker or "127.0.0.2")).pubkey == RING


def test_status_on_a_donor_shows_the_swarm_that_it_lends_to(swarm, pack_dir):
    token = {"LUMABRI_TOKEN": "given apart"}
    origin = swarm.serve("--model", pack_dir, "--no-exec", env=token)
    donor = swarm.serve("--join", origin.address, "--donate", 1, env=token)
    [tracker] = json.loads(swarm.run("status", "--json", home=donor.home).stdout)["trackers"]
    assert (tracker["address"], tracker["error"]) == (origin.address, None)
    assert (donor.home / "joined").stat().st_mode & 0o077 == 0
