import logging
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import numpy as np
import pytest

from lumabri.engine.run.device_experts import DeviceExperts
from lumabri.engine.run.device_products import DeviceProducts
from lumabri.engine.run.products import LocalProducts
from lumabri.engine.run.vram_budget import wanted_vram_bytes
from tests.support.experts_suite import ExpertsSuite, kernel_sums, random_call
from tests.support.products_suite import ProductsSuite, random_product

PLENTY = 10**9


@contextmanager
def without_warnings(caplog, worker):
    """A failing card would be hidden by the processor, but for the warning."""
    with closing(worker):
        yield worker
    assert not [r for r in caplog.get_records("call") if r.levelno >= logging.WARNING]


class TestAllInVram(ExpertsSuite):
    @pytest.fixture(
        scope="class",
        params=[("granitemoe", "q8"), ("kimi_k3", "q4"), ("gpt_oss", "q8", True)],
        ids=["q8-swiglu", "q4-situ", "mxfp4-gpt_oss-biased"],
    )
    @staticmethod
    def pack(request, random_pack):
        return random_pack(*request.param)

    @pytest.fixture
    def experts(self, pack, card, caplog):
        with without_warnings(caplog, DeviceExperts(pack, card, PLENTY)) as experts:
            yield experts


class TestSharedWithTheProcessor(ExpertsSuite):
    @pytest.fixture
    def experts(self, pack, card, caplog):
        size_bytes, layers = pack.experts.shape.size_bytes, pack.experts.layers
        experts = DeviceExperts(pack, card, 5 * len(layers) * size_bytes, 3 * size_bytes)
        for layer in layers:
            experts.load(layer, range(0, 10, 2))
        with without_warnings(caplog, experts):
            yield experts


@pytest.mark.usefixtures("any_size_suits")
class TestProducts(ProductsSuite):
    """DeepSeek V4 has groups, and matrices in f32. The mixed pack has bands."""

    @pytest.fixture(scope="class", params=["deepseek_v4", "mixed"])
    @staticmethod
    def pack(request, random_pack, mixed_pack):
        return mixed_pack if request.param == "mixed" else random_pack(request.param, "q8")

    @pytest.fixture
    def products(self, pack, card, caplog):
        with without_warnings(caplog, DeviceProducts(pack, card, wanted_vram_bytes(pack))) as it:
            yield it


def test_experts_whose_formats_differ_by_layer_and_by_matrix(mixed_pack, card, caplog):
    with without_warnings(caplog, DeviceExperts(mixed_pack, card, PLENTY)) as experts:
        calls = [random_call(mixed_pack, 5, seed) for seed in range(6)]
        assert {call.layer for call in calls} == set(mixed_pack.experts.layers)
        for call in calls:
            assert np.array_equal(experts.start(call)(), kernel_sums(mixed_pack, call))


@pytest.mark.usefixtures("any_size_suits")
def test_experts_and_products_share_a_card_from_different_threads(pack, card, caplog):
    experts, products = DeviceExperts(pack, card, PLENTY), DeviceProducts(pack, card, 10**7)
    names = list(pack.matrices)

    def is_right(seed):
        if seed % 2:
            call = random_call(pack, 3, seed)
            return np.array_equal(experts.start(call)(), kernel_sums(pack, call))
        _, call = random_product(pack, names[seed // 2 % len(names)], 3, seed)
        return np.array_equal(products.start(call)(), LocalProducts(pack).start(call)())

    with without_warnings(caplog, experts), closing(products), ThreadPoolExecutor(4) as pool:
        assert all(pool.map(is_right, range(60)))
