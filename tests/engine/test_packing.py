import fcntl
import hashlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import ml_dtypes  # noqa: F401, which teaches numpy bfloat16
import numpy as np
import pytest
import safetensors
import safetensors.numpy

from lumabri import kernels
from lumabri.engine.fixture import write_fixture
from lumabri.engine.packing import ensure_pack, writer
from lumabri.errors import BadInput, LumabriError
from tests.support.models import local_generator, open_pack

SHARD = "model-00002-of-00002.safetensors"


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture
def copy(checkpoint, tmp_path):
    return shutil.copytree(checkpoint, tmp_path / "checkpoint")


@pytest.fixture
def make(tmp_path):
    return lambda source, quant=None, **more: ensure_pack(
        str(source), quant, tmp_path / "home", **more
    )


def unshard(folder):
    tensors = {}
    for shard in folder.glob("model*"):
        if shard.suffix == ".safetensors":
            tensors |= safetensors.numpy.load_file(shard)
        shard.unlink()
    return tensors


@pytest.mark.parametrize("quant", ["q8", "q4", "q4s", "f32"])
def test_a_pack_is_the_same_from_any_shards_kernels_and_threads(checkpoint, copy, make, quant):
    expected = files(make(checkpoint, quant))
    tensors = {name: t.astype(np.float32) for name, t in unshard(copy).items()}
    safetensors.numpy.save_file(tensors, copy / "model.safetensors")
    kernels.configure("scalar", 1)
    try:
        assert files(make(copy, quant)) == expected
    finally:
        kernels.configure()


def test_the_safetensors_library_reads_a_pack(pack_dir, pack):
    for path in pack_dir.glob("*.safetensors"):
        assert safetensors.numpy.load_file(path)
    experts = safetensors.numpy.load_file(pack_dir / "experts-001.safetensors")["experts"]
    assert experts[5].tobytes() == pack.store.read(pack.experts.extent(1, 5))


def test_a_pack_is_kept_until_its_checkpoint_changes(copy, make):
    first = make(copy)
    stamp = (first / "pack.json").stat().st_mtime_ns
    assert make(copy) == make(first) == first
    assert (first / "pack.json").stat().st_mtime_ns == stamp
    edit_json(copy / "config.json", rope_theta=10)
    assert make(copy) != first
    with pytest.raises(BadInput, match="already packed as q8"):
        make(first, "q4")


def test_only_the_files_that_packing_reads_count_as_a_change(copy, make):
    first = make(copy)
    for stray in ("nohup.out", "replies.json"):
        (copy / stray).write_text("{}")
    assert make(copy) == first
    for read in (SHARD, "model.safetensors.index.json", "tokenizer.json", "LICENSE"):
        (copy / read).touch()
        assert first != (first := make(copy))


def test_a_stored_pack_is_named_after_the_files_that_went_into_it(copy, make):
    stamps = [(p.name, p.stat().st_size, p.stat().st_mtime_ns) for p in sorted(copy.iterdir())]
    version = hashlib.sha256(ascii((str(copy.resolve()), stamps)).encode()).hexdigest()
    (copy / "README.md").touch()
    assert make(copy).name == f"checkpoint-{version[:12]}-q8"


def test_neighbours_that_pack_at_once_get_one_pack(checkpoint, pack_dir, make):
    with ThreadPoolExecutor(3) as threads:
        (folder,) = set(threads.map(make, [checkpoint] * 3))
    assert files(folder) == files(pack_dir)
    assert list(folder.parent.iterdir()) == [folder]


def test_a_writer_that_waited_for_one_who_gave_up_still_excludes_others(tmp_path, monkeypatch):
    folder = writer.unfinished(tmp_path / "out")

    def flock_after_a_neighbour(*arguments):
        monkeypatch.undo()
        folder.rmdir()
        fcntl.flock(*arguments)

    monkeypatch.setattr(fcntl, "flock", flock_after_a_neighbour)
    with writer.working_on(tmp_path / "out"):
        newcomer = os.open(folder, os.O_RDONLY)
        with pytest.raises(BlockingIOError):
            fcntl.flock(newcomer, fcntl.LOCK_EX | fcntl.LOCK_NB)
        os.close(newcomer)


def test_a_killed_pack_is_not_finished_and_resumes(checkpoint, pack_dir, make, tmp_path):
    out = tmp_path / "out"
    program = f"""
import os, pathlib
from lumabri.engine.packing import ensure_pack
def die_half_way(label, done, total):
    if done > total / 2:
        os.kill(os.getpid(), 9)
ensure_pack({str(checkpoint)!r}, None, None, die_half_way, out=pathlib.Path({str(out)!r}))
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == -signal.SIGKILL
    assert not out.exists()
    shares = []
    make(checkpoint, out=out, progress=lambda _, done, total: shares.append(done / total))
    assert shares[0] > 0.2
    assert shares[-1] == 1
    assert files(out) == files(pack_dir)


def test_memory_does_not_grow_with_the_model(tmp_path, make):
    def peak_bytes(scale):
        sizes = {"vocab_size": 20_000 * scale, "num_local_experts": 8 * scale}
        source = write_fixture(tmp_path / f"times{scale}", **sizes)
        tracemalloc.start()
        make(source)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    assert peak_bytes(10) < 1.3 * peak_bytes(1)


def truncate(folder):
    (folder / SHARD).write_bytes((folder / SHARD).read_bytes()[:-1000])


def change_tensors(change):
    def damage(folder):
        tensors = unshard(folder)
        change(tensors)
        safetensors.numpy.save_file(tensors, folder / "model.safetensors")

    return damage


def change_config(**changes):
    return lambda folder: edit_json(folder / "config.json", **changes)


NORM = "model.norm.weight"
DAMAGE = {
    "the model family 'bert' is not supported; use one of": change_config(model_type="bert"),
    "hidden_act to 'gelu'": change_config(hidden_act="gelu"),
    "sliding_attention to True": change_config(sliding_attention=True),
    "quantization_config to .*awq": change_config(quantization_config={"quant_method": "awq"}),
    "asks for 99 of 16 experts": change_config(num_experts_per_tok=99),
    "config.json is not a JSON object": lambda folder: (folder / "config.json").write_text("{"),
    "config.json is missing": lambda folder: (folder / "config.json").unlink(),
    f"{SHARD} is missing": lambda folder: (folder / SHARD).unlink(),
    f"{SHARD} is truncated": truncate,
    f"{SHARD} is not a safetensors file": lambda folder: (folder / SHARD).write_text(
        "version " * 9
    ),
    f"has no tensor {NORM}": change_tensors(lambda t: t.pop(NORM)),
    "model.safetensors has a tensor extra": change_tensors(
        lambda t: t.update(extra=t[NORM].copy())
    ),
    f"{NORM} in model.safetensors has the shape": change_tensors(
        lambda t: t.update({NORM: t[NORM][1:]})
    ),
    f"{NORM} holds a non-finite value": change_tensors(lambda t: t[NORM].fill(np.nan)),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_bad_checkpoint_is_refused_by_name(copy, make, tmp_path, message):
    DAMAGE[message](copy)
    with pytest.raises(BadInput, match=message):
        make(copy, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()
    is_found_half_way = message.startswith(NORM)
    assert (tmp_path / ".out.unfinished").exists() == is_found_half_way


def test_a_pack_is_not_taken_for_a_broken_checkpoint(pack_dir, make, tmp_path):
    with pytest.raises(BadInput, match="is a pack already"):
        make(pack_dir, out=tmp_path / "out")


def test_a_config_saved_on_windows(copy, pack_dir, make):
    path = copy / "config.json"
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert files(make(copy)) == files(pack_dir)


def test_nothing_is_overwritten(checkpoint, copy, make):
    with pytest.raises(BadInput, match="already exists"):
        make(checkpoint, out=copy)
    assert files(copy) == files(checkpoint)
    assert list(copy.parent.iterdir()) == [copy]


def test_free_disk_is_checked_first(checkpoint, make, monkeypatch, tmp_path):
    monkeypatch.setattr(writer, "free_bytes", lambda _: 1000)
    with pytest.raises(LumabriError, match="make room"):
        make(checkpoint, progress=lambda *_: pytest.fail("it began to write"))
    assert not list(tmp_path.rglob("*.unfinished"))


PACK_DAMAGE = {
    "newer Lumabri": lambda folder: edit_json(folder / "pack.json", version=99),
    "pack.json cannot be read": lambda folder: edit_json(folder / "pack.json", experts="f32"),
    "dense-002.safetensors is missing": lambda folder: (folder / "dense-002.safetensors").unlink(),
    "experts-000.* truncated": lambda folder: (folder / "experts-000.safetensors").write_text("x"),
    "misshapen": lambda folder: shutil.copy(
        folder / "dense-000.safetensors", folder / "dense-001.safetensors"
    ),
}


@pytest.mark.parametrize("message", PACK_DAMAGE)
def test_a_malformed_pack_is_refused_even_without_checksums(pack_dir, tmp_path, message):
    PACK_DAMAGE[message](folder := shutil.copytree(pack_dir, tmp_path / "pack"))
    (folder / ".checksums").unlink()
    with pytest.raises(BadInput, match=message):
        local_generator(open_pack(folder))


def test_a_file_is_written_in_whole_huge_pages_whatever_its_chunks():
    data, page = os.urandom(7 << 20), 2 << 20
    cuts = [0, 5, 5, page, 3 * page + 1, len(data)]
    chunks = (memoryview(data)[start:stop] for start, stop in pairwise(cuts))
    pieces = [bytes(piece) for piece in writer._in_huge_pages(chunks)]
    assert pieces == [data[start : start + page] for start in range(0, len(data), page)]
