import os

import pytest

from lumabri.engine.fixture.random_pack import write_random_pack
from lumabri.engine.fixture.tiny import CONFIGS
from lumabri.engine.run import vram_budget
from lumabri.kernels.cuda import Card, DeviceError, open_card
from tests.support.emulated.cuda import Cuda
from tests.support.mixed_pack import write_mixed_pack
from tests.support.models import open_pack

EMULATED = pytest.param("emulated", marks=pytest.mark.system)  # it needs g++


@pytest.fixture(scope="session")
def random_pack(tmp_path_factory):
    def make(family, quant, mxfp4=False, **changes):
        folder = tmp_path_factory.mktemp("gpu") / "pack"
        return open_pack(write_random_pack(CONFIGS[family] | changes, quant, folder, mxfp4=mxfp4))

    return make


@pytest.fixture(scope="module")
def pack(random_pack):
    return random_pack("granitemoe", "q8")


@pytest.fixture(scope="session")
def mixed_pack(tmp_path_factory):
    return open_pack(write_mixed_pack(tmp_path_factory.mktemp("mixed") / "pack"))


@pytest.fixture
def any_size_suits(monkeypatch):
    """A tiny model's matrices would all stay on the processor."""
    monkeypatch.setattr(vram_budget, "LEAST_WEIGHTS", 0)


@pytest.fixture(params=[EMULATED, pytest.param("real", marks=pytest.mark.gpu)])
def card(request):
    """Whatever asks for this runs on the emulated card, and on a real one under `make test-gpu`."""
    if request.param == "emulated":
        return Card(Cuda())
    try:
        return open_card()
    except DeviceError as error:
        pytest.skip(str(error))


@pytest.fixture
def card_environment(card, pytestconfig):
    """The variables that give another process the same kind of card."""
    if card.name != "emulated card":
        return {}
    root = pytestconfig.rootpath
    return {"PYTHONPATH": f"{root / 'tests/support/emulated'}{os.pathsep}{root}"}
