"""A donor that accepts no connection serves bytes and experts, once the origin is gone."""

import json
import re
import socket

import pytest

from tests.support import namespaces
from tests.support.swarm import Swarm, free_port

DONATE = ("--donate", 1, "--hold", "auto")
REMOTE = ("--experts", "remote")
# To check the only donor, a chatter would fetch the experts and run them itself.
UNCHECKED = {"LUMABRI_VERIFY": 0}


@pytest.fixture(scope="module")
def local_reply(tmp_path_factory, pack_dir):
    return Swarm(tmp_path_factory.mktemp("local")).chat("--local", pack_dir)


def check_relayed(reply, local_reply, relayed_bytes):
    assert reply["logits_sha256"] == local_reply["logits_sha256"]
    assert reply["round_trips"] > 0 == reply["expert_bytes_fetched"]
    assert relayed_bytes > reply["bytes_fetched"] > 0


@pytest.mark.system
@pytest.mark.skipif(not namespaces.available(), reason="needs root, ip and nft")
def test_behind_a_firewall(tmp_path, pack_dir, local_reply):
    with namespaces.Network() as network, Swarm(tmp_path) as swarm:
        hub, walled, laptop = network.hub, network.host(), network.host()
        walled.drop_incoming_connections()
        private = {"LUMABRI_TOKEN": "for friends"}
        tracker = swarm.serve("--tracker-only", "--metrics", 9300, prefix=hub.prefix, env=private)
        assert tracker.address == "10.77.0.1:7300"  # found with no flag, and sending nothing
        assert "10.77.0.1 is a private address" in tracker.log()
        invited = {"LUMABRI_TRACKER": tracker.invitation}
        origin = swarm.serve(
            *("--join", f"@{tracker.home}/invitation", "--model", pack_dir, "--no-exec"),
            prefix=hub.prefix,
        )
        donor = swarm.serve(*DONATE, prefix=walled.prefix, env=invited)
        assert origin.stop() == 0

        def chat():
            before = relayed_bytes()
            reply = swarm.chat(*REMOTE, prefix=laptop.prefix, env=invited | UNCHECKED)
            return reply, relayed_bytes() - before

        def relayed_bytes():
            return hub.metric("lumabri_relay_bytes_total")

        reply, relayed = chat()
        check_relayed(reply, local_reply, relayed)
        assert re.search(r"packets [1-9]", walled.run("nft", "list", "ruleset"))
        status = swarm.run("status", "--json", prefix=laptop.prefix, env=invited)
        [listed] = json.loads(status.stdout)["models"][0]["peers"]
        assert listed["addresses"] == [donor.facts["maintainer"], donor.facts["executor"]]

        walled.run("nft", "flush", "ruleset")
        reply, relayed = chat()
        assert reply["logits_sha256"] == local_reply["logits_sha256"]
        assert relayed < reply["bytes_fetched"]


def test_on_loopback(tmp_path, pack_dir, local_reply):
    """The donor advertises ports that the test holds, and on which nothing listens."""
    with Swarm(tmp_path) as swarm, socket.socket() as first, socket.socket() as second:
        tracker = swarm.serve("--tracker-only", "--metrics", 0)
        origin = swarm.serve("--join", tracker.address, "--model", pack_dir, "--no-exec")
        closed = free_port()
        first.bind(("127.0.0.1", closed + 1))
        second.bind(("127.0.0.1", closed + 2))
        hidden = ("--port", free_port(), "--advertise", f"127.0.0.1:{closed}")
        swarm.serve("--join", origin.invitation, *DONATE, *hidden)
        assert origin.stop() == 0

        reply = swarm.chat("--tracker", origin.invitation, *REMOTE, env=UNCHECKED)
        check_relayed(reply, local_reply, tracker.metric("lumabri_relay_bytes_total"))
