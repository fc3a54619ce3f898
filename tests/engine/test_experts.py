import pytest

from lumabri.engine.run.experts import LocalExperts
from tests.support.experts_suite import ExpertsSuite


class TestInRam(ExpertsSuite):
    @pytest.fixture
    def experts(self, pack):
        return LocalExperts(pack)


class TestStreaming(ExpertsSuite):
    @pytest.fixture
    def experts(self, pack):
        return LocalExperts(pack, ram_bytes=3 * pack.experts.shape.size_bytes)


class TestWithOneSlot(ExpertsSuite):
    @pytest.fixture
    def experts(self, pack):
        return LocalExperts(pack, ram_bytes=0)
