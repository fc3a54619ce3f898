"""Odd homes, users and file systems work, or get an error with the true cause."""

import os
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from lumabri.engine.fixture import write_fixture
from tests.support.terminal import PROMPT, Terminal

pytestmark = [pytest.mark.system, pytest.mark.skipif(os.geteuid() != 0, reason="needs root")]


@contextmanager
def mounted(folder, *arguments):
    """Mount at `folder` in a namespace, and yield the prefix that runs a command there."""
    folder.mkdir()
    # A file system's daemon ends with the namespace of processes.
    apart = "unshare", "--mount", "--pid", "--fork"
    command = [*apart, "sh", "-c", 'mount "$@" >&2 && echo && exec cat', "sh", *arguments, folder]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not holder.stdout.readline():
            pytest.skip("cannot mount a file system here")
        yield "nsenter", "--mount", f"--target={holder.pid}", f"--wd={Path.cwd()}"


@contextmanager
def exfat(folder, size_bytes):
    if not shutil.which("mount.exfat-fuse") and not os.environ.get("CI"):
        pytest.skip("exfat-fuse is not installed")
    image = folder.with_suffix(".img")
    with image.open("wb") as file:
        file.truncate(size_bytes)
    subprocess.run(["mkfs.exfat", image], check=True, capture_output=True)
    with mounted(folder, "-t", "exfat-fuse", "-o", "loop", image) as prefix:
        yield prefix


def test_on_exfat_all_works_but_donating_disk(swarm, checkpoint, pack_dir, tmp_path):
    stick = tmp_path / "stick"
    with exfat(stick, 128 << 20) as prefix:
        origin = swarm.serve(
            *("--model", checkpoint, "--listen", "127.0.0.1", "--port", 0),
            home=stick / "origin",
            prefix=prefix,
        )
        flags = "--tracker", origin.address
        reply = swarm.chat(*flags, "--experts", "local", home=stick / "chatter", prefix=prefix)
        assert reply["logits_sha256"] == swarm.chat("--local", pack_dir)["logits_sha256"]

        donating = "--join", origin.address, "--donate", 1, "--listen", "127.0.0.1", "--port", 0
        refused = swarm.run("serve", *donating, home=stick / "donor", prefix=prefix)
        assert refused.returncode == 1
        assert f"{stick}/donor/donated has no sparse files" in refused.stderr
        assert origin.stop() == 0


def test_on_exfat_a_mirror_that_cannot_fit_is_refused_with_the_cause(swarm, tmp_path):
    model = write_fixture(tmp_path / "large", intermediate_size=2048)
    origin = swarm.serve("--model", model)
    with exfat(tmp_path / "stick", 8 << 20) as prefix:
        flags = "--tracker", origin.address, "--prompt", "Hello"
        refused = swarm.run("chat", *flags, home=tmp_path / "stick/home", prefix=prefix)
    assert refused.returncode == 1
    assert "has no sparse files" in refused.stderr


def test_a_read_only_home_serves_a_local_chat_and_nothing_that_must_write(
    swarm, pack_dir, tmp_path
):
    home = tmp_path / "disc/home"
    with mounted(home.parent, "-t", "tmpfs", "-o", "ro", "none") as prefix:
        swarm.chat("--local", pack_dir, home=home, prefix=prefix)

        flags = "--local", pack_dir, "--max-new", 2
        python = *prefix, sys.executable
        with Terminal("chat", *flags, python=python, LUMABRI_HOME=str(home)) as terminal:
            terminal.wait_for(PROMPT)
            terminal.type("Hello\r")
            terminal.wait_for("2 tokens")

        flags = "--model", pack_dir, "--listen", "127.0.0.1", "--port", 0
        refused = swarm.run("serve", *flags, home=home, prefix=prefix)
    assert refused.returncode == 1
    assert "Read-only file system; choose a place that can be written to" in refused.stderr


def test_a_user_without_an_account_is_asked_for_a_home(swarm, pack_dir, tmp_path, monkeypatch):
    """This is what `docker run --user` makes."""
    monkeypatch.chdir(tmp_path)
    nameless = "unshare", "--map-user=54321", "env", "-u", "HOME", "-u", "USER", "-u", "LOGNAME"
    refused = swarm.run("peer-key", prefix=nameless, env={"LUMABRI_HOME": None})
    assert (refused.returncode, Path("~").exists()) == (1, False)
    assert "no home folder; set LUMABRI_HOME" in refused.stderr
    swarm.chat("--local", pack_dir, prefix=nameless)


def test_a_home_may_have_any_name(swarm, checkpoint, tmp_path):
    folder = tmp_path / os.fsdecode("Zoë's [old] 100% disk: #1?".encode() + b"\xff") / ("x" * 200)
    plain = {"LC_ALL": "C"}
    origin = swarm.serve("--model", checkpoint, home=folder / "origin", env=plain)
    flags = "--tracker", origin.address
    assert swarm.chat(*flags, home=folder / "chatter", env=plain)["bytes_fetched"] > 0
