"""`lumabri pack`, `needs` and `fixture`, with a hub on loopback."""

import json
import re
import shutil
import time
import zlib
from contextlib import suppress
from pathlib import Path

import ml_dtypes  # noqa: F401, which teaches numpy bfloat16
import pytest
import safetensors.numpy

from lumabri.engine.fixture import write_fixture
from lumabri.engine.packing import ensure_pack
from tests.support.hub import Hub
from tests.support.models import open_pack
from tests.support.swarm import Swarm

LAYERS = 12


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != ".source"}


def write_shards(folder, shard_of):
    """The checkpoint, with each tensor in the shard that its name and layer give."""
    write_fixture(folder, num_hidden_layers=LAYERS)
    shards, places = {}, {}
    for old in list(folder.glob("*.safetensors")):
        for name, tensor in safetensors.numpy.load_file(old).items():
            layer = re.search(r"layers\.(\d+)", name)
            number = shard_of(name, int(layer[1]) if layer else LAYERS)
            places[name] = f"model-{number:05}.safetensors"
            shards.setdefault(places[name], {})[name] = tensor
        old.unlink()
    for name, tensors in shards.items():
        safetensors.numpy.save_file(tensors, folder / name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return folder


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """A shard for each layer, and one for the rest."""
    return write_shards(tmp_path_factory.mktemp("published"), lambda _, layer: layer)


@pytest.fixture(scope="module")
def expected(published, tmp_path_factory):
    return files(ensure_pack(str(published), None, tmp_path_factory.mktemp("expected")))


@pytest.fixture
def hub(published):
    with Hub("maker/tiny", published) as hub:
        yield hub


@pytest.fixture
def lumabri(hub, tmp_path):
    env = hub.environment(tmp_path / "hf")
    return lambda *words: Swarm(tmp_path).run(*words, home=tmp_path / "home", env=env)


def shards_in(names):
    return [name for name in map(str, names) if name.endswith(".safetensors")]


def test_a_hub_id_packs_once_and_then_needs_no_hub(lumabri, hub, expected):
    first = lumabri("pack", "maker/tiny")
    assert files(Path(first.stdout.strip())) == expected
    hub.repo = "gone"
    assert lumabri("pack", "maker/tiny").stdout == first.stdout


def test_a_checkpoint_in_one_file_reports_its_download(lumabri, hub, published, expected, tmp_path):
    one = shutil.copytree(published, tmp_path / "one", ignore=shutil.ignore_patterns("model*"))
    hub.publish(one)
    tensors = {}
    for shard in published.glob("*.safetensors"):
        tensors |= safetensors.numpy.load_file(shard)
    safetensors.numpy.save_file(tensors, one / "model.safetensors")
    assert lumabri("needs", "maker/tiny").returncode == 0
    assert not shards_in(hub.downloads)

    # A job that is over at once is not shown.
    hub.before_body = lambda file: time.sleep(2 * file.endswith(".safetensors"))
    result = lumabri("pack", "maker/tiny", "--discard-shards")
    assert "Downloading maker/tiny" in result.stderr
    assert files(Path(result.stdout.strip())) == expected
    assert not shards_in((tmp_path / "hf").rglob("*"))


def test_discarding_keeps_few_shards_and_resumes(lumabri, hub, expected, tmp_path):
    on_disk = []

    def fail_late(file):
        scratch = tmp_path / ".out.unfinished/scratch"
        on_disk.append(len(shards_in(scratch.iterdir())) if scratch.exists() else 0)
        return file != "model-00009.safetensors"

    hub.on_download = fail_late
    command = ("pack", "maker/tiny", "--discard-shards", "--out", tmp_path / "out")
    assert "cannot download maker/tiny" in lumabri(*command).stderr
    assert not (tmp_path / "out").exists()
    assert 0 < max(on_disk) <= 4

    hub.on_download = lambda _: True
    assert lumabri(*command).returncode == 0
    assert files(tmp_path / "out") == expected
    assert hub.downloads.count("model-00003.safetensors") == 1
    assert not shards_in(p for p in tmp_path.rglob("*") if p.parent.name != "out")


def test_discarding_needs_little_disk_when_layers_are_scattered(lumabri, hub, expected, tmp_path):
    def scatter(name, layer):
        if ".experts." in name:
            return (2 * layer + ("down" in name)) * 7 % (2 * LAYERS)
        return zlib.crc32(name.encode()) % (2 * LAYERS)

    hub.publish(scattered := write_shards(tmp_path / "scattered", scatter))
    on_disk_bytes = []

    def fail_late(file):
        with suppress(FileNotFoundError):
            scratch = tmp_path / ".out.unfinished/scratch"
            on_disk_bytes.append(sum(p.stat().st_size for p in scratch.glob("*.safetensors")))
        return len(shards_in(hub.downloads)) < last

    hub.on_download, last = fail_late, 16
    command = ("pack", "maker/tiny", "--discard-shards", "--out", tmp_path / "out")
    assert "cannot download maker/tiny" in lumabri(*command).stderr
    last = float("inf")
    assert lumabri(*command).returncode == 0
    assert files(tmp_path / "out") == expected
    assert len(shards_in(hub.downloads)) <= 2 * LAYERS + 3  # those under way when it failed
    whole_bytes = sum(p.stat().st_size for p in scattered.glob("*.safetensors"))
    assert 0 < max(on_disk_bytes) < whole_bytes / 2


def test_discarding_leaves_the_hubs_cache_alone(lumabri, expected, tmp_path):
    lumabri("pack", "maker/tiny", "--out", tmp_path / "first")
    [snapshot] = (tmp_path / "hf").glob("hub/*/snapshots/*")
    before = files(snapshot)
    lumabri("pack", "maker/tiny", "--discard-shards", "--out", tmp_path / "second")
    assert files(tmp_path / "second") == expected
    assert shards_in(before)
    assert files(snapshot) == before


@pytest.mark.parametrize("lists_sizes", [True, False])
def test_needs_are_exact_and_download_no_weights(lumabri, hub, published, expected, lists_sizes):
    hub.lists_sizes = lists_sizes
    needs = json.loads(lumabri("needs", "maker/tiny", "--json").stdout)
    assert not shards_in(hub.downloads)
    assert needs["download_bytes"] == sum(p.stat().st_size for p in published.glob("*.safetensors"))
    assert needs["pack_bytes"] == sum(len(expected[name]) for name in shards_in(expected))
    assert needs["experts"] == LAYERS * 16
    assert needs["suited_quant"] == "q8"
    shown = lumabri("needs", published, "--quant", "Q4").stdout
    assert "192 experts" in shown
    assert shown.endswith("--quant q8 suits it.\n")


@pytest.mark.parametrize(
    ("model", "message"),
    [("maker/huge", "neither a folder nor a model"), ("./nowhere", "there is no folder")],
)
def test_an_unknown_model(lumabri, model, message):
    result = lumabri("pack", model)
    assert result.returncode == 1
    assert message in result.stderr


@pytest.mark.parametrize(
    "words",
    [
        "pack",
        "needs",
        "chat --prompt Hi --local",
        "api --local",
        "demo --model",
        "serve --listen 127.0.0.1 --port 0 --model",
    ],
)
def test_a_path_that_may_be_mistyped_is_not_downloaded(lumabri, hub, tmp_path, monkeypatch, words):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "maker").mkdir()
    result = lumabri(*words.split(), "maker/tiny")
    assert result.returncode == 1
    assert "or write hf://maker/tiny" in result.stderr
    assert hub.downloads == []


def test_a_download_says_so_and_can_be_asked_for(lumabri, hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "taken for a Hugging Face model" in lumabri("needs", "maker/tiny").stderr
    (tmp_path / "maker").mkdir()
    result = lumabri("pack", "hf://maker/tiny")
    assert result.stdout.strip().endswith("/maker--tiny-q8")
    assert "taken for" not in result.stderr


def test_a_fixture_follows_its_seed_and_overwrites_nothing(lumabri, checkpoint, tmp_path):
    lumabri("fixture", tmp_path / "same")
    lumabri("fixture", tmp_path / "other", "--seed", 1)
    assert "not empty" in lumabri("fixture", tmp_path / "same", "--seed", 1).stderr
    assert files(tmp_path / "same") == files(checkpoint) != files(tmp_path / "other")


def test_a_fixture_may_have_only_the_first_layers_of_a_shape(lumabri, tmp_path):
    lumabri("fixture", tmp_path / "two", "--shape", "smollm2-135m", "--layers", 2, "--quant", "q4")
    pack = open_pack(tmp_path / "two")
    assert (pack.layer_count, pack.experts.shape.width, pack.quant) == (2, 576, "q4")
    refused = lumabri("fixture", tmp_path / "none", "--shape", "DeepSeek-V3", "--layers", 3)
    assert "give --layers from 4 to 61" in refused.stderr
