import logging
from contextlib import closing, contextmanager

import pytest

from lumabri.engine.run.device import DeviceExperts
from tests.support.experts_suite import ExpertsSuite

PLENTY = 10**9


@contextmanager
def without_warnings(caplog, experts):
    """A failing card would be hidden by the processor, but for the warning."""
    with closing(experts):
        yield experts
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
