from unittest import mock

import pytest

from lumabri.engine.run.experts import LocalExperts
from tests.support.experts_suite import ExpertsSuite, random_call


class TestInRam(ExpertsSuite):
    @pytest.fixture
    def experts(self, pack):
        return LocalExperts(pack)

    def test_a_first_use_is_no_part_of_the_arithmetic_that_gets_timed(self, pack, experts):
        with mock.patch.object(pack.store, "check", wraps=pack.store.check) as check:
            finish = experts.start(random_call(pack, 1))
            check.assert_called()
            check.reset_mock()
            finish()
            check.assert_not_called()


class TestStreaming(ExpertsSuite):
    @pytest.fixture
    def experts(self, pack):
        return LocalExperts(pack, ram_bytes=3 * pack.experts.shape.size_bytes)


class TestWithOneSlot(ExpertsSuite):
    @pytest.fixture
    def experts(self, pack):
        return LocalExperts(pack, ram_bytes=0)
