"""Experts from disk: what is read and when, what stays in RAM, and how much RAM that takes."""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

import lumabri
from lumabri.engine.fixture.random_pack import write_random_pack
from lumabri.engine.fixture.tiny import CONFIGS
from lumabri.engine.pack import Pack
from lumabri.engine.run import expert_cache, expert_ram
from lumabri.engine.run.expert_cache import ExpertCache, slot_bytes
from lumabri.engine.run.expert_ram import divide_ram
from lumabri.engine.run.experts import LocalExperts
from lumabri.engine.run.layers import LocalLayers
from lumabri.engine.seams import Feed
from lumabri.errors import LumabriError, Unavailable
from lumabri.kernels.pages import Pages
from lumabri.limits import MAX_ROWS_PER_CALL, MIB
from lumabri.settings import Settings
from tests.support.experts_suite import kernel_sums, random_call
from tests.support.files import mirror_of, rot
from tests.support.models import open_pack
from tests.support.swarm import wait_until

GB = 10**9
CONFIG = CONFIGS["granitemoe"] | dict(
    num_hidden_layers=4, num_local_experts=64, num_experts_per_tok=4, max_position_embeddings=4096
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_random_pack(CONFIG, "q8", tmp_path_factory.mktemp("cached") / "pack")


@pytest.fixture
def pack(folder):
    """Its `reads` counts how often each extent has been copied from disk."""
    pack, lock = open_pack(folder), threading.Lock()
    pack.reads, copy = Counter(), pack.store.copy

    def counting(extent, buffer, direct):
        with lock:
            pack.reads[extent] += 1
        return copy(extent, buffer, direct=direct)

    pack.store.copy = counting
    return pack


def cache_of(pack, slots):
    size_bytes = slots * slot_bytes(pack.experts)
    return ExpertCache(pack.store, pack.experts, lambda: size_bytes)


def use(cache, layer, experts):
    cache.deliver(cache.start(layer, experts), lambda _: None)


def is_right(pack, layer, arrived):
    return all(arrived[e] == pack.store.map(pack.experts.extent(layer, e)) for e in arrived)


@pytest.mark.parametrize("slots", [1, 2, 5, 40, 256])
def test_a_call_reads_each_expert_once(pack, slots):
    call = random_call(pack, 300)
    sums = LocalExperts(pack, slots * slot_bytes(pack.experts)).start(call)()
    assert np.array_equal(sums, kernel_sums(pack, call))
    assert [*pack.reads.values()] == [1] * 64


def test_reads_begin_at_the_start_and_calls_in_flight_share_them(pack):
    cache = cache_of(pack, 6)
    requests = [cache.start(0, [1, 2, 3]), cache.start(0, [2, 3, 4]), cache.start(1, range(9))]
    wait_until(lambda: len(pack.reads) == 6)
    for request in requests:
        cache.deliver(request, lambda _: None)
    assert [*pack.reads.values()] == [1] * 13


def test_several_reads_are_in_flight_and_each_expert_is_used_as_it_arrives(pack):
    copy, together, used = pack.store.copy, threading.Barrier(3, timeout=60), []

    def in_reverse(extent, buffer, direct):
        together.wait()
        expert = (extent.offset - pack.experts.extent(0, 0).offset) // extent.size
        wait_until(lambda: len(used) == 2 - expert)
        return copy(extent, buffer, direct)

    pack.store.copy, cache = in_reverse, cache_of(pack, 8)
    cache.deliver(cache.start(0, [0, 1, 2]), lambda arrived: used.append([*arrived]))
    assert used == [[2], [1], [0]]


def test_requests_may_be_delivered_in_any_order_or_never(pack):
    cache, seen = cache_of(pack, 2), []
    first, _never, last = (cache.start(layer, range(5)) for layer in range(3))
    for layer, request in ((2, last), (0, first)):
        cache.deliver(request, lambda got, n=layer: seen.extend(is_right(pack, n, got) * [*got]))
    assert sorted(seen) == sorted([*range(5)] * 2)


def test_weights_stay_while_they_are_in_use_whatever_else_is_asked(pack):
    budget = [3 * slot_bytes(pack.experts)]
    cache, verdicts = ExpertCache(pack.store, pack.experts, lambda: budget[0]), []

    def crowd_out(arrived):
        use(cache, 1, range(64))
        cache.unload(0, [7])
        budget[0] = 0
        use(cache, 1, [])
        cache.close()
        verdicts.append(is_right(pack, 0, arrived))

    use(cache, 2, [0, 1])
    cache.deliver(cache.start(0, [7]), crowd_out)
    assert verdicts == [True]
    with pytest.raises(Unavailable, match="closed"):
        use(cache, 0, [7])


@pytest.mark.parametrize("slots", [1, 7])
def test_threads_crowd_a_small_cache(pack, slots):
    experts = LocalExperts(pack, slots * slot_bytes(pack.experts))
    calls = [random_call(pack, 1 + seed % 5, seed % 12) for seed in range(48)]
    with ThreadPoolExecutor(8) as threads:
        results = list(threads.map(lambda call: experts.start(call)(), calls))
    assert all(map(np.array_equal, results, (kernel_sums(pack, call) for call in calls)))


def test_favourites_stay_in_less_ram_than_a_token_takes_and_outlast_a_prompt(pack):
    """A token here takes 48 experts, of which 8 are always the same."""
    cache, dice = cache_of(pack, 44), np.random.default_rng(0)
    for token in range(30):
        for layer in range(4):
            others = (2 + dice.permutation(62)[: 62 if token == 20 else 10]).tolist()
            use(cache, layer, [0, 1, *others])
        if token == 15:
            pack.reads.clear()
    assert pack.reads
    assert not any(pack.reads[pack.experts.extent(n, e)] for n in range(4) for e in (0, 1))


def test_new_favourites_replace_old_ones(pack):
    cache = cache_of(pack, 5)
    for experts in ([0], [1]):
        for token in range(60):
            if token == 50:
                pack.reads.clear()
            for layer in range(4):
                use(cache, layer, experts)
        assert not pack.reads


def test_guesses_are_read_while_the_disk_is_idle_and_are_not_read_again(pack):
    cache = cache_of(pack, 40)
    cache.expect(1, [5, 6, 7])
    wait_until(lambda: len(pack.reads) == 3)
    use(cache, 1, [6, 7, 8])
    assert pack.reads == {pack.experts.extent(1, expert): 1 for expert in (5, 6, 7, 8)}


def test_guesses_that_still_wait_for_the_disk_end_with_the_next_request(pack):
    copy, go, cache = pack.store.copy, threading.Event(), cache_of(pack, 40)
    pack.store.copy = lambda *arguments, direct: go.wait() and copy(*arguments, direct)
    first = cache.start(0, [1, 2])
    cache.expect(1, [5, 6])
    second = cache.start(1, [6])
    go.set()
    for request in (first, second):
        cache.deliver(request, lambda _: None)
    assert pack.reads.keys() == {pack.experts.extent(*each) for each in ((0, 1), (0, 2), (1, 6))}


@pytest.mark.parametrize("quant", ["q8", "f32"])
def test_the_guess_is_what_the_next_router_makes_of_the_rows(tmp_path, quant):
    """With so large an epsilon a layer hardly changes a row, and only the norms' gains differ."""
    config = CONFIGS["granitemoe"] | {"rms_norm_eps": 1e4, "hidden_size": 80}
    pack = open_pack(write_random_pack(config, quant, tmp_path / "pack"))
    experts, calls, guesses = LocalExperts(pack, GB), [], []
    start, experts._cache.expect = experts.start, lambda *guess: guesses.append(guess)
    experts.start = lambda call: calls.append(call) or start(call)
    layers = LocalLayers(pack, experts)
    for token in range(20):
        layers.run(pack.ends().embed(np.array([token], np.int32)), [Feed(layers.open(), 1)])
    later = [call for call in calls if call.layer]
    assert [layer for layer, _ in guesses] == [call.layer for call in later]
    right = [guess[0] in call.experts for (_, guess), call in zip(guesses, later, strict=True)]
    assert np.mean(right) > 0.9


def test_loading_fills_only_vacant_slots(pack):
    cache = cache_of(pack, 5)
    for layer in range(3):
        cache.load(layer, range(3))
    assert len(pack.reads) == 5
    cache.unload(0, [0, 1])
    cache.load(2, range(3))
    assert len(pack.reads) == 7


def test_an_expert_can_be_unloaded_as_soon_as_it_is_loaded(pack):
    class SlowForReaders(threading.Condition):
        def __enter__(self):
            if threading.current_thread() is not caller:
                has_read.set()
                may_finish.wait()
            return super().__enter__()

        def wait(self):
            may_finish.set()
            return super().wait()

    caller, has_read, may_finish = threading.current_thread(), threading.Event(), threading.Event()
    cache = cache_of(pack, 5)
    cache._changed = SlowForReaders()
    request = cache.start(0, [1])
    has_read.wait()
    cache.deliver(request, lambda _: None)
    cache.unload(0, [1])
    may_finish.set()
    use(cache, 0, [1])
    assert pack.reads.total() == 2


def test_a_failed_read_fails_its_call_alone(pack):
    copy, experts = pack.store.copy, LocalExperts(pack, 2 * slot_bytes(pack.experts))

    def failing(*_, direct):
        raise LumabriError("the disk is gone")

    call, pack.store.copy = random_call(pack, 8), failing
    with pytest.raises(LumabriError, match="the disk is gone"):
        experts.start(call)()
    wait_until(lambda: not experts._cache._pins.any())
    pack.store.copy = copy
    assert np.array_equal(experts.start(call)(), kernel_sums(pack, call))


def test_a_damaged_pack_is_named(tmp_path):
    folder = write_random_pack(CONFIGS["granitemoe"], "q8", tmp_path / "pack")
    rot(folder / "experts-000.safetensors", 9000, tmp_path)
    pack = open_pack(folder)
    with pytest.raises(LumabriError, match=r"MiB 0 of experts-000\.safetensors has changed"):
        LocalExperts(pack, 0).start(random_call(pack, 64))()


def test_a_mirror_downloads_only_once_somebody_waits(pack, folder, tmp_path):
    mirror, upstream = mirror_of(folder, tmp_path)
    with closing(mirror):
        call, experts = random_call(pack, 4), LocalExperts(Pack(mirror), 0)
        upstream.served.clear()
        experts.guess_with(1, lambda _: [0])
        finish = experts.start(call)
        assert not upstream.served
        assert np.array_equal(finish(), kernel_sums(pack, call))
        assert {file for file, _ in upstream.served} == {pack.experts.file(0)}


def test_resident_memory_follows_the_budget(tmp_path):
    def grown_bytes():
        for seed in range(4):
            experts.start(random_call(pack, 8, seed))()
        return psutil.Process().memory_info().rss - before_bytes

    config = CONFIGS["granitemoe"] | {"hidden_size": 1024, "intermediate_size": 1024}
    pack, budget = open_pack(write_random_pack(config, "q8", tmp_path / "pack")), [80e6]
    experts = LocalExperts(pack, lambda: int(budget[0]))
    before_bytes = psutil.Process().memory_info().rss
    full_bytes = grown_bytes()
    assert full_bytes < 80e6 + 16 * MIB
    budget[0] = 20e6
    assert full_bytes - grown_bytes() > 50e6


def test_the_cache_gives_way_when_other_programs_take_the_ram(pack, monkeypatch):
    def touched(headroom_bytes):
        monkeypatch.setattr(expert_cache, "ram_headroom_bytes", lambda: headroom_bytes)
        call = random_call(pack, 64)
        assert np.array_equal(experts.start(call)(), kernel_sums(pack, call))
        return experts._cache._touched

    monkeypatch.setattr(expert_cache, "_HEADROOM_S", 0)
    experts = LocalExperts(pack, 40 * (size_bytes := slot_bytes(pack.experts)))
    assert [touched(slots * size_bytes) for slots in (10, 100, -25, -100)] == [10, 40, 15, 1]


def give_ram(monkeypatch, available_bytes, spare_bytes):
    monkeypatch.setattr(expert_ram, "available_ram_bytes", lambda: available_bytes)
    monkeypatch.setattr(expert_ram, "spare_ram_bytes", lambda _: spare_bytes)


@pytest.mark.parametrize(
    ("available_gb", "ram_gb", "budget_gb"),
    [(23, None, None), (23, 20.5, None), (23, 99, None), (23, 5, 5), (21, None, 7), (21, 99, 7)],
)
def test_experts_come_from_disk_only_if_they_do_not_fit(
    pack, tmp_path, monkeypatch, available_gb, ram_gb, budget_gb
):
    """There are 2 GB of dense weights, 20 of experts, and 10 of spare RAM."""
    pack.store.sizes = {"ends.safetensors": 2 * GB, "experts-000.safetensors": 20 * GB}
    pack.experts = SimpleNamespace(**vars(pack.experts), file_bytes=lambda _: 5 * GB)
    give_ram(monkeypatch, available_gb * GB, 10 * GB)
    monkeypatch.setattr(expert_ram, "page_bytes_in_use", lambda: 0)
    budget, pass_rows = divide_ram(pack, Settings(tmp_path, ram_gb=ram_gb))
    assert (budget() if callable(budget) else budget) == (budget_gb and budget_gb * GB)
    assert pass_rows == (MAX_ROWS_PER_CALL if budget_gb else 0)


def test_the_default_budget_gives_way_to_conversations(pack, tmp_path, monkeypatch):
    give_ram(monkeypatch, 0, 1000 * GB)
    budget = divide_ram(pack, Settings(tmp_path)).budget
    monkeypatch.setattr("lumabri.kernels.pages._pools", {})
    before_bytes, pages = budget(), Pages(MIB)
    pages.writable(2)
    assert before_bytes - budget() == 3 * MIB


def test_ram_is_counted_after_other_models_have_made_room(folder, tmp_path, monkeypatch):
    def make_room(pack):
        give_ram(monkeypatch, GB, GB)
        return 64

    give_ram(monkeypatch, 0, 0)
    with lumabri.load(folder, context=make_room, settings=Settings(tmp_path, threads=1)) as model:
        assert model.context == 64
        assert model._generator._scheduler._layers._workers.experts.table(0)


def test_a_model_larger_than_ram_gives_the_same_reply_in_long_passes(folder, tmp_path, monkeypatch):
    def reply():
        passes.clear()
        settings = Settings(tmp_path, threads=1, speculate=False)
        with (
            lumabri.load(folder, settings=settings) as model,
            model.complete([n % 200 for n in range(2100)], max_new=2, temperature=0) as reply,
        ):
            reply.read()
            return reply.summary().logits_sha256, passes.copy()

    def noting(layers, carry, feeds, wake):
        passes.append(feeds[0].rows)
        return start(layers, carry, feeds, wake)

    passes, start = [], LocalLayers.start
    monkeypatch.setattr(LocalLayers, "start", noting)
    digest, in_ram = reply()
    give_ram(monkeypatch, 0, GB)
    assert (in_ram, reply()) == ([512, 512, 512, 512, 52, 1], (digest, [2048, 52, 1]))
