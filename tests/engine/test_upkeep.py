"""A bit that flips in a pack is repacked or is an error. It is never run, served or signed."""

import os
import shutil
import subprocess
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import xxhash

import lumabri
from lumabri.engine import packing
from lumabri.engine.fixture import write_fixture
from lumabri.engine.fixture.tiny import CONFIGS
from lumabri.engine.packing import accept_changes, ensure_pack, writer
from lumabri.errors import BadInput, LumabriError
from lumabri.peer.files.model_flag import model_folder
from lumabri.settings import Settings
from lumabri.store.checksum_list import Damaged
from lumabri.store.folder import Folder
from lumabri.store.source import Extent
from tests.support.families import read_tensors, write_checkpoint
from tests.support.files import flip_bit, rot
from tests.support.hub import Hub
from tests.support.swarm import TIMEOUT_S

pytestmark = pytest.mark.system

EXPERTS = "experts-001.safetensors"
FILES = [EXPERTS, "dense-000.safetensors", "ends.safetensors", "pack.json", "tokenizer.json"]
HARMS = {
    "flipped": lambda path: flip_bit(path, path.stat().st_size - 3),
    "cut": lambda path: os.truncate(path, 9),
    "deleted": os.unlink,
}


def files(folder):
    return {path.name: path.read_bytes() for path in folder.glob("[!.]*")}


@pytest.fixture
def home(tmp_path):
    return tmp_path / "home"


@pytest.fixture
def stored(checkpoint, home):
    return ensure_pack(str(checkpoint), None, home)


@pytest.fixture
def given(pack_dir, tmp_path):
    """A pack in a folder of the user's."""
    return shutil.copytree(pack_dir, tmp_path / "given")


@pytest.fixture
def logits(home):
    def run(source):
        with lumabri.load(source, settings=Settings(home)) as model:
            return model.logits(range(40))

    return run


@pytest.fixture
def root(home):
    """What `serve` and `sign` would sign."""

    def of(source):
        with closing(model_folder(str(source), None, Settings(home))) as folder:
            return folder.root

    return of


def without_checksums(pack):
    """As release 0.1.0 left it."""
    (pack / ".checksums").unlink()
    return pack


@pytest.mark.parametrize("file", [*FILES, ".checksums"])
def test_a_local_run_refuses_damage_and_the_next_repacks_it(checkpoint, stored, logits, file):
    expected, before = logits(checkpoint), files(stored)
    HARMS["flipped"](stored / file)
    with pytest.raises(Damaged, match="start again with its checkpoint"):
        logits(checkpoint)
    untouched = (stored / "dense-001.safetensors").stat().st_ino
    assert np.array_equal(logits(checkpoint), expected)
    assert files(stored) == before
    assert (stored / "dense-001.safetensors").stat().st_ino == untouched
    assert not (stored / ".damaged").exists()


@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize("listed", [True, False])
@pytest.mark.parametrize("file", [EXPERTS, "pack.json", "tokenizer.json"])
def test_a_stored_pack_is_mended_before_it_is_signed(checkpoint, stored, root, harm, listed, file):
    expected, before = root(checkpoint), files(stored)
    HARMS[harm]((stored if listed else without_checksums(stored)) / file)
    assert root(checkpoint) == expected
    assert files(stored) == before


@pytest.mark.parametrize("harm", HARMS)
def test_a_users_pack_is_refused_until_restored_and_never_written(given, pack_dir, root, harm):
    HARMS[harm](given / "tokenizer.json")
    names = sorted(os.listdir(given))  # noqa: PTH208
    with pytest.raises(Damaged, match=r"tokenizer\.json .* restore the file from a copy"):
        root(given)
    assert sorted(os.listdir(given)) == names  # noqa: PTH208
    shutil.copy(pack_dir / "tokenizer.json", given)
    assert root(given) == root(pack_dir)


def test_only_blocks_that_are_used_are_checked(given, home):
    flip_bit(given / EXPERTS, 5000)
    folder = Folder(ensure_pack(str(given), None, home), home)
    folder.map(Extent("ends.safetensors", 0, 9))
    folder.check_unchanged(*folder.sizes)
    for use in (folder.map, folder.read):
        with pytest.raises(Damaged, match=f"MiB 0 of {EXPERTS} has changed"):
            use(Extent(EXPERTS, 0, 1))


def test_checksums_are_xxh3_and_leave_the_root_as_it_was(given, root):
    data, expected = (given / "pack.json").read_bytes(), root(given)
    entry = b"%d pack.json\n" % len(data) + xxhash.xxh3_64(data).digest()
    assert entry in (given / ".checksums").read_bytes()
    assert root(without_checksums(given)) == expected


def test_a_list_in_a_newer_format_asks_for_an_upgrade(given, logits):
    data = b"lumabri checksums 2\n"
    (given / ".checksums").write_bytes(data + xxhash.xxh3_64(data).digest())
    with pytest.raises(BadInput, match="newer Lumabri"):
        logits(given)


def test_a_checkpoint_that_gives_other_bytes_mends_nothing(checkpoint, tmp_path, home, root):
    source = shutil.copytree(checkpoint, tmp_path / "source")
    pack = ensure_pack(str(source), None, home)
    stat = (source / "tokenizer.json").stat()
    flip_bit(source / "tokenizer.json", 50)
    os.utime(source / "tokenizer.json", ns=(stat.st_atime_ns, stat.st_mtime_ns))
    flip_bit(pack / "tokenizer.json", 60)
    before = files(pack)
    with pytest.raises(Damaged, match="delete the pack and start again"):
        root(source)
    assert files(pack) == before


@pytest.mark.parametrize("listed", [True, False])
def test_an_edit_is_accepted_when_asked(given, home, root, listed):
    before = root(given if listed else without_checksums(given))
    rot(given / "tokenizer_config.json", 30, home)
    with pytest.raises(Damaged, match="--accept-changes"):
        ensure_pack(str(given), None, home, check=True)
    accept_changes(str(given), home)
    assert root(ensure_pack(str(given), None, home, check=True)) != before


def test_repacking_keeps_what_may_have_been_an_edit(checkpoint, stored, root):
    (stored / "tokenizer_config.json").write_text("{}")
    root(checkpoint)
    assert (stored / ".tokenizer_config.json.was").read_text() == "{}"


def test_a_pack_without_checksums_is_compared_with_its_checkpoint(checkpoint, stored, logits):
    before, listed = files(stored), (stored / ".checksums").read_bytes()
    flip_bit(without_checksums(stored) / EXPERTS, 5000)
    logits(checkpoint)
    assert (files(stored), (stored / ".checksums").read_bytes()) == (before, listed)


@pytest.mark.parametrize("harm", ["written", "rotted", "cut"])
def test_a_pack_without_checksums_is_compared_with_its_hashes(given, pack_dir, home, root, harm):
    expected = Folder(without_checksums(given), home).root
    if harm == "rotted":
        rot(given / EXPERTS, 5000, home)
    else:
        HARMS["flipped" if harm == "written" else harm](given / EXPERTS)
    with pytest.raises(LumabriError, match=EXPERTS):
        ensure_pack(str(given), None, home, check=True)
    shutil.copy(pack_dir / EXPERTS, given)
    assert root(given) == expected


def test_a_pack_with_no_evidence_is_taken_as_it_is_once(given, logits, caplog):
    without_checksums(given)
    for _ in range(2):
        logits(given)
    assert caplog.text.count("it is taken as it is now") == 1
    assert not (given / ".checksums").exists()
    flip_bit(given / "ends.safetensors", 5000)
    with pytest.raises(Damaged):
        logits(given)


@pytest.mark.parametrize("harm", ["flipped", "deleted"])
def test_what_was_taken_as_it_was_is_mended_once_the_checkpoint_is_named(
    checkpoint, stored, pack_dir, root, harm
):
    before, listed = files(stored), (stored / ".checksums").read_bytes()
    HARMS[harm](without_checksums(stored) / (EXPERTS if harm == "flipped" else "tokenizer.json"))
    assert root(stored) != root(pack_dir)
    assert root(checkpoint) == root(pack_dir)
    assert (files(stored), (stored / ".checksums").read_bytes()) == (before, listed)
    assert not (stored / ".unconfirmed-v1").exists()


def test_an_accepted_edit_is_not_undone_by_the_checkpoint(checkpoint, stored, home, root):
    root(without_checksums(stored))
    flip_bit(stored / EXPERTS, 5000)
    assert root(accept_changes(str(stored), home)) == root(checkpoint)


def replace_pack(old, new, command):
    if command == "mv":
        shutil.rmtree(old)
    subprocess.run([*command.split(), "-T", new, old], check=True)


@pytest.mark.parametrize("command", ["mv", "cp -a", "cp -r"])
@pytest.mark.parametrize("evidence", ["hashes", "list"])
def test_another_pack_in_the_same_place_is_not_damage(
    given, checkpoint, home, root, tmp_path, command, evidence
):
    other = ensure_pack(str(checkpoint), "q4", home, out=tmp_path / "other")
    expected = root(other)
    without_checksums(given)
    assert (root(given) if evidence == "list" else Folder(given, home).root) != expected
    replace_pack(given, without_checksums(other), command)
    assert root(given) == expected
    flip_bit(given / EXPERTS, 5000)
    with pytest.raises(Damaged):
        root(given)


@pytest.mark.parametrize("command", ["mv", "cp -a", "cp -r"])
@pytest.mark.parametrize("evidence", ["hashes", "list"])
def test_a_damaged_copy_of_the_same_pack_is_damage(given, home, root, tmp_path, command, evidence):
    copy = shutil.copytree(without_checksums(given), tmp_path / "copy")
    expected = root(given) if evidence == "list" else Folder(given, home).root
    flip_bit(copy / EXPERTS, 5000)
    replace_pack(given, copy, command)
    with pytest.raises(Damaged, match=EXPERTS):
        root(given)
    flip_bit(given / EXPERTS, 5000)
    assert root(given) == expected


def test_a_pack_without_checksums_runs_from_a_read_only_home(given, home, logits, monkeypatch):
    expected = logits(given)
    monkeypatch.setattr(packing.os, "access", lambda *_: False)
    assert np.array_equal(logits(without_checksums(given)), expected)
    assert not (home / "checksums").exists()


def test_work_begun_without_checksums_is_finished_with_them(checkpoint, pack_dir, home, tmp_path):
    def stop_half_way(label, done, total):
        if done > total / 2:
            raise KeyboardInterrupt

    out = tmp_path / "out"
    with pytest.raises(KeyboardInterrupt):
        ensure_pack(str(checkpoint), None, home, stop_half_way, out=out)
    shutil.rmtree(writer.unfinished(out) / "checksums")
    ensure_pack(str(checkpoint), None, home, out=out)
    assert (out / ".checksums").read_bytes() == (pack_dir / ".checksums").read_bytes()


def test_a_hub_model_is_mended_from_the_hubs_cache_and_never_by_a_download(
    checkpoint, swarm, home, tmp_path
):
    with Hub("maker/tiny", checkpoint) as hub:
        env = hub.environment(tmp_path / "hf")
        pack = Path(swarm.run("pack", "maker/tiny", home=home, env=env).stdout.strip())
        before, hub.repo = files(pack), "gone"
        flip_bit(without_checksums(pack) / EXPERTS, 5000)
        assert "has been repacked" in swarm.run("pack", "maker/tiny", home=home, env=env).stderr
        assert files(pack) == before

        shutil.rmtree(tmp_path / "hf")
        flip_bit(pack / EXPERTS, 5000)
        refused = swarm.run("pack", "maker/tiny", home=home, env=env)
        assert refused.returncode == 1
        assert "delete the pack and start again" in refused.stderr


def test_an_origin_that_meets_rot_stops_and_restarts_as_the_same_version(
    checkpoint, stored, swarm, home, root
):
    expected = swarm.chat("--local", stored)["logits_sha256"]
    root(checkpoint)
    rot(stored / "ends.safetensors", 5000, home)
    origin = swarm.serve("--model", checkpoint, "--no-exec", home=home)
    signed = (home / "signed_versions").read_text()
    refused = swarm.run("chat", "--tracker", origin.address, "--experts", "local", "--prompt", "Hi")
    assert (refused.returncode, refused.stdout) == (1, "")
    assert origin.process.wait(TIMEOUT_S) == 1
    assert "MiB 0 of ends.safetensors has changed" in origin.log()

    origin = swarm.serve("--model", checkpoint, "--no-exec", home=home)
    assert (home / "signed_versions").read_text() == signed
    reply = swarm.chat("--tracker", origin.address, "--experts", "local")
    assert reply["logits_sha256"] == expected


@pytest.mark.parametrize("head", ["trained", "the embedding"])
@pytest.mark.parametrize("was_served", [False, True])
def test_a_head_that_an_old_pack_left_out_is_packed(tmp_path, home, root, head, was_served):
    """Release 0.1.0 believed `tie_word_embeddings`, and never looked at the checkpoint's head."""
    config = CONFIGS["olmoe"] | {"tie_word_embeddings": True}
    tensors = read_tensors(write_fixture(tmp_path / "untied", "olmoe"))
    tied = tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"]}
    old = ensure_pack(str(write_checkpoint(tmp_path / "tied", config, tied)), None, home)
    source = write_checkpoint(tmp_path / "tuned", config, tensors if head == "trained" else tied)
    expected = files(stored := ensure_pack(str(source), None, home))
    shutil.rmtree(stored)
    old.rename(stored)
    if was_served:
        root(stored)
    inodes = {path: path.stat().st_ino for path in without_checksums(stored).glob("[!.]*")}

    assert files(ensure_pack(str(source), None, home)) == expected
    repacked = {path.name for path, inode in inodes.items() if path.stat().st_ino != inode}
    assert repacked == ({"ends.safetensors", "pack.json"} if head == "trained" else set())
