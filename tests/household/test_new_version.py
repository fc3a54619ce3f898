"""A running API follows its model to a new version."""

from contextlib import closing

import pytest

import lumabri
from lumabri.api.models import Models
from lumabri.api.sources import SwarmSource
from lumabri.engine.fixture import write_fixture
from lumabri.settings import Settings
from lumabri.telemetry import no_progress
from tests.support.api import serve_api
from tests.support.chatter import reply_of
from tests.support.swarm import free_port, wait_until


@pytest.mark.system
def test_the_origin_restarts_with_new_weights(swarm, pack_dir, tmp_path):
    flags = ("--port", free_port(), "--model-name", "tiny")
    origin = swarm.serve("--model", pack_dir, *flags)
    with serve_api(swarm.new_home(), "--tracker", origin.address) as api:
        old = api.chat().lumabri
        origin.stop()
        swarm.serve("--model", write_fixture(tmp_path / "next", seed=1), *flags, home=origin.home)
        wait_until(lambda: "moved to a new version of tiny" in api.log.read_text())
        new = api.chat().lumabri
    local = swarm.chat("--local", tmp_path / "next", max_new=12)
    assert new["model_root"] == local["model_root"] != old["model_root"]
    assert new["token_ids"] == local["token_ids"]


@pytest.mark.system
def test_a_request_in_progress_keeps_the_old_version(swarm, pack_dir, tmp_path, local_reply):
    origin = swarm.serve("--model", pack_dir, "--model-name", "tiny")
    settings = Settings(swarm.new_home(), threads=1, speculate=False, tracker=origin.invitation)
    with closing(
        Models(SwarmSource(settings, "remote", None, no_progress), settings, 64)
    ) as models:
        models.start()
        with models.use("tiny") as old:
            newer = write_fixture(tmp_path / "next", seed=1)
            signed = ("--model-name", "tiny", "--key", origin.home / "operator.key")
            swarm.serve("--join", origin.invitation, "--model", newer, *signed)

            def current():
                with models.use("tiny") as opened:
                    return opened

            wait_until(lambda: current() is not old)
            assert "newer version" in old.model.swarm.view().problems[0]
            assert reply_of(old.model).logits_sha256 == local_reply.logits_sha256
            assert not old.is_closed
        wait_until(lambda: old.is_closed)
        with lumabri.load(newer, settings=settings) as local:
            assert reply_of(current().model).logits_sha256 == reply_of(local).logits_sha256
