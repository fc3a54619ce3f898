"""A pack whose matrices keep formats of their own."""

import json
import mmap
import shutil
from contextlib import closing

import numpy as np
import pytest

from lumabri.engine.fingerprint import fingerprint_of, kernels_used
from lumabri.engine.packing.plan import Plan
from lumabri.engine.run import layers
from lumabri.engine.run.expert_cache import slot_bytes
from lumabri.engine.run.experts import LocalExperts
from lumabri.errors import BadInput
from lumabri.kernels import Format
from lumabri.kernels.answers import KNOWN_ANSWERS
from lumabri.kernels.formats import FORMATS
from tests.support.chatter import Chatter
from tests.support.experts_suite import ExpertsSuite
from tests.support.families import IDS
from tests.support.mixed_pack import CONFIG, write_mixed_pack
from tests.support.models import local_generator, open_pack

PROMPT = IDS[:24]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_mixed_pack(tmp_path_factory.mktemp("mixed") / "pack")


@pytest.fixture(scope="module")
def pack(folder):
    return open_pack(folder)


def sizes(pack):
    return [pack.experts.shape_of(layer).size_bytes for layer in pack.experts.layers]


class TestStreaming(ExpertsSuite):
    @pytest.fixture
    def experts(self, pack):
        return LocalExperts(pack, ram_bytes=2 * min(sizes(pack)))


def test_it_computes_what_the_same_values_do_as_floats(pack, tmp_path):
    exact = local_generator(open_pack(write_mixed_pack(tmp_path / "f32", "f32"))).logits(PROMPT)
    errors = np.linalg.norm(local_generator(pack).logits(PROMPT) - exact, axis=1)
    assert np.median(errors / np.linalg.norm(exact, axis=1)) < 0.03


def test_fused_layers_give_the_same_bits(pack, monkeypatch):
    fused = local_generator(pack).logits(PROMPT)
    monkeypatch.setattr(layers, "fuse", lambda layer, experts: layer)
    assert np.array_equal(local_generator(pack).logits(PROMPT), fused)


def test_the_digest_covers_every_format(pack):
    used = {f"matmul.{name}" for name in FORMATS if name not in ("Q4", "INT2", "INT3")}
    assert used | {"mixed"} <= kernels_used(pack) <= KNOWN_ANSWERS.keys()
    assert fingerprint_of(pack)["format"] == "mixed"


@pytest.mark.parametrize(
    ("quant", "kept", "version"),
    [("q8", None, 1), ("q8", Format.Q8, 1), ("f32", FORMATS["K4"], 1), ("q8", FORMATS["K4"], 2)],
)
def test_the_version_is_the_oldest_that_will_do(quant, kept, version):
    plan = Plan(CONFIG, quant, kept=lambda tensor: kept)
    assert json.loads(plan.description.encode())["version"] == version
    assert (plan.sizes == Plan(CONFIG, quant).sizes) == (version == 1)


def test_a_slot_in_ram_takes_an_expert_of_any_layer(pack):
    assert len(set(sizes(pack))) == 3
    assert 0 <= slot_bytes(pack.experts) - max(sizes(pack)) < 2 * mmap.PAGESIZE


def _shorten_codebooks(fields):
    fields["formats"] = {name: codebook[2:] for name, codebook in fields["formats"].items()}


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda fields: fields.update(version=3), "a newer Lumabri"),
        (lambda fields: fields.update(quant="f32"), "pack.json cannot be read"),
        (lambda fields: fields["formats"].update(k9=""), "pack.json cannot be read"),
        (lambda fields: fields["experts"][0].pop(), "pack.json cannot be read"),
        (_shorten_codebooks, "pack.json cannot be read"),
        (lambda fields: fields["experts"].pop(), "formats for 2 layers"),
        (lambda fields: fields["experts"].reverse(), "experts-000.safetensors is missing or trunc"),
        (lambda fields: fields["formats"].pop("k6"), "has the wrong formats"),
    ],
)
def test_a_wrong_description_is_refused(folder, tmp_path, change, complaint):
    copy = shutil.copytree(folder, tmp_path / "pack", ignore=shutil.ignore_patterns(".*"))
    fields = json.loads((copy / "pack.json").read_text())
    change(fields)
    (copy / "pack.json").write_text(json.dumps(fields))
    with pytest.raises(BadInput, match=complaint):
        local_generator(open_pack(copy)).logits(PROMPT)


@pytest.mark.system
def test_executors_and_spans_give_the_local_bits(folder, pack, swarm):
    origin = swarm.serve("--model", folder, "--no-exec")
    donor = swarm.start("--join", origin.address, "--hold", "auto", "--cache", 3)
    donor.wait_until_ready()
    with closing(Chatter(origin, swarm.new_home(), [donor])) as chatter:
        assert np.array_equal(chatter.model.logits(PROMPT), local_generator(pack).logits(PROMPT))
        assert chatter.model.tally.read().expert_bytes_fetched == 0
    local = swarm.chat("--local", folder)
    remote = swarm.chat("--tracker", origin.address, "--spans", "always")
    assert remote["logits_sha256"] == local["logits_sha256"]
