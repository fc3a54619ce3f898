"""The hub as users meet it: offline, rate-limited, at a revision, changing, and over Xet."""

import json
import shutil
import signal
import subprocess
import sys
import threading
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub import constants
from huggingface_hub.utils import _http

from lumabri.engine.fixture import write_fixture
from lumabri.engine.packing import ensure_pack, model_name, open_shards
from lumabri.engine.packing.hub_id import HubId
from lumabri.engine.packing.provenance import read_provenance
from lumabri.errors import BadInput, Unavailable
from tests.support.files import flip_bit
from tests.support.hub import COMMIT, Hub, point_client_at
from tests.support.swarm import LUMABRI, TIMEOUT_S, environment

SHARD = "model-00002-of-00002.safetensors"


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != ".source"}


@pytest.fixture
def hub(checkpoint, tmp_path, monkeypatch):
    with Hub("maker/tiny", checkpoint) as hub:
        point_client_at(hub, tmp_path / "hf", monkeypatch)
        yield hub


@pytest.fixture
def make(hub, tmp_path):
    return lambda source="maker/tiny", **more: ensure_pack(source, None, tmp_path / "home", **more)


@pytest.fixture(scope="module")
def retrained(tmp_path_factory):
    """Another checkpoint, and its pack's files."""
    folder = write_fixture(tmp_path_factory.mktemp("retrained") / "model", seed=1)
    return folder, files(ensure_pack(str(folder), None, folder.parent))


@pytest.fixture
def waits_s(monkeypatch):
    """Those of the client, which are not sat out."""
    monkeypatch.setattr(_http, "time", SimpleNamespace(sleep=(waits_s := []).append))
    return waits_s


@pytest.mark.parametrize(
    ("text", "parts", "name"),
    [
        ("a/b", ("a/b", "main", None), "b"),
        ("HF://a/b@refs/pr/3", ("a/b", "refs/pr/3", None), "b"),
        ("a/b@v1.0:UD-IQ2_XXS", ("a/b", "v1.0", "UD-IQ2_XXS"), "b:UD-IQ2_XXS"),
        ("a/b:Q4/c.gguf", ("a/b", "main", "Q4/c.gguf"), "b:c"),
    ],
)
def test_the_parts_of_an_id(text, parts, name):
    assert HubId.parse(text) == parts == HubId.parse(str(HubId.parse(text)))
    assert "/" not in HubId.parse(text).label
    assert model_name(text) == name


@pytest.mark.parametrize("text", ["a", "a/b@", "a/b@../c", "a/b:../c", "a/b/c", "a/b:Q4@v1"])
def test_a_malformed_id(text):
    with pytest.raises(BadInput, match="is not a model on the hub"):
        open_shards(f"hf://{text}")


def test_a_revision_is_honoured_and_recorded(hub, make, retrained, pack_dir):
    commit = hub.publish(retrained[0], "refs/pr/3")
    for revision in ("refs/pr/3", commit):
        pack = make(f"maker/tiny@{revision}")
        assert files(pack) == retrained[1]
        assert read_provenance(pack)[:2] == (f"maker/tiny@{revision}", commit)
    assert files(make()) == files(pack_dir)
    assert make("maker/tiny@main") == make()
    with pytest.raises(BadInput, match="has no revision v9"):
        make("maker/tiny@v9")

    flip_bit(pack / "ends.safetensors", 5000)  # The cache has two commits to mend it from.
    assert files(make(f"maker/tiny@{commit}", check=True)) == retrained[1]


@pytest.mark.parametrize("how", ["told", "unreachable"])
def test_the_cache_serves_offline(hub, make, retrained, pack_dir, monkeypatch, how):
    hub.publish(retrained[0], "v2")
    for source in ("maker/tiny", "maker/tiny@v2"):
        shutil.rmtree(make(source))
    if how == "told":
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    else:
        hub.__exit__()
    assert files(make()) == files(pack_dir)
    assert files(make("maker/tiny@v2")) == retrained[1]
    assert read_provenance(make(f"maker/tiny@{COMMIT[:7]}")).commit == COMMIT
    with pytest.raises(Unavailable, match="HF_HUB_OFFLINE" if how == "told" else "the network"):
        make("maker/tiny@v3")
    with pytest.raises(Unavailable, match="an update needs the hub"):
        make(update=True)


@pytest.mark.parametrize("revision", ["main", COMMIT])
def test_what_another_program_cached_serves_offline(
    hub, make, checkpoint, pack_dir, monkeypatch, revision
):
    for file in checkpoint.iterdir():
        huggingface_hub.hf_hub_download(hub.repo, file.name, revision=revision)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    pack = make()
    assert files(pack) == files(pack_dir)

    shutil.rmtree(pack)
    next(pack.parents[3].glob(f"hf/hub/*/snapshots/*/{SHARD}")).unlink()
    with pytest.raises(BadInput, match=f"{SHARD} is missing from the cached copy of maker/tiny"):
        make()


@pytest.mark.parametrize("lists_sizes", [True, False])
def test_any_request_may_meet_a_rate_limit(hub, make, pack_dir, waits_s, lists_sizes):
    seen = set()
    hub.is_limited = lambda *request: not (request in seen or seen.add(request))
    hub.limit_s, hub.lists_sizes = 40, lists_sizes
    assert files(make()) == files(pack_dir)
    assert waits_s
    assert min(waits_s) >= 40


def test_a_rate_limit_that_lasts_is_named(hub, make, waits_s):
    hub.is_limited = lambda *_: True
    with pytest.raises(Unavailable, match="limiting this address's requests; set HF_TOKEN"):
        make()


def test_an_update_replaces_the_pack_once_the_new_one_is_whole(hub, make, retrained, pack_dir):
    pack = make()
    commit = hub.publish(retrained[0])
    hub.on_download = lambda file: file != SHARD
    with pytest.raises(Unavailable):
        make(update=True)
    assert files(make()) == files(pack_dir)

    hub.on_download = lambda _: True
    assert make(update=True) == pack
    assert files(pack) == retrained[1]
    assert read_provenance(pack).commit == commit
    assert list(pack.parent.iterdir()) == [pack]


def test_an_update_keeps_the_stored_format(hub, make, retrained, tmp_path):
    pack = ensure_pack("maker/tiny", "q4", tmp_path / "home")
    commit = hub.publish(retrained[0])
    assert make(update=True) == pack
    assert read_provenance(pack).commit == commit


def test_a_new_readme_is_no_reason_to_pack_again(hub, make, checkpoint, tmp_path, caplog):
    stamp = (make() / "pack.json").stat().st_ino
    hub.publish(edited := shutil.copytree(checkpoint, tmp_path / "edited"))
    (edited / "README.md").write_text("Now with a card.")
    assert (make(update=True) / "pack.json").stat().st_ino == stamp
    assert "maker/tiny is up to date" in caplog.text
    with pytest.raises(BadInput, match="only the stored pack of a hub id"):
        make(str(checkpoint), update=True)


@pytest.mark.parametrize("honours_ranges", [True, False])
def test_part_of_a_file_is_read_without_the_rest(hub, checkpoint, honours_ranges):
    hub.honours_ranges, shards = honours_ranges, open_shards("maker/tiny")
    assert shards.read(SHARD, 100_000, 50) == (checkpoint / SHARD).read_bytes()[100_000:100_050]
    assert shards.read("config.json", 0, 1 << 20) == (checkpoint / "config.json").read_bytes()
    assert not shards.is_here(SHARD)


def test_xet_counts_each_byte_once(hub, checkpoint, pack_dir, tmp_path):
    hub.uses_xet = True
    program = f"""
import pathlib
from lumabri.engine.packing import ensure_pack, open_shards
shards = open_shards("hf://maker/tiny", lambda _, done, total: print(done))
shards.prepare([f for f in shards.sizes if f.endswith("tensors")], pathlib.Path("unused"), 0)
shards.get({SHARD!r})
ensure_pack("hf://maker/tiny", None, None, out=pathlib.Path({str(tmp_path / "out")!r}))
"""
    env = environment(tmp_path / "home", hub.environment(tmp_path / "hf"))
    printed = subprocess.check_output([sys.executable, "-c", program], env=env, timeout=TIMEOUT_S)
    assert max(map(json.loads, printed.split())) == (checkpoint / SHARD).stat().st_size
    assert files(tmp_path / "out") == files(pack_dir)


@pytest.mark.system
@pytest.mark.parametrize("obstacle", ["xet", "HEAD", "GET"])
def test_ctrl_c_ends_a_download_that_never_would(hub, tmp_path, obstacle):
    """Xet stalls; or a rate limit meets a shard's download, or the reading of its header."""
    stuck, over = threading.Event(), threading.Event()

    def stall(file):
        if file.endswith(".safetensors"):
            stuck.set()
            over.wait()

    def limit(method, path):
        return method == obstacle and path.endswith(".safetensors") and not stuck.set()

    if obstacle == "xet":
        hub.uses_xet, hub.before_body = True, stall
    else:
        hub.is_limited, hub.limit_s = limit, 10 * TIMEOUT_S
    env = environment(tmp_path / "home", hub.environment(tmp_path / "hf"))
    command = [*LUMABRI, "pack", "hf://maker/tiny"]
    with subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert stuck.wait(TIMEOUT_S)
            process.send_signal(signal.SIGINT)
            said = process.communicate(timeout=TIMEOUT_S)[1]
        finally:
            over.set()
            process.kill()
    assert "Traceback" not in said
    assert "Aborted" in said


@pytest.mark.parametrize("name", ["../mine.gguf", "/mine.gguf", "a/../../mine.gguf"])
def test_a_listed_name_that_leaves_the_folder_is_refused(hub, name):
    """The packer deletes a temporary shard by its name."""
    hub.more_listed = [{"rfilename": name, "size": 1}]
    with pytest.raises(BadInput, match="outside its own folder"):
        open_shards("maker/tiny:mine")
