"""The conformance suite of the Experts seam.

Subclass `ExpertsSuite` with two fixtures: `pack`, and `experts`, which runs that pack's experts.
"""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from lumabri.engine.seams import NO_EXPERT, ExpertCall
from lumabri.errors import BadInput
from lumabri.kernels import ExpertTable


def random_call(pack, rows, seed=0):
    layout, random = pack.experts, np.random.default_rng(seed)
    x = random.standard_normal((rows, layout.shape.width), np.float32)
    experts = random.random((rows, layout.count)).argsort()[:, : layout.top_k].astype(np.int32)
    gates = random.random(experts.shape, np.float32)
    layer = layout.layers[seed % len(layout.layers)]
    return ExpertCall(layer, layout.shape.encode(x), experts, gates)


def kernel_sums(pack, call):
    table = ExpertTable(pack.experts.shape_of(call.layer), pack.experts.count)
    for expert in range(pack.experts.count):
        table.put(expert, pack.store.map(pack.experts.extent(call.layer, expert)))
    return table.run(call.rows, call.experts, call.gates)


def _poisoned(array, value):
    array = array.copy()
    array.reshape(-1)[: np.size(value)] = value
    return array


MALFORMED = {
    "layer": lambda c: replace(c, layer=999),
    "row width": lambda c: replace(c, rows=c.rows[:, :-4]),
    "row count": lambda c: replace(c, rows=c.rows[:1]),
    "gate count": lambda c: replace(c, gates=c.gates[:, :1]),
    "large expert": lambda c: replace(c, experts=_poisoned(c.experts, 1 << 30)),
    "negative expert": lambda c: replace(c, experts=_poisoned(c.experts, -2)),
    "nan gate": lambda c: replace(c, gates=_poisoned(c.gates, np.nan)),
    "infinite row": lambda c: replace(c, rows=_poisoned(c.rows, [0, 0, 0x80, 0x7F])),
    "overflow": lambda c: replace(c, gates=_poisoned(c.gates, 1e30)),
}


class ExpertsSuite:
    @pytest.mark.parametrize("rows", [1, 2, 7, 130])
    def test_sums_equal_the_kernels(self, pack, experts, rows):
        call = random_call(pack, rows, seed=rows)
        sums = experts.start(call)()
        assert sums.dtype == np.int64
        assert sums.any()
        assert np.array_equal(sums, kernel_sums(pack, call))

    def test_any_split_of_a_call_adds_up(self, pack, experts):
        call = random_call(pack, 9)
        total = np.zeros((9, pack.experts.shape.width), np.int64)
        for owner in range(3):
            rows, share = call.share(call.experts % 3 == owner)
            total[rows] += experts.start(share)()
        assert np.array_equal(total, kernel_sums(pack, call))

    def test_empty_slots_add_nothing_and_repeats_add_twice(self, pack, experts):
        call = random_call(pack, 2)
        call.experts[0], call.experts[1] = NO_EXPERT, 1
        sums = experts.start(call)()
        assert not sums[0].any()
        assert np.array_equal(sums, kernel_sums(pack, call))

    def test_sums_beyond_32_bits_arrive_whole(self, pack, experts):
        call = random_call(pack, 2)
        call = replace(call, gates=call.gates * np.float32(1e5))
        sums = experts.start(call)()
        assert np.abs(sums).max() > 1 << 32
        assert np.array_equal(sums, kernel_sums(pack, call))

    def test_calls_from_several_threads(self, pack, experts):
        calls = [random_call(pack, 3, seed) for seed in range(12)]
        with ThreadPoolExecutor(4) as threads:
            for call, sums in zip(
                calls, threads.map(lambda c: experts.start(c)(), calls), strict=True
            ):
                assert np.array_equal(sums, kernel_sums(pack, call))

    @pytest.mark.parametrize("fault", MALFORMED)
    def test_a_malformed_call_is_refused_and_the_next_is_served(self, pack, experts, fault):
        call = random_call(pack, 2)
        with pytest.raises(BadInput):
            experts.start(MALFORMED[fault](call))()
        assert np.array_equal(experts.start(call)(), kernel_sums(pack, call))
