"""Donors' roles as `serve` makes them, in this process and with no node."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from lumabri.engine.fixture import write_fixture
from lumabri.engine.packing import ensure_pack
from lumabri.errors import LumabriError, Unavailable
from lumabri.peer.compute.budget import HoldOptions
from lumabri.peer.files.publisher import Publisher
from lumabri.peer.tasks import Donating
from lumabri.swarm.peers.directory import Directory
from lumabri.telemetry import no_progress
from lumabri.tracker.holdings import Service
from tests.support.files import flip_bit
from tests.support.maintainers import Market
from tests.support.swarm import free_port, wait_until

DISK = Donating("model", None, None, 10**9, None)
COMPUTE = Donating("model", None, None, 0, HoldOptions(stride=(1, 0)))


@pytest.fixture
def market(tmp_path):
    with Market(tmp_path) as market:
        yield market


def started(market, task, **settings):
    *_, role = task.roles(None, market.settings(threads=1, **settings), no_progress, market)
    market.enter_context(closing(role)).start(lambda: None)
    return role


@pytest.mark.parametrize("task", [DISK, COMPUTE], ids=["disk", "compute"])
def test_a_donor_moves_to_the_version_last_listed_while_its_tracker_is_down(
    market, pack_dir, tmp_path, monkeypatch, task
):
    def down(*_):
        raise Unavailable("lost the tracker")

    first = market.publish(pack_dir, home="origin")
    donor = started(market, task)
    first.close()
    monkeypatch.setattr(Directory, "versions", down)
    checkpoint = write_fixture(tmp_path / "next", seed=1)
    second = market.publish(ensure_pack(str(checkpoint), "q8", tmp_path), home="origin")
    wait_until(lambda: donor.holdings()[0].version == second.role.version, timeout_s=30)


def test_a_donor_stops_rather_than_compute_with_a_copy_that_changed(market, pack_dir, tmp_path):
    market.publish(pack_dir)
    copy = shutil.copytree(pack_dir, tmp_path / "copy")
    donor = started(market, Donating("model", str(copy), None, 0, COMPUTE.holding))
    wait_until(donor.ready)
    flip_bit(copy / "experts-000.safetensors", 1000)
    with pytest.raises(LumabriError, match=r"experts-000\.safetensors changed on disk"):
        wait_until(lambda: not donor.ready(), timeout_s=30)


def test_a_donor_waits_for_its_tracker_and_then_for_a_model(market, nodes, pack_dir, caplog):
    address = f"127.0.0.1:{(port := free_port())}"
    with ThreadPoolExecutor(1) as pool:
        donor = pool.submit(started, market, DISK, tracker=address)
        wait_until(lambda: donor.done() or "cannot reach" in caplog.text)
        nodes.tracker(port)
        wait_until(lambda: donor.done() or "has no model" in caplog.text)
        settings = market.settings(tracker=address)
        origin = market.serve(Publisher(market.folder(pack_dir), "model", settings), settings)
        assert donor.result().holdings()[0].version == origin.role.version
    assert caplog.text.count("(still trying)") == 2


def test_a_donor_does_not_wait_for_what_was_misnamed(market, nodes, pack_dir):
    origin = market.publish(pack_dir, "other")
    for words, settings in {
        "it offers other": {},
        "a peer's port": {"tracker": f"127.0.0.1:{origin.ports[Service.MAINTAINER]}"},
        "needs a token": {"tracker": str(nodes.tracker(token="t").tracker)},
        "not the one in": {"tracker": f"lumabri://{market.tracker.tracker}/{origin.key.hex()}/-"},
        "cannot resolve": {"tracker": "a" * 64},  # too long a label to be looked up
    }.items():
        with pytest.raises(LumabriError, match=words):
            started(market, DISK, **settings)
