"""Models for tests: tiny random ones, and the real Granite."""

from pathlib import Path

import pytest

from lumabri.engine.fixture import write_fixture
from lumabri.engine.generate.generation import Generator
from lumabri.engine.pack import Pack
from lumabri.engine.packing import ensure_pack
from lumabri.engine.run.experts import LocalExperts
from lumabri.engine.run.layers import LocalLayers
from lumabri.store.folder import Folder

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
LASTING_HOME = Path("~/.cache/lumabri/home").expanduser()  # for what is slow to make


def open_pack(folder):
    return Pack(Folder(folder, folder.parent / "home"))


def local_generator(pack, **options):
    return Generator(pack, LocalLayers(pack, LocalExperts(pack)), **options)


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    return write_fixture(tmp_path_factory.mktemp("models") / "tiny")


@pytest.fixture(scope="session")
def pack_dir(checkpoint, tmp_path_factory):
    out = tmp_path_factory.mktemp("packs") / "tiny"
    return ensure_pack(str(checkpoint), "q8", out.parent / "home", out=out)


@pytest.fixture(scope="session")
def granite_pack():
    return ensure_pack(GRANITE, "q8", LASTING_HOME)
