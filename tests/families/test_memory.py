"""What each family's states take, and that forks hold one copy of their prefix."""

import copy
import gc
import tracemalloc
from pathlib import Path

import numpy as np
import psutil
import pytest

from lumabri.engine.run.experts import LocalExperts
from lumabri.engine.run.layers import LocalLayers
from lumabri.engine.seams import Feed
from lumabri.engine.state_size import StateSize
from lumabri.kernels import KVCache, Latents
from lumabri.kernels.pages import PAGE_SLOTS, page_bytes_in_use
from tests.support.families import IDS, every_design, feed

LONG_IDS = IDS * 3


def opened(pack):
    layers, ends = LocalLayers(pack, LocalExperts(pack)), pack.ends()
    return layers, lambda state, ids: feed(layers, ends, state, ids)


def all_caches(pack):
    size = StateSize(pack)
    return size.caches(size.layers)


@every_design
@pytest.mark.parametrize("quant", ["q8", "f32"])
def test_the_estimate_bounds_a_state_closely(zoo, family, quant):
    pack = zoo.pack(family, quant)
    (layers, run), caches = opened(pack), all_caches(pack)
    state = layers.open()
    # A short feed after a long one leaves a bookmark.
    for rows in (1, 63, 1, 140, 1, 9, 100, 1, 1):
        run(state, IDS[:rows])
        most_bytes = sum(cache.most_bytes(state.length) for cache in caches)
        assert state.size_bytes <= most_bytes
    assert state.size_bytes >= 0.95 * most_bytes


@every_design
def test_forks_add_no_pages_for_their_prefix_and_closing_frees_all(zoo, family):
    pack = zoo.pack(family)
    (layers, run), caches = opened(pack), all_caches(pack)
    gc.collect()
    at_rest, state = page_bytes_in_use(), layers.open()
    run(state, LONG_IDS)
    one_copy = page_bytes_in_use()
    assert one_copy - at_rest >= sum(cache.settled_bytes(state.length) for cache in caches)

    forks = [state.fork(state.length) for _ in range(4)]
    assert page_bytes_in_use() == one_copy
    for fork in forks:
        run(fork, [1])
    a_page_each = sum(cache.step_bytes for cache in caches if cache.step_positions >= PAGE_SLOTS)
    assert page_bytes_in_use() - one_copy <= len(forks) * a_page_each

    for each in (state, *forks):
        each.close()
    assert page_bytes_in_use() == at_rest


@every_design
@pytest.mark.parametrize("length", [2 * PAGE_SLOTS, 2 * PAGE_SLOTS + 5])
def test_neither_side_of_a_fork_sees_what_the_other_writes(zoo, family, length):
    layers, run = opened(zoo.pack(family))
    prefix, back = IDS[:length], length - 10
    parent = layers.open()
    run(parent, prefix)
    keeps, rewrites = parent.fork(length), parent.fork(length)
    for state, ids in ((parent, IDS[20:60]), (rewrites, IDS[60:100])):
        state.rewind(back)
        run(state, ids)
    for state, seen in (
        (parent, prefix[:back] + IDS[20:60]),
        (rewrites, prefix[:back] + IDS[60:100]),
        (keeps, prefix),
    ):
        assert np.array_equal(run(state, [5, 6]), run(layers.open(), [*seen, 5, 6])[-2:])
        state.close()


def write_keys(cache, position):
    cache.attend(np.ones((1, 3 * 4096), np.float32), position, 1, 1.0)


def write_entry(cache, position):
    cache.put(np.ones((1, 8192), np.float32), position)


@pytest.mark.parametrize(
    ("new_cache", "write"),
    [
        (lambda: KVCache(1, 4096, 4096, half=True, window=0), write_keys),
        (lambda: Latents(8192, half=True), write_entry),
    ],
    ids=["attention", "latent"],
)
def test_copies_share_real_memory_and_give_it_back(new_cache, write):
    def pss_bytes():
        return psutil.Process().memory_full_info().pss

    def mappings():
        return len(Path("/proc/self/maps").read_text().splitlines())

    length = 32 * PAGE_SLOTS + 1
    write(new_cache(), 0)
    gc.collect()
    at_rest, mappings_at_rest, cache = pss_bytes(), mappings(), new_cache()
    for position in range(0, length, PAGE_SLOTS):
        cache._pages.writable(position // PAGE_SLOTS)[:] = 1
    one_copy = cache.size_bytes
    assert pss_bytes() - at_rest == pytest.approx(one_copy, rel=0.1)

    copies = [copy.deepcopy(cache) for _ in range(16)]
    for index in range(len(copies)):
        write(copies[index], length)
    assert pss_bytes() - at_rest < 1.6 * one_copy  # The prefix, and a page for each copy.
    assert mappings() - mappings_at_rest < 10

    del cache, copies
    assert pss_bytes() - at_rest < 0.1 * one_copy


@every_design
def test_the_estimate_bounds_the_work_inside_a_layer(zoo, family):
    """It leaves a third over for what the kernels allocate, which is not traced."""
    pack = zoo.pack(family)
    layers, carry = opened(pack)[0], pack.ends().embed(np.int32(IDS))
    state = layers.open()
    layers.run(carry, [Feed(state, len(IDS))])
    tracemalloc.start()
    try:
        layers.run(carry, [Feed(state, len(IDS))])
        kept_bytes, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert 0.05 < (peak_bytes - kept_bytes) / len(IDS) / StateSize(pack).work_row_bytes() < 0.67
