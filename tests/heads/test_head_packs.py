"""A head is packed beside its trunk, and a pack does without one that is absent or unsound."""

import json
import shutil

import pytest

from lumabri.engine.fingerprint import fingerprint_of
from lumabri.engine.fixture import write_fixture
from lumabri.engine.pack import is_head_file
from lumabri.engine.packing import ensure_pack, packer
from lumabri.engine.packing.needs import needs_of
from lumabri.engine.packing.outline import outline_of
from lumabri.errors import BadInput
from lumabri.store.checksum_list import LIST_FILE
from tests.support.families import Raw, packed, read_tensors, write_checkpoint
from tests.support.heads import HEADS
from tests.support.models import open_pack


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name[0] != "."}


def weights_of(folder):
    return {name: data for name, data in files_of(folder).items() if name.endswith("tensors")}


@pytest.mark.parametrize("name", ["deepseek_v3", "inkling", "dspark"])
def test_a_head_adds_files_and_changes_none(heads, name, tmp_path):
    family, _, changes = HEADS[name]
    plain = packed(write_fixture(tmp_path / "plain", family, **changes), "q8")
    files = weights_of(whole := heads.pack_dir(name))
    assert {name: it for name, it in files.items() if not is_head_file(name)} == weights_of(plain)
    assert "head" not in json.loads((plain / "pack.json").read_text())
    needs = needs_of(outline_of(str(heads.checkpoint(name)), "q8", tmp_path))
    assert needs.pack_bytes == sum(map(len, files.values()))

    # Only a head that widens the carry sets its peers apart from those that do not know it.
    one, other = (fingerprint_of(open_pack(pack))["digest"] for pack in (plain, whole))
    assert (one != other) == (name == "dspark")
    assert "means" not in open_pack(plain).family.carry(4)


@pytest.mark.parametrize("fault", ["missing", "misshapen", "infinite"])
def test_an_unsound_head_is_left_out(heads, tmp_path, caplog, fault):
    tensors = read_tensors(checkpoint := heads.checkpoint("deepseek_v3"))
    name = "model.layers.4.mlp.experts.3.up_proj.weight"
    sound = tensors.pop(name)
    if fault != "missing":
        tensors[name] = Raw.of("BF16", sound[:8] if fault == "misshapen" else sound | 0x7F80)
    config = json.loads((checkpoint / "config.json").read_text())
    pack = packed(write_checkpoint(tmp_path / "faulty", config, tensors), "q8")
    assert open_pack(pack).head is None
    assert not any(map(is_head_file, files_of(pack)))
    assert "is left out" in caplog.text
    assert name in caplog.text


def test_a_config_need_not_declare_the_head(tmp_path):
    folder = write_fixture(
        tmp_path / "it", "glm4_moe", head=("common", 1), num_nextn_predict_layers=0
    )
    assert open_pack(packed(folder, "q8")).head


@pytest.mark.parametrize("with_head", [False, True])
def test_mending_neither_adds_a_head_nor_drops_one(heads, tmp_path, monkeypatch, with_head):
    checkpoint = str(heads.checkpoint("deepseek_v3"))
    with monkeypatch.context() as patch:
        if not with_head:
            patch.setattr(packer, "find_head", lambda *_: None)
        pack = ensure_pack(checkpoint, "q8", tmp_path)
    before = files_of(pack)
    (pack / LIST_FILE).unlink()
    last = max(filter(is_head_file, before), default="dense-001.safetensors")
    (pack / last).write_bytes(before[last][:-1] + b"?")
    assert files_of(ensure_pack(checkpoint, "q8", tmp_path, check=True)) == before
    assert bool(open_pack(pack).head) == with_head


@pytest.fixture
def described(heads, tmp_path):
    """Opens a pack with changes to what pack.json says of its head."""

    def described(**changes):
        ignore = shutil.ignore_patterns(".*")
        pack = shutil.copytree(heads.pack_dir("deepseek_v3"), tmp_path / "pack", ignore=ignore)
        fields = json.loads((pack / "pack.json").read_text())
        (pack / "pack.json").write_text(json.dumps(fields | {"head": fields["head"] | changes}))
        return open_pack(pack)

    return described


def test_a_later_kind_of_head_is_ignored(described):
    assert described(kind="later").head is None


@pytest.mark.parametrize(
    "changes", [{"layers": 10**9}, {"layers": "1"}, {"kind": "inkling"}, {"experts": []}]
)
def test_a_false_description_is_refused(described, changes):
    with pytest.raises(BadInput, match="the pack is damaged"):
        described(**changes)
