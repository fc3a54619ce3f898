"""The chaos test's own parts: that its verdict can be "wrong", and that a fault has its effect."""

from collections import Counter
from contextlib import closing

import pytest

import lumabri
from lumabri.settings import Settings
from tests.chaos.peers import TRACKER, Peer
from tests.chaos.users import User
from tests.chaos.worker import Worker
from tests.support.swarm import wait_until

REQUEST = {"prompt": [65, 66], "options": {"max_new": 4, "temperature": 0}, "cancel_after": None}


class Bystander(User):
    """It judges replies, and has no process to ask for them."""

    def __init__(self, local, *, fickle=False, exposed=False, skipped=0):
        self.name, self.errors, self._local = "bystander", Counter(), local
        self._fickle, self._exposed, self._counts = fickle, exposed, Counter(audits_skipped=skipped)


@pytest.fixture
def local(pack_dir, tmp_path):
    with lumabri.load(pack_dir, settings=Settings(tmp_path, threads=1)) as model:
        yield model


def test_a_wrong_reply_fails_unless_a_liar_went_unaudited(local):
    worker = Worker()
    worker._model = local
    [right] = worker.ask([REQUEST], pause_s=0)["replies"]
    assert Bystander(local)._judge(REQUEST, right) == "right"

    tokens, excuses = right["token_ids"], {"fickle": True, "exposed": True, "skipped": 1}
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
        assert Bystander(local, **excuses)._judge(REQUEST, wrong) == "unaudited"
        for lacking in excuses:
            with pytest.raises(AssertionError, match="got a wrong reply"):
                Bystander(local, **excuses | {lacking: 0})._judge(REQUEST, wrong)


def test_a_peer_that_is_reborn_has_a_new_key(swarm):
    with closing(Peer(swarm, [TRACKER], "--tracker-only")) as peer:
        wait_until(peer.is_ready)
        with peer.reborn():
            wait_until(peer.is_ready)
        assert len(peer.keys) == 2
