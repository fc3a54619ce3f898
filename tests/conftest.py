import os
import signal

import hypothesis
import pytest

from tests.support.swarm import LAX, Swarm

pytest_plugins = [
    "tests.support.models",
    "tests.support.chatter",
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

# A shell starts a background job with Ctrl-C ignored, which the programs under test would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def _own_home(tmp_path_factory, monkeypatch):
    """No test sees the developer's settings, or writes to their home."""
    for name in [name for name in os.environ if name.startswith("LUMABRI_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("LUMABRI_HOME", str(tmp_path_factory.mktemp("home")))
    for name, value in LAX.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def swarm(tmp_path):
    with Swarm(tmp_path / "swarm") as swarm:
        yield swarm
