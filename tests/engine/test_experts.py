import psutil
import pytest

from lumabri.engine.fixture.random_pack import write_random_pack
from lumabri.engine.fixture.tiny import CONFIGS
from lumabri.engine.run.experts import LocalExperts
from tests.support.experts_suite import ExpertsSuite, random_call
from tests.support.models import open_pack


class TestInRam(ExpertsSuite):
    @pytest.fixture
    def experts(self, pack):
        return LocalExperts(pack)


class TestStreaming(ExpertsSuite):
    @pytest.fixture
    def experts(self, pack):
        return LocalExperts(pack, ram_bytes=3 * pack.experts.shape.size_bytes)


@pytest.mark.parametrize(("budget", "low", "high"), [(None, 150e6, 250e6), (30e6, 10e6, 45e6)])
def test_resident_memory_follows_the_budget(tmp_path, budget, low, high):
    config = CONFIGS["granitemoe"] | {"hidden_size": 1024, "intermediate_size": 1024}
    pack = open_pack(write_random_pack(config, "q8", tmp_path / "pack"))
    experts = LocalExperts(pack, budget and int(budget))
    for seed in range(8):
        experts.start(random_call(pack, 32, seed))()
    maps = psutil.Process().memory_maps()
    assert low < sum(m.rss for m in maps if m.path.startswith(str(tmp_path))) < high
