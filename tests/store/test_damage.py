"""A bit that flips in a mirror or a published folder reaches no reader."""

import errno
import os
import random
from contextlib import ExitStack, closing
from itertools import pairwise

import pytest
import xxhash

from lumabri.errors import LumabriError, Unavailable
from lumabri.limits import MIB
from lumabri.store import mirror as mirror_module
from lumabri.store.checksums import Checksummer
from lumabri.store.folder import Folder
from lumabri.store.slice import Slice
from lumabri.store.source import Extent
from tests.support.files import block, copied, flip_bit, mirror_of, read_all, rot, write_files

SIZE = 20 * MIB + 7
WHOLE = Extent("weights", 0, SIZE)
USES = {
    "read": lambda store, extent: store.read(extent),
    "map": lambda store, extent: bytes(store.map(extent)),
    "copy": copied,
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("damage") / "model"
    return path, write_files(path, {"config": 100, "weights": SIZE})


@pytest.fixture
def warm(model, tmp_path):
    """Opens a mirror that an earlier one has filled."""

    def open_():
        mirror, upstream = mirror_of(model[0], tmp_path)
        stack.callback(mirror.close)
        return mirror, upstream

    with ExitStack() as stack:
        with closing(open_()[0]) as first:
            first.fetch(WHOLE, Extent("config", 0, 100))
        yield open_


@pytest.fixture
def hashed(monkeypatch):
    """The size of each block that a mirror has given to SHA-256."""
    sizes, digest = [], mirror_module.digest
    monkeypatch.setattr(mirror_module, "digest", lambda d: sizes.append(len(d)) or digest(d))
    return sizes


@pytest.mark.parametrize("size", [0, 1, MIB - 1, MIB, MIB + 1, 3 * MIB])
def test_checksums_do_not_depend_on_the_chunks(size):
    dice, made = random.Random(size), Checksummer()
    data = dice.randbytes(size)
    cuts = [0, *sorted(dice.randint(0, size) for _ in range(5)), size]
    for start, stop in pairwise(cuts):
        made.add(data[start:stop])
    blocks = (data[at : at + MIB] for at in range(0, size, MIB))
    assert made.checksums == b"".join(xxhash.xxh3_64(data).digest() for data in blocks)


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("has_checksums", [True, False])
def test_only_the_damaged_blocks_are_fetched_again(warm, model, use, has_checksums, caplog):
    mirror, upstream = warm()
    if not has_checksums:
        (mirror.folder / "checksums-v1").unlink()
    for offset in (0, 9 * MIB - 1, SIZE - 1):
        flip_bit(mirror.path("weights"), offset)
    assert USES[use](mirror, WHOLE) == model[1]["weights"]
    assert sorted(upstream.served) == [("weights", n) for n in (0, 8, 20)]
    assert mirror.path("weights").read_bytes() == model[1]["weights"]
    assert "weights of model was damaged on this disk" in caplog.text


@pytest.mark.parametrize("use", USES)
def test_damage_that_nobody_can_mend_fails_only_those_who_need_it(warm, model, use):
    mirror, upstream = warm()
    flip_bit(mirror.path("weights"), 5 * MIB)
    upstream.lost = {("weights", 5)}
    assert USES[use](mirror, block(4)) == model[1]["weights"][4 * MIB :][:MIB]
    with pytest.raises(Unavailable, match=r"MiB 5 of weights was damaged.*nobody has it"):
        USES[use](mirror, WHOLE)
    with pytest.raises(Unavailable):
        USES[use](mirror, Extent("weights", 6 * MIB - 1, 1))
    upstream.lost = set()
    assert USES[use](mirror, WHOLE) == model[1]["weights"]


def test_a_block_is_checked_once_when_it_is_first_mapped(warm, monkeypatch, hashed):
    mirror, _ = warm()
    blocks, preadv = [], os.preadv
    monkeypatch.setattr(
        os, "preadv", lambda fd, into, at: blocks.append(at // MIB) or preadv(fd, into, at)
    )
    mirror.fetch(WHOLE)
    for extent in (Extent("weights", MIB - 1, 2), block(1), block(7), block(7)):
        mirror.map(extent)
    assert (blocks, hashed) == ([0, 1, 7], [])


@pytest.mark.parametrize(
    ("harm", "hashes"),
    [(os.unlink, 22), (lambda p: os.truncate(p, 8 * 20 + 3), 2), (lambda p: flip_bit(p, 30), 1)],
)
def test_lost_checksums_cost_one_hashing_and_no_download(warm, model, hashed, harm, hashes):
    harm(warm()[0].folder / "checksums-v1")
    for _ in range(2):
        mirror, upstream = warm()
        assert read_all(mirror) == model[1]
        assert (upstream.served, len(hashed)) == ([], hashes)


def test_a_bad_sector_is_mended_and_a_disk_that_keeps_nothing_is_named(warm, model, monkeypatch):
    mirror, _ = warm()
    pread, failures = os.pread, [1]

    def failing(descriptor, size, offset):
        is_ours = os.fstat(descriptor).st_ino == mirror.path("weights").stat().st_ino
        if is_ours and failures:
            raise OSError(errno.EIO, str(failures.pop()))
        return pread(descriptor, size, offset)

    monkeypatch.setattr(os, "pread", failing)
    assert mirror.read(block(2)) == model[1]["weights"][2 * MIB :][:MIB]
    assert not failures
    failures += range(99)
    with pytest.raises(LumabriError, match="point LUMABRI_CACHE at another disk"):
        mirror.read(block(3))


def test_a_donor_sends_no_damage_and_wants_the_piece_again(warm, model):
    mirror, upstream = warm()
    share = Slice(mirror, 99 * MIB)
    sound = share.read(block(5))
    flip_bit(mirror.path("weights"), 5 * MIB)
    with pytest.raises(Unavailable, match="ask another peer"):
        share.read(block(5))
    share.recount()
    assert (len(share.begun), upstream.served) == (1, [])
    share.fill(share.begun)
    assert share.read(block(5)) == sound


@pytest.mark.parametrize("use", USES)
def test_a_published_folder_keeps_its_root_and_gives_out_no_rot(tmp_path, use):
    path, home = tmp_path / "model", tmp_path / "home"
    contents = write_files(path, {"weights": 3 * MIB})
    root = Folder(path, home).root
    rot(path / "weights", MIB, home)
    folder = Folder(path, home)
    assert folder.root == root
    assert USES[use](folder, block(0)) == contents["weights"][:MIB]
    with pytest.raises(LumabriError, match="MiB 1 of weights is damaged on disk; restore"):
        USES[use](folder, Extent("weights", MIB + 9, 1))
