"""`doctor` and `status`, run in this process against real servers."""

import json
import shutil
import socket
from dataclasses import replace
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from lumabri import kernels
from lumabri.cli import doctor, status
from lumabri.rpc.invitation import Invitation
from lumabri.trust.keys import SecretKey
from tests.support.nodes import Nodes
from tests.support.swarm import Swarm

STRANGER = SecretKey.generate().public


@pytest.fixture(scope="module")
def origin(tmp_path_factory, pack_dir):
    with Swarm(tmp_path_factory.mktemp("swarm")) as swarm:
        yield swarm.serve("--model", pack_dir, "--model-name", "tiny", env={"LUMABRI_TOKEN": "t"})


def examine(tracker, **env):
    result = CliRunner().invoke(doctor.command, env={"LUMABRI_TRACKER": tracker, **env})
    lines = [line.split(maxsplit=2) for line in result.stdout.splitlines()]
    failures = [(step, detail) for verdict, step, detail in lines if verdict == "FAILED"]
    assert result.exit_code == bool(failures), result.exception
    return [step for _, step, _ in lines], failures


def failure(tracker, **env):
    [(step, detail)] = examine(tracker, **env)[1]
    return f"{step}: {detail}"


def altered(origin, **fields):
    return replace(Invitation.parse(origin.invitation), **fields).line()


def test_a_healthy_swarm_passes_every_step(origin):
    steps, failures = examine(origin.invitation)
    assert not failures
    expected = {"name", "port", "TLS", "token", "key", "fingerprint", "coverage", "RAM", "disk"}
    assert set(steps) == expected


def test_name(monkeypatch):
    def unknown(*_, **__):
        raise socket.gaierror

    monkeypatch.setattr(socket, "getaddrinfo", unknown)
    assert failure("origin.invalid").startswith("name: cannot resolve origin.invalid")


def test_port_and_tls(tmp_path):
    with Nodes(tmp_path) as nodes:
        address = str(nodes.tracker(encrypt=False).tracker)
        assert failure(address).startswith(f"TLS: {address} does not speak TLS")
    assert failure(address).startswith("port: cannot reach")


def test_a_peers_port_is_not_taken_for_the_trackers(origin):
    found = failure(origin.facts["maintainer"], LUMABRI_TOKEN="t")
    assert found.startswith(f"port: {origin.facts['maintainer']} is a peer's port")


def test_token_and_keys(origin):
    assert failure(altered(origin, token="x")).startswith("token: the tracker at")
    assert failure(altered(origin, pin=STRANGER)).startswith(f"key: {origin.address} has key")
    assert failure(altered(origin, operator_key=STRANGER)).startswith("key: no key that you trust")


def test_fingerprint(origin, monkeypatch):
    monkeypatch.setattr(kernels, "NUMERICS_VERSION", 999)
    assert "fingerprint's numerics" in failure(origin.invitation)


def test_coverage_counts_only_trusted_peers(origin):
    found = failure(origin.invitation, LUMABRI_TRUSTED_PEERS=STRANGER.hex())
    assert found.startswith("coverage: trusted peers that answer run 0 of")
    assert found.endswith(": not in LUMABRI_TRUSTED_PEERS")


def test_ram_and_disk(origin, monkeypatch):
    monkeypatch.setenv("LUMABRI_RAM_GB", "0")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
    assert [step for step, _ in examine(origin.invitation)[1]] == ["RAM", "disk"]


def test_status_defaults_to_the_swarm_served_here(origin):
    def run(*flags):
        return CliRunner().invoke(status.command, flags, env={"LUMABRI_HOME": str(origin.home)})

    report = json.loads(run("--json").stdout)
    assert report["trackers"] == [{"address": origin.address, "error": None}]
    [model] = report["models"]
    [peer] = model["peers"]
    assert (model["name"], peer["key"]) == ("tiny", origin.key.hex())
    assert peer["addresses"] == [origin.facts["maintainer"], origin.facts["executor"]]
    assert model["experts"] == {"total": peer["experts"], "held": peer["experts"], "replicated": 0}
    assert f"{peer['experts']} of {peer['experts']} held" in run().stdout
    assert "no model other" in str(run("--model", "other").exception)
