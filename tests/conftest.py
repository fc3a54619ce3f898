import gc
import os
import signal

import hypothesis
import pytest

from tests.support.swarm import LAX, NO_MULTICAST, Swarm

pytest_plugins = [
    "tests.support.models",
    "tests.support.chatter",
    "tests.support.heads",
    "tests.support.holders",
    "tests.support.nodes",
]

# The same examples on every run, however slow the machine.
hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("seeded")

# `nohup` and a shell's `&` start us with some signals ignored, and the programs under test would
# inherit that. A handler is not inherited, so one that does nothing shields only this process.
for _number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
    if signal.getsignal(_number) == signal.SIG_IGN:
        signal.signal(_number, lambda *_: None)

# numpy's BLAS is never used, but its threads would spin at the start of each process under test.
os.environ["OPENBLAS_NUM_THREADS"] = "1"


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The clients under test import millions of objects, which no garbage collection need visit."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(autouse=True)
def _own_home(tmp_path_factory, monkeypatch):
    """No test sees the developer's settings, or writes to their home."""
    for name in [name for name in os.environ if name.startswith("LUMABRI_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("LUMABRI_HOME", str(tmp_path_factory.mktemp("home")))
    for name, value in (LAX | NO_MULTICAST).items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def swarm(tmp_path):
    with Swarm(tmp_path / "swarm") as swarm:
        yield swarm
