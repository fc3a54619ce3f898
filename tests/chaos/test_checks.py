"""The chaos test's own parts: that its verdict can be "wrong", and that a fault has its effect."""

import random
from collections import Counter
from contextlib import closing

import pytest

import lumabri
from lumabri.settings import Settings
from tests.chaos.peers import TRACKER, Peer
from tests.chaos.users import User
from tests.chaos.worker import Worker
from tests.support.rogue import Rogue
from tests.support.swarm import Swarm, wait_until

REQUEST = {"prompt": [65, 66], "options": {"max_new": 4, "temperature": 0}, "cancel_after": None}


class Bystander(User):
    """It judges replies, and has no process to ask for them."""

    def __init__(self, local):
        self.name, self.errors, self._local = "bystander", Counter(), local


@pytest.fixture
def local(pack_dir, tmp_path):
    with lumabri.load(pack_dir, settings=Settings(tmp_path, threads=1)) as model:
        yield model


def test_any_wrong_reply_fails(local):
    worker = Worker()
    worker._model = local
    [right] = worker.ask([REQUEST], pause_s=0)["replies"]
    assert Bystander(local)._judge(REQUEST, right) == "right"

    tokens = right["token_ids"]
    cut_short = {"finish_reason": "error", "error": "Unavailable", "message": "no peer"}
    shorter = REQUEST | {"options": REQUEST["options"] | {"max_new": 2}}
    [begun] = worker.ask([shorter], pause_s=0)["replies"]
    assert Bystander(local)._judge(REQUEST, begun | cut_short) == "Unavailable"
    for wrong in (
        right | {"logits_sha256": "0" * 64},
        right | {"token_ids": [*tokens[:-1], tokens[-1] ^ 1]},
        right | {"token_ids": tokens[:-1]},
        right | {"token_ids": []},
        right | {"logits_sha256": "0" * 64} | cut_short,
    ):
        with pytest.raises(AssertionError, match="got a wrong reply"):
            Bystander(local)._judge(REQUEST, wrong)


@pytest.mark.parametrize("settings", [{}, {"verify": 0}], ids=["defaults", "checking off"])
def test_the_judge_fails_beside_a_liar_only_when_checking_is_off(
    pack_dir, local, tmp_path, settings
):
    with Swarm(tmp_path / "swarm", defaults=True) as swarm:
        origin = swarm.serve("--model", pack_dir, "--no-exec")
        liar = Rogue(swarm, "--join", origin.invitation, "--stride", "1:0", fault="wrong")
        liar.wait_until_ready()
        options = {"tracker": origin.invitation, "experts": "auto", "spans": "always", "pause_s": 0}
        user = User("user", swarm.new_home(), local, random.Random(0), **options | settings)
        with closing(user):
            wait_until(lambda: user.failure or user.sound_turns >= 3)
            failure = user.failure
    assert liar.lies
    assert "got a wrong reply" in str(failure) if settings else failure is None


def test_a_peer_that_is_reborn_has_a_new_key(swarm):
    with closing(Peer(swarm, [TRACKER], "--tracker-only")) as peer:
        wait_until(peer.is_ready)
        with peer.reborn():
            wait_until(peer.is_ready)
        assert len(peer.keys) == 2
