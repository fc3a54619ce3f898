"""Installed away from the checkout, a server and a chat work."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.swarm import Swarm

pytestmark = [pytest.mark.system, pytest.mark.timeout(1200)]

ROOT = Path(__file__).parent.parent


def run(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.fixture
def repository(tmp_path):
    """The working tree without anything that was built in it, as one commit."""
    folder = tmp_path / "repository"
    for name in run("git", "ls-files", "-co", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).exists():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.com")
    for words in (("init",), ("add", "."), (*identity, "commit", "-m", "Copy")):
        run("git", *words, cwd=folder)
    return folder


def with_pip(package, prefix):
    run(sys.executable, "-m", "venv", prefix)
    run(prefix / "bin/pip", "install", "--quiet", package)


def as_wheel(repository, prefix):
    run(sys.executable, "-m", "build", cwd=repository)  # through a source package
    with_pip(next((repository / "dist").glob("*.whl")), prefix)


def as_git_url(repository, prefix):
    with_pip(f"git+{repository.as_uri()}", prefix)


def with_make(repository, prefix):
    run("make", "install", f"PREFIX={prefix}", f"PYTHON={sys.executable}", cwd=repository)


@pytest.mark.parametrize("install", [as_wheel, as_git_url, with_make])
def test_server_and_chat(install, repository, tmp_path, monkeypatch):
    programs = tmp_path / "installed/bin"
    install(repository, programs.parent)
    shutil.rmtree(repository)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tests.support.swarm.LUMABRI", (programs / "lumabri",))
    for program in ("lumabri-server", "lumabri-chat", "expert_node"):
        assert "Usage:" in run(programs / program, "--help")

    with Swarm(tmp_path / "swarm") as swarm:
        assert swarm.run("fixture", "tiny").returncode == 0
        origin = swarm.serve("--model", "tiny")
        remote = swarm.chat("--tracker", origin.address, "--experts", "remote")
        assert remote["round_trips"] > 0
        assert remote["logits_sha256"] == swarm.chat("--local", "tiny")["logits_sha256"]
        read = ("sh", "-c", 'cat "$LUMABRI_VROOT/pack.json"')
        assert "granitemoe" in swarm.run("run", "--tracker", origin.address, "--", *read).stdout
