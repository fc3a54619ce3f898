import functools

import pytest

from tests.support import ggufs


@pytest.fixture(scope="session")
def converted(tmp_path_factory):
    """Gives the file that llama.cpp's converter made of a family's small checkpoint."""
    return functools.cache(functools.partial(ggufs.committed, tmp_path_factory.mktemp("converted")))


@pytest.fixture
def granite(converted):
    return ggufs.Contents.read(converted("granitemoe"))
