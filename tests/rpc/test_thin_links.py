"""Real processes with default settings, on links that the kernel slows and that drop when full."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from lumabri.engine.fixture import write_fixture
from lumabri.engine.packing import ensure_pack
from tests.support import namespaces
from tests.support.swarm import Swarm

pytestmark = [
    pytest.mark.system,
    pytest.mark.skipif(not namespaces.available(), reason="needs root, ip, tc and nft"),
]

METRICS = ("--metrics", 9300)
PROMPT = "0123456789" * 50  # The fixture has a token for each byte.


@pytest.fixture
def network():
    with namespaces.Network() as network:
        yield network


@pytest.fixture
def swarm(tmp_path, network):
    with Swarm(tmp_path / "swarm", defaults=True) as swarm:
        yield swarm


def calls(host, method):
    return host.metric(f'lumabri_rpc_calls_total{{method="{method}"}}')


def serve(swarm, network, host, way, *flags):
    """Serve from `host`, as the origin or behind a tracker on the hub. Returns both servers."""
    if way == "origin":
        origin = swarm.serve(*flags, *METRICS, prefix=host.prefix)
        return origin, origin
    if way == "relayed":
        host.drop_incoming_connections()
    anyone = {"LUMABRI_PUBLISHERS": "anyone"}
    tracker = swarm.serve("--tracker-only", *METRICS, prefix=network.hub.prefix, env=anyone)
    return tracker, swarm.serve("--join", tracker.invitation, *flags, *METRICS, prefix=host.prefix)


@pytest.mark.parametrize(
    ("way", "clients", "rate", "size_kib"),
    [
        ("origin", 6, "2mbit", 1024),
        ("direct", 6, "2mbit", 1024),
        ("relayed", 6, "2mbit", 1024),
        ("origin", 1, "256kbit", 640),
        ("relayed", 1, "256kbit", 640),
    ],
)
def test_downloads_share_a_thin_uplink(swarm, network, tmp_path, way, clients, rate, size_kib):
    (model := tmp_path / "model").mkdir()
    (model / "weights").write_bytes(os.urandom(size_kib << 10))
    holder, hosts = network.host(), [network.host() for _ in range(clients)]
    tracker, server = serve(swarm, network, holder, way, "--model", model)
    holder.throttle(rate)

    def download(host):
        compare = ("sh", "-c", 'cmp "$LUMABRI_VROOT/weights" "$0"', model / "weights")
        return swarm.run("run", "--tracker", server.invitation, "--", *compare, prefix=host.prefix)

    with ThreadPoolExecutor(clients) as pool:
        results = list(pool.map(download, hosts))
    assert [result.returncode for result in results] == [0] * clients, results
    assert calls(holder, "Maintainer/ReadRange") == clients
    assert "lease expired" not in tracker.log()
    assert "still trying" not in server.log()
    if way == "relayed":
        assert calls(network.hub, "Relay/Dial") == clients


@pytest.fixture(scope="module")
def wide_pack(tmp_path_factory):
    """Rows as wide as a real model's, with little else: 500 of them are 4 MB."""
    folder = tmp_path_factory.mktemp("wide")
    shape = dict(hidden_size=2048, num_hidden_layers=1, intermediate_size=32, num_local_experts=4)
    checkpoint = write_fixture(folder / "checkpoint", num_attention_heads=16, **shape)
    return ensure_pack(str(checkpoint), "q8", folder / "home", out=folder / "wide")


@pytest.fixture(scope="module")
def local_reply(tmp_path_factory, wide_pack):
    return Swarm(tmp_path_factory.mktemp("local")).chat("--local", wide_pack, prompt=PROMPT)


@pytest.mark.parametrize("way", ["origin", "relayed"])
@pytest.mark.parametrize(("spans", "rows"), [("never", "expert"), ("always", "span")])
def test_a_long_prompt_crosses_a_thin_link(
    swarm, network, wide_pack, local_reply, way, spans, rows
):
    holder, laptop = network.host(), network.host()
    tracker, server = serve(swarm, network, holder, way, "--model", wide_pack)
    flags = ("--tracker", server.invitation, "--experts", "remote", "--spans", spans)
    chatter = dict(home=swarm.new_home(), prefix=laptop.prefix)
    swarm.chat(*flags, **chatter)  # This fetches the dense weights while the link is fast.
    network.throttle(holder, "2mbit")

    reply = swarm.chat(*flags, prompt=PROMPT, **chatter)
    assert reply["logits_sha256"] == local_reply["logits_sha256"]
    assert reply["failovers"] == 0, reply["stderr"]
    assert len(PROMPT) < holder.metric(f"lumabri_{rows}_rows_total") < 2 * len(PROMPT)
    assert "lease expired" not in tracker.log()
