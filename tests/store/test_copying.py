"""`Store.copy`: the right bytes, checked by the read that brings them, on any file system."""

import errno
import fcntl
import mmap
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil
import pytest

from lumabri.errors import BadInput, LumabriError
from lumabri.limits import MIB
from lumabri.store.checksums import FirstUse
from lumabri.store.folder import Folder
from lumabri.store.source import Extent
from tests.support.files import cached_pages, copied, mirror_of, rot, write_files
from tests.support.footprint import drop_unmapped

PAGE, SIZE = mmap.PAGESIZE, 4 * MIB + 17
MIDDLE = Extent("weights", MIB + PAGE, 2 * MIB)


@pytest.fixture
def data(tmp_path):
    return write_files(tmp_path / "model", {"weights": SIZE})["weights"]


@pytest.fixture(params=["folder", "mirror"])
def opened(request, tmp_path, data):
    """A function that opens the store afresh, and the path of its file."""
    model, home = tmp_path / "model", tmp_path / "home"
    if request.param == "folder":
        assert Folder(model, home).root
        return lambda: closing(Folder(model, home)), model / "weights"
    with closing(mirror_of(model, home)[0]) as mirror:
        mirror.fetch(Extent("weights", 0, SIZE))
    return lambda: closing(mirror_of(model, home)[0]), mirror.path("weights")


@pytest.fixture
def reads(monkeypatch):
    """The offset and size of each read of weights. A trial of direct reads is left out."""
    made, preadv, pread = [], os.preadv, os.pread

    def noting_preadv(descriptor, buffers, offset):
        if isinstance(buffers[0], memoryview):
            made.append((offset, sum(map(len, buffers))))
        return preadv(descriptor, buffers, offset)

    def noting_pread(descriptor, size, offset):
        made.extend([(offset, size)] * (size >= MIB))
        return pread(descriptor, size, offset)

    monkeypatch.setattr(os, "preadv", noting_preadv)
    monkeypatch.setattr(os, "pread", noting_pread)
    return made


@pytest.mark.parametrize("direct", [True, False])
def test_any_range_takes_one_read_whether_its_blocks_are_new_or_not(opened, data, reads, direct):
    edges = [0, 1, PAGE, MIB - 1, MIB, MIB + 3 * PAGE + 5, 4 * MIB, SIZE]
    for start, stop in ((start, stop) for start in edges for stop in edges if start < stop):
        with opened[0]() as store:
            reads.clear()
            for _ in range(2):
                extent = Extent("weights", start, stop - start)
                assert copied(store, extent, direct) == data[start:stop]
            assert len(reads) == 2


def test_a_block_is_read_whole_only_for_its_first_check(opened, reads):
    with opened[0]() as store:
        reads.clear()
        for extent in (MIDDLE, MIDDLE, Extent("weights", PAGE, MIB)):
            copied(store, extent)
        store.map(MIDDLE)
    assert reads == [(MIB, 3 * MIB), MIDDLE[1:], (0, MIB + PAGE)]


def test_a_range_past_the_end_is_bad_input(opened):
    with opened[0]() as store, pytest.raises(BadInput):
        copied(store, Extent("weights", SIZE, 1))


@pytest.mark.parametrize("offset", [MIB, MIB + PAGE, 2 * MIB + 9, 3 * MIB, 4 * MIB - 1])
def test_damage_in_any_block_that_it_touches_is_mended_or_named(opened, data, tmp_path, offset):
    open_, path = opened
    rot(path, offset, tmp_path / "home")
    with open_() as store:
        if isinstance(store, Folder):
            with pytest.raises(LumabriError, match=f"MiB {offset // MIB} of weights is damaged"):
                copied(store, MIDDLE)
        else:
            assert copied(store, MIDDLE) == data[MIDDLE.offset :][: MIDDLE.size]
            assert path.read_bytes() == data


def test_a_read_that_fails_or_falls_short_gives_no_wrong_bytes(opened, data, monkeypatch):
    def bad_sector(*_):
        raise OSError(errno.EIO, "Input/output error")

    with opened[0]() as store:
        store.check(MIDDLE)
        for preadv in (bad_sector, lambda *_: PAGE):
            monkeypatch.setattr(os, "preadv", preadv)
            assert copied(store, MIDDLE) == data[MIDDLE.offset :][: MIDDLE.size]
        monkeypatch.setattr(os, "pread", bad_sector)
        with pytest.raises(LumabriError, match="disk"):
            copied(store, MIDDLE)


def test_a_file_that_is_cut_while_in_use_is_an_error(opened):
    open_, path = opened
    with open_() as store:
        copied(store, MIDDLE)
        os.truncate(path, 2 * MIB)
        with pytest.raises(LumabriError, match="restart"):
            copied(store, MIDDLE)


def test_a_folders_file_that_is_replaced_while_in_use_is_an_error(data, tmp_path):
    with closing(Folder(tmp_path / "model", tmp_path / "home")) as store:
        copied(store, MIDDLE)
        (tmp_path / "new").write_bytes(data[::-1])
        (tmp_path / "new").replace(tmp_path / "model/weights")
        with pytest.raises(LumabriError, match="changed on disk"):
            copied(store, MIDDLE)


def test_a_closed_store_keeps_no_file_open(opened):
    open_, path = opened
    with open_() as store:
        copied(store, MIDDLE)
    assert str(path) not in [file.path for file in psutil.Process().open_files()]


@pytest.mark.parametrize("refused", ["flag", "read"])
def test_a_file_system_may_refuse_direct_reads(opened, data, reads, monkeypatch, refused):
    control, preadv = fcntl.fcntl, os.preadv

    def refusing_control(descriptor, command, argument=0):
        if refused == "flag" and command == fcntl.F_SETFL and argument & os.O_DIRECT:
            raise OSError(errno.EINVAL, "Invalid argument")
        return control(descriptor, command, argument)

    def refusing_read(descriptor, buffers, offset):
        if control(descriptor, fcntl.F_GETFL) & os.O_DIRECT:
            raise OSError(errno.EINVAL, "Invalid argument")
        return preadv(descriptor, buffers, offset)

    monkeypatch.setattr(fcntl, "fcntl", refusing_control)
    monkeypatch.setattr(os, "preadv", refusing_read)
    with opened[0]() as store:
        reads.clear()
        assert copied(store, MIDDLE) == data[MIDDLE.offset :][: MIDDLE.size]
    assert len(reads) == 1


def test_a_direct_read_leaves_nothing_in_the_page_cache(opened):
    open_, path = opened
    with open_() as store:
        drop_unmapped([path])
        if cached_pages(path):
            pytest.skip("this file system keeps its files in RAM")
        copied(store, MIDDLE)
        assert not cached_pages(path)
        copied(store, MIDDLE, direct=False)
        assert cached_pages(path) >= MIDDLE.size // PAGE


@pytest.mark.parametrize("is_sound", [True, False])
def test_two_reads_that_share_a_block_check_it_once_and_share_the_verdict(is_sound):
    first_use, given = FirstUse({"weights": SIZE}), []
    first_began, second_read = threading.Event(), threading.Event()

    def first(blocks):
        given.append(blocks)
        first_began.set()
        return second_read.wait() and is_sound

    def second(blocks):
        given.append(blocks)
        second_read.set()
        return True

    with ThreadPoolExecutor(1) as pool:
        pool.submit(first_use.copy, Extent("weights", 0, MIB + 9), first)
        first_began.wait()
        assert first_use.copy(Extent("weights", MIB + 9, MIB), second) == is_sound
    assert given == [[0, 1], [2]]


def test_a_check_after_mending_does_not_vouch_for_a_read_before_it():
    first_use, extent = FirstUse({"weights": SIZE}), Extent("weights", 0, 9)
    claimed, mended = threading.Event(), threading.Event()

    def after_mending(blocks):
        claimed.set()
        return mended.wait()

    def before_mending(blocks):
        mended.set()
        return True

    assert not first_use.copy(extent, lambda blocks: False)
    with ThreadPoolExecutor(1) as pool:
        checker = pool.submit(first_use.copy, extent, after_mending)
        claimed.wait()
        assert not first_use.copy(Extent("weights", 9, 9), before_mending)
    assert checker.result()
    assert first_use.copy(Extent("weights", 9, 9), lambda blocks: True)
