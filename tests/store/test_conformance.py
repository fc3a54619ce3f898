"""What every `ByteSource` must do, and then what every `Store` must do too."""

import ctypes
import mmap
import os
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from hashlib import sha256

import numpy as np
import psutil
import pytest

from lumabri.errors import BadInput
from lumabri.limits import MIB
from lumabri.store.folder import Folder
from lumabri.store.source import Extent
from lumabri.swarm.peers.directory import Directory
from lumabri.swarm.peers.table import PeerTable
from lumabri.swarm.weights.maintainers import Maintainers
from lumabri.swarm.weights.remote_bytes import RemoteBytes
from lumabri.telemetry import Tally
from tests.support.files import read_all, write_files
from tests.support.maintainers import Market
from tests.support.swarm import wait_until

SIZES = {"big": 10 * MIB + 17, "deep/er/ünï code": 2 * MIB, "empty": 0, "one": 1}

all_bytes = pytest.mark.parametrize("source", ["folder", "mirror", "remote"], indirect=True)
all_stores = pytest.mark.parametrize("source", ["folder", "mirror"], indirect=True)


def areas():
    maps = psutil.Process().memory_maps(grouped=False)
    return [each for each in maps if each.path.endswith("/big")]


def resident():
    return sum(each.rss for each in areas())


@pytest.fixture(scope="module")
def market(tmp_path_factory):
    with Market(tmp_path_factory.mktemp("market")) as market:
        market.path = tmp_path_factory.mktemp("model")
        market.contents = write_files(market.path, SIZES)
        market.version = market.publish(market.path).role.version
        yield market


@pytest.fixture
def source(request, market):
    with Directory(market.settings()) as directory:
        make = {
            "folder": lambda: market.folder(market.path),
            "mirror": market.open,
            "remote": lambda: RemoteBytes(
                Maintainers(PeerTable(directory, market.version)), market.version.root, Tally()
            ),
        }
        with closing(make[request.param]()) as source:
            yield source


@all_bytes
def test_files_are_whole_and_of_true_size(source, market):
    assert source.sizes == SIZES
    assert read_all(source) == market.contents


@all_bytes
def test_the_root_is_as_the_protocol_defines_it(source, market):
    text = "lumabri manifest 1\n"
    for name, data in sorted(market.contents.items()):
        hashes = b"".join(sha256(data[at : at + MIB]).digest() for at in range(0, len(data), MIB))
        text += f"{sha256(hashes).hexdigest()} {len(data)} {name}\n"
    assert source.root == sha256(text.encode()).digest()


@all_bytes
def test_ranges_at_the_edges_of_blocks(source, market):
    edges = [0, 1, MIB - 1, MIB, MIB + 1, 2 * MIB]
    ranges = [(start, stop) for start in edges for stop in edges if start <= stop]
    for start, stop in [*ranges, (10 * MIB, SIZES["big"]), (SIZES["big"], SIZES["big"])]:
        assert source.read(Extent("big", start, stop - start)) == market.contents["big"][start:stop]


@all_bytes
def test_threads_read_at_once(source, market):
    def check(seed):
        start = random.Random(seed).randrange(8 * MIB)
        return (
            source.read(Extent("big", start, 2 * MIB)) == market.contents["big"][start:][: 2 * MIB]
        )

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(check, range(16)))


@all_bytes
def test_what_is_not_there_is_bad_input(source):
    extents = [Extent(name, 0, 0) for name in ("absent", "../big", "./big", "deep", "")]
    extents += [Extent("one", *span) for span in ((0, 2), (2, 0), (-1, 1), (1, -1), (0, 2**70))]
    for method in (
        getattr(source, name) for name in ("read", "fetch", "map") if hasattr(source, name)
    ):
        for extent in extents:
            with pytest.raises(BadInput):
                method(extent)


@all_bytes
def test_closing_twice_is_harmless(source):
    data = source.read(Extent("one", 0, 1))
    source.close()
    source.close()
    assert len(data) == 1


@all_stores
def test_a_view_is_aligned_read_only_and_outlives_the_store(source, market):
    view = source.map(Extent("big", MIB - 64, MIB))
    assert view.readonly
    assert (np.frombuffer(view, np.uint8).ctypes.data + 64) % mmap.PAGESIZE == 0
    assert len(source.map(Extent("empty", 0, 0))) == 0
    source.close()
    assert view == market.contents["big"][MIB - 64 : 2 * MIB - 64]


@all_stores
@pytest.mark.parametrize(
    "extent", [Extent("big", 5, 10 * MIB), Extent("big", 3 * MIB + 9000, 9000)]
)
def test_release_frees_ram_and_keeps_the_view(source, extent):
    view, before = source.map(extent), resident()
    digest = sha256(view).digest()
    assert resident() >= before + extent.size
    source.release(extent)
    assert resident() <= before
    assert sha256(view).digest() == digest


@all_stores
def test_an_anticipated_range_takes_no_more_ram_than_its_size(source):
    extent = Extent("big", 3 * MIB - mmap.PAGESIZE, 2 * mmap.PAGESIZE)
    source.read(Extent("big", 0, 6 * MIB))
    view, before = source.map(extent), resident()
    source.anticipate(extent)
    sha256(view)
    assert resident() - before <= extent.size
    fenced = len(areas())
    source.release(extent)
    assert len(areas()) == fenced - 2


@all_stores
def test_anticipate_brings_a_range_into_ram(source, market):
    extent = Extent("big", 0, 10 * MIB)
    view = source.map(extent)
    path = market.path / "big" if isinstance(source, Folder) else source.path("big")
    with path.open("rb") as file:
        os.fdatasync(file)
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    address = ctypes.c_void_p(np.frombuffer(view, np.uint8).ctypes.data)
    cached = ctypes.create_string_buffer(extent.size // mmap.PAGESIZE)
    mincore = ctypes.CDLL(None).mincore

    source.anticipate(extent)
    wait_until(
        lambda: mincore(address, ctypes.c_size_t(extent.size), cached) == 0 and all(cached.raw)
    )
