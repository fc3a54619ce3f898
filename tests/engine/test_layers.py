import pytest

from lumabri.engine.run.experts import LocalExperts
from lumabri.engine.run.layers import LocalLayers
from tests.support.layers_suite import LayersSuite
from tests.support.models import open_pack


class TestLocalLayers(LayersSuite):
    @pytest.fixture(scope="class")
    @staticmethod
    def pack(family_pack_dir):
        return open_pack(family_pack_dir)

    @pytest.fixture
    def layers(self, pack):
        return LocalLayers(pack, LocalExperts(pack))
