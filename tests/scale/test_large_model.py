"""benchmarks/large_model.py in small: real widths, four layers, and peers of 150 MB."""

import subprocess

import psutil
import pytest

from lumabri.engine.fixture import real
from tests.support import footprint
from tests.support.large_model import SHAPE, WAYS, Rig

pytestmark = pytest.mark.system

CONFIG = real.CONFIGS[SHAPE] | dict(num_hidden_layers=4, num_experts=32, vocab_size=1024)
BUDGET_BYTES = 150e6


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    with Rig(tmp_path_factory.mktemp("large"), CONFIG, BUDGET_BYTES / 1e9, threads=1) as rig:
        yield rig.start()


@pytest.mark.parametrize("way", WAYS)
def test_peers_too_small_for_the_model_give_its_logits_within_their_budgets(rig, way):
    assert sum(file.stat().st_size for file in rig.pack.iterdir()) > 2.5 * BUDGET_BYTES
    reply, local = (rig.chat(each, prompt_tokens=40, tokens=6) for each in (way, None))
    assert reply["logits_sha256"] == local["logits_sha256"]
    assert reply["round_trips"]
    assert not reply["expert_bytes_fetched"]
    for name, peer in rig.peers.items():
        assert 0 < footprint.weights_bytes(peer.process.pid) < 1.05 * BUDGET_BYTES, name


def test_a_peak_is_the_commands_own():
    """The test's process has grown by far more than `true` takes."""
    assert footprint.peak_bytes(psutil.Process().pid) > 40e6
    stderr = subprocess.run([*footprint.MEASURED, "true"], capture_output=True, text=True).stderr
    assert 0 < footprint.reported_peak_bytes(stderr) < 25e6
