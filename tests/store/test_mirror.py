import errno
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from itertools import product

import psutil
import pytest

from lumabri.errors import LumabriError, Unavailable
from lumabri.limits import KIB, MIB
from lumabri.settings import Settings
from lumabri.store import sparse
from lumabri.store.cache import Cache
from lumabri.store.mirror import Mirror
from lumabri.store.source import Extent
from lumabri.trust.keys import SecretKey
from lumabri.trust.manifest import File, Manifest
from lumabri.trust.version import Version
from tests.support.files import block, disk_usage, flip_bit, mirror_of, read_all, write_files

SIZES = {"weights": 40 * MIB, "config": 100}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("mirrored") / "model"
    return path, write_files(path, SIZES)


@pytest.fixture
def opened(model, tmp_path):
    def open_(**options):
        mirror, upstream = mirror_of(model[0], tmp_path, **options)
        stack.callback(mirror.close)
        return mirror, upstream

    with ExitStack() as stack:
        yield open_


def marks_left_by(mirror):
    """Those of the weights, as they are on disk."""
    return (mirror.folder / "present").read_bytes()[mirror.manifest.first_block["weights"] :][:40]


def test_fetch_takes_only_what_it_touches_and_only_once(opened):
    mirror, upstream = opened(ahead_blocks=32)
    assert (upstream.served, upstream.lists) == ([], [])
    assert mirror.path("weights").stat().st_size == 40 * MIB
    mirror.fetch(Extent("weights", MIB - 1, 2), block(1), block(7))
    mirror.map(block(2))
    mirror.map(block(7))
    mirror.close()
    assert sorted(upstream.served) == [("weights", n) for n in (0, 1, 2, 7)]
    assert upstream.lists == ["weights"]
    assert disk_usage(mirror.folder) < 4.1 * MIB


def test_a_sequential_reader_is_served_by_long_ranges(opened, model):
    mirror, upstream = opened(ahead_blocks=32)
    data = b"".join(mirror.read(block(n)) for n in range(40))
    assert data == model[1]["weights"]
    assert len(upstream.served) == 40
    assert len(upstream.calls) <= 10


def test_a_short_read_brings_little_more(opened):
    mirror, upstream = opened(ahead_blocks=32)
    for offset in range(10 * MIB + MIB // 2, 11 * MIB + MIB // 2, 128 * KIB):
        mirror.read(Extent("weights", offset, 128 * KIB))
    mirror.close()
    assert sorted(number for _, number in upstream.served) == [10, 11, 12, 13]


def test_a_lost_block_fails_only_those_who_need_it(opened, model):
    mirror, upstream = opened(ahead_blocks=32)
    upstream.lost = {("weights", 5)}
    for number in (*range(5), 6, 7):
        assert mirror.read(block(number)) == model[1]["weights"][number * MIB :][:MIB]
    for use in (mirror.read, mirror.map):
        with pytest.raises(Unavailable):
            use(block(5))
    upstream.lost = set()
    assert read_all(mirror) == model[1]


def test_a_failed_download_is_tried_again_by_a_reader_that_only_joined_it(opened, model):
    mirror, upstream = opened()
    blocks, start = upstream.blocks, mirror._start
    asked, joined = threading.Event(), threading.Event()

    def fail_once(*_):
        upstream.blocks = blocks
        asked.set()
        joined.wait()
        raise Unavailable("nobody has it")

    def start_and_tell(*arguments):
        downloads = start(*arguments)
        joined.set()
        return downloads

    upstream.blocks = fail_once
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(mirror.fetch, block(3))
        asked.wait()
        mirror._start = start_and_tell
        assert mirror.read(Extent("weights", 0, 6 * MIB)) == model[1]["weights"][: 6 * MIB]
    assert isinstance(first.exception(), Unavailable)


def test_sharers_download_each_block_once(opened, model):
    pairs = [opened() for _ in range(3)]
    with ThreadPoolExecutor(6) as pool:
        assert all(got == model[1] for got in pool.map(read_all, [m for m, _ in pairs] * 2))
    assert sum(len(upstream.served) for _, upstream in pairs) == 41


def test_a_frozen_sharer_only_delays_the_others(opened, model, monkeypatch):
    monkeypatch.setattr(sparse, "_CLAIM_PATIENCE_S", 0.05)
    with opened()[0]._files.claim("weights", range(40)):
        assert read_all(opened()[0]) == model[1]


def test_blocks_are_marked_durable_only_after_one_shared_sync(opened, monkeypatch):
    monkeypatch.setattr(sparse, "_SYNC_DELAY_S", 600)
    mirror, _ = opened()
    seen, fdatasync = [], os.fdatasync
    monkeypatch.setattr(
        os, "fdatasync", lambda fd: (fdatasync(fd), seen.append(mirror.present("weights")))
    )
    for number in range(40):
        mirror.fetch(block(number))
    mirror.close()
    assert seen == [sparse.WRITTEN * 40]
    assert marks_left_by(mirror) == sparse.DURABLE * 40


def test_a_power_cut_loses_only_marks_that_were_not_durable(opened, model, tmp_path, monkeypatch):
    monkeypatch.setattr(sparse, "_SYNC_DELAY_S", 600)
    first, _ = opened()
    first.fetch(block(0))
    first.close()
    second, _ = opened()
    second.fetch(block(1), block(2))
    after = shutil.copytree(tmp_path / "cache", tmp_path / "after" / "cache")
    with next(after.glob("v1/*/files/weights")).open("r+b") as file:
        file.seek(MIB)
        file.write(bytes(MIB))  # never reached the platter

    mirror, upstream = opened(cache=after, cas=tmp_path / "after" / "cas")
    assert mirror.present("weights")[:3] == b"\1\0\0"
    assert read_all(mirror) == model[1]
    assert ("weights", 0) not in upstream.served


def test_a_late_sync_does_not_mark_what_was_found_damaged(opened, tmp_path, monkeypatch):
    monkeypatch.setattr(sparse, "_SYNC_DELAY_S", 600)
    mirror, _ = opened()
    mirror.fetch(block(0), block(1))
    flip_bit(mirror.path("weights"), 0)
    with closing(Cache(Settings(tmp_path))) as cache:
        assert cache.verify(cache.entries()[0]) == {"weights": [0]}
    mirror.close()
    assert marks_left_by(mirror)[:2] == sparse.MISSING + sparse.DURABLE


def test_damage_found_in_the_middle_of_a_sync_stays_found(opened, monkeypatch):
    monkeypatch.setattr(sparse, "_SYNC_DELAY_S", 600)
    mirror, other = opened()[0], opened()[0]
    mirror.fetch(block(0))
    verifier = threading.Thread(target=other._files.forget, args=("weights", [0]))

    def look_and_be_overtaken(file):
        marks = other.present(file)
        verifier.start()
        verifier.join(0.3)
        return marks

    monkeypatch.setattr(mirror._files, "marks", look_and_be_overtaken)
    mirror.close()
    verifier.join()
    assert not any(other.present("weights"))


def test_a_failed_sync_takes_the_marks_back(opened, monkeypatch, caplog):
    monkeypatch.setattr(sparse, "_SYNC_DELAY_S", 600)
    mirror, _ = opened()
    mirror.fetch(block(3))
    failures = [OSError(errno.EIO, "Input/output error")]

    def fdatasync(descriptor):
        if failures:
            raise failures.pop()

    monkeypatch.setattr(os, "fdatasync", fdatasync)
    mirror.close()
    assert not any(marks_left_by(mirror))
    assert "Input/output error" in caplog.text


@pytest.mark.parametrize("part", ["files/weights", "present", "manifest", "version", "hashes/*"])
@pytest.mark.parametrize("harm", [os.unlink, lambda path: os.truncate(path, 9)])
def test_a_deleted_or_cut_part_is_mended(opened, model, part, harm):
    mirror, _ = opened()
    mirror.fetch(block(0))
    mirror.close()
    harm(next(mirror.folder.glob(part)))
    assert opened()[0].read(Extent("weights", 0, 2 * MIB)) == model[1]["weights"][: 2 * MIB]


def test_a_file_cut_while_open_is_an_error(opened):
    mirror, _ = opened()
    mirror.fetch(block(3))
    os.truncate(mirror.path("weights"), 9)
    for use in (
        lambda: mirror.read(block(3)),
        lambda: mirror.map(block(3)),
        lambda: mirror.fetch(block(39)),
    ):
        with pytest.raises(LumabriError, match="cut short"):
            use()


def test_a_model_of_two_terabytes_opens_without_its_hashes(tmp_path):
    class Upstream:
        manifest = Manifest(File(f"part-{n}", 10 << 30, bytes(32)) for n in range(200))

        def close(self):
            pass

    version = Version.sign(SecretKey.generate(), "huge", Upstream.manifest.root, 1)
    mirror = Mirror(version, Cache(Settings(tmp_path)), Upstream())
    mirror.close()
    assert mirror.path("part-199").stat().st_size == 10 << 30
    assert disk_usage(tmp_path) < 3 * MIB


def test_at_no_instant_is_a_mark_ahead_of_its_data(opened, model, monkeypatch):
    """Looks at the disk after every write, which is all that a `kill -9` could leave."""
    mirror, _ = opened()
    pwrite, looks = os.pwrite, []

    def write_some_and_look(descriptor, data, offset):
        written = pwrite(descriptor, data[: MIB // 2], offset)
        marked = [n * MIB for n, mark in enumerate(mirror.present("weights")) if mark]
        with mirror.path("weights").open("rb") as file:
            on_disk = file.read(4 * MIB)
        looks.append(all(on_disk[at:][:MIB] == model[1]["weights"][at : at + MIB] for at in marked))
        return written

    monkeypatch.setattr(os, "pwrite", write_some_and_look)
    mirror.fetch(Extent("weights", 0, 4 * MIB))
    mirror.close()
    assert len(looks) > 12
    assert all(looks)


@pytest.mark.parametrize("part", [".", "files"])
def test_a_mirror_deleted_and_made_anew_while_open_gives_no_zeros(opened, part):
    mirror, _ = opened()
    mirror.map(block(0))
    shutil.rmtree(mirror.folder / part)
    opened()[0].fetch(block(1))
    for use, number in product((mirror.map, mirror.read), range(3)):
        with pytest.raises(LumabriError, match="deleted while in use"):
            use(block(number))


def test_a_closed_mirror_keeps_no_file_open_and_says_that_it_is_closed(opened, tmp_path):
    mirror, _ = opened()
    mirror.read(block(0))
    mirror.close()
    assert not [file for file in psutil.Process().open_files() if str(tmp_path) in file.path]
    with pytest.raises(Unavailable, match="closed"):
        mirror.read(block(0))
