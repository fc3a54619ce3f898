"""DEPLOY.md, the files in deploy/, and the list of limits."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from lumabri import limits
from tests.support import namespaces
from tests.support.manual import REPOSITORY, run_page
from tests.support.swarm import LAX, Swarm

needs_namespaces = pytest.mark.skipif(not namespaces.available(), reason="needs root, ip and nft")


@pytest.mark.system
@needs_namespaces
@pytest.mark.skipif(not shutil.which("grpcurl"), reason="needs grpcurl")
def test_the_commands_in_order(tmp_path, checkpoint):
    with namespaces.Network() as network:
        env = {"MODEL": checkpoint, "HOST": network.hub.address} | dict.fromkeys(LAX)
        printed = run_page("DEPLOY.md", tmp_path, env, network.hub.prefix)
    assert printed.count('"name": "granite"') == 1
    table = re.findall(r"^\| (`.*`) \| .* \|$", (REPOSITORY / "DEPLOY.md").read_text(), re.M)
    metrics = re.findall(r"`(\w+_\w+)`", " ".join(table))
    assert metrics
    assert {name for name in metrics if f"lumabri_{name}" not in printed} <= {"rpc_refusals_total"}


@pytest.mark.system
@needs_namespaces
def test_the_firewall_opens_the_swarms_ports_and_no_other(tmp_path):
    with namespaces.Network() as network, Swarm(tmp_path) as swarm:
        hub, visitor = network.hub, network.host()
        for _ in ("load", "reload"):
            hub.run("nft", "-f", REPOSITORY / "deploy/firewall.nft")
        for port, status in ((7300, 0), (7400, 1)):
            server = swarm.serve("--tracker-only", "--port", port, prefix=hub.prefix)
            result = swarm.run("status", "--tracker", server.invitation, prefix=visitor.prefix)
            assert result.returncode == status, result.stderr


@pytest.mark.system
@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd-analyze")
def test_the_unit_verifies_and_is_hardened(tmp_path):
    text = (REPOSITORY / "deploy/lumabri@.service").read_text()
    unit = tmp_path / "lumabri@origin.service"
    unit.write_text(text.replace("/usr/local/bin", str(Path(sys.executable).parent)))
    verify = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert verify.returncode == 0, verify.stderr
    assert "lumabri" not in verify.stderr
    subprocess.run(
        ["systemd-analyze", "security", "--offline=yes", "--threshold=20", unit], check=True
    )


def test_every_limit_is_listed_with_its_value():
    page = (REPOSITORY / "docs/limits.md").read_text()
    units = {"": 1, "KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30, "TiB": 1 << 40}
    listed = {
        name: int(number.replace(",", "")) * units[unit]
        for name, number, unit in re.findall(r"^\| `(\w+)` \| ([\d,]+) ?(\w*) \|", page, re.M)
    }
    assert listed == {name: value for name, value in vars(limits).items() if name[:4] == "MAX_"}
