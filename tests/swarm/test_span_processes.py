"""Spans between real processes, as a user starts them."""

import math
import socket
from contextlib import closing

import pytest

import lumabri
from lumabri.settings import Settings
from lumabri.swarm import layers as swarm_layers
from lumabri.swarm.connect import open_swarm
from lumabri.swarm.peers.contact import Status
from lumabri.swarm.spans import span_call
from tests.support.chatter import PROMPT
from tests.support.holders import Chatter, tokens_of
from tests.support.models import local_generator, open_pack
from tests.support.swarm import Swarm, free_port, wait_until


@pytest.fixture(scope="module")
def swarm(tmp_path_factory):
    with Swarm(tmp_path_factory.mktemp("swarm")) as opened:
        yield opened


def test_a_chat_through_two_donors_that_fetched_their_layers(swarm, pack_dir):
    origin = swarm.serve("--model", pack_dir, "--no-exec")
    donors = [swarm.start("--join", origin.address, "--layers", half) for half in ("0-1", "2-3")]
    local = swarm.chat("--local", pack_dir)
    for donor in donors:
        donor.wait_until_ready()
    vouched = {"LUMABRI_TRUSTED_PEERS": ",".join(donor.key.hex() for donor in donors)}
    remote = swarm.chat(
        "--tracker", origin.address, "--spans", "always", "--draft", "off", env=vouched
    )
    assert remote["logits_sha256"] == local["logits_sha256"]
    assert remote["round_trips"] <= 2 * len(remote["token_ids"])
    assert remote["bytes_fetched"] < sum(f.stat().st_size for f in pack_dir.glob("dense-*")) / 2
    assert min(remote["round_trip_s"], remote["peer_compute_s"]) > 0


def test_a_holder_that_accepts_no_connection_runs_its_span_through_the_relay(swarm, pack_dir):
    origin, closed = swarm.serve("--model", pack_dir, "--no-exec"), free_port()
    hidden = ("--port", free_port(), "--advertise", f"127.0.0.1:{closed}")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", closed + 2))
        swarm.serve("--join", origin.address, "--model", pack_dir, "--layers", "0-3", *hidden)
        settings = Settings(swarm.new_home(), threads=1, trusted_peers="anyone")
        with lumabri.connect(origin.address, spans="always", settings=settings) as opened:
            reply, view = tokens_of(opened._generator, PROMPT), opened.swarm.view()
    [holder] = (peer for peer in view.peers if peer.path == "relay")
    assert [leg.peer for leg in view.route] == [holder.number]
    expected = tokens_of(local_generator(open_pack(pack_dir)), PROMPT)
    assert reply.logits_sha256 == expected.logits_sha256


@pytest.mark.system
def test_an_origin_forwards_through_its_relay_and_is_forwarded_to(tmp_path, pack_dir, monkeypatch):
    """In a private swarm, the origin has both ends, and the donor accepts no connection."""
    monkeypatch.setattr(swarm_layers, "REPLAN_S", math.inf)
    monkeypatch.setattr(span_call, "HANDOVER_PATIENCE_S", 60)
    with Swarm(tmp_path, defaults=True) as swarm, socket.socket() as deaf:
        origin, closed = swarm.serve("--model", pack_dir, "--layers", "0,3"), free_port()
        deaf.bind(("127.0.0.1", closed + 2))
        hidden = ("--port", free_port(), "--advertise", f"127.0.0.1:{closed}")
        donor = swarm.serve("--join", origin.invitation, "--layers", "1-2", *hidden)
        settings = Settings(swarm.new_home(), tracker=origin.invitation, threads=1, verify=0)
        chatter = Chatter(open_swarm(settings, experts="remote", spans="always"), speculate=False)
        with closing(chatter):
            route = [server.key.hex() for server in (origin, donor, origin)]
            contacts = [chatter.swarm.table.contacts[place] for place in route]
            wait_until(lambda: all(contact.status is Status.READY for contact in contacts))
            chatter.layers._replan()
            chatter.layers.prepare()
            assert chatter.places == route
            assert contacts[1].executor.link.relayed
            chatter.wait_for_hops()
            before, reply = chatter.counts, chatter.reply(prompt=PROMPT[:20])
            spent = chatter.counts - before
    assert (spent.round_trips, spent.forwards, spent.failovers) == (12, 24, 0)
    assert reply == tokens_of(local_generator(open_pack(pack_dir)), PROMPT[:20]).logits_sha256


@pytest.mark.parametrize(
    ("model", "fate"),
    [
        ("pack_dir", "kill"),
        ("pack_dir", "freeze"),
        pytest.param("granite_pack", "kill", marks=pytest.mark.granite),
    ],
)
def test_the_holder_in_use_is_lost_mid_reply(request, swarm, model, fate):
    folder = request.getfixturevalue(model)
    origin = swarm.serve("--model", folder)
    twin = swarm.serve("--join", origin.address, "--model", folder, "--stride", "1:0")
    by_key = {server.key.hex(): server for server in (origin, twin)}
    settings = Settings(swarm.new_home(), threads=1, verify=0, trusted_peers="anyone")
    with lumabri.connect(origin.address, spans="always", settings=settings) as opened:
        layers = opened.swarm.layers

        def strike():
            getattr(by_key.pop(layers.route[0].place), fate)()

        reply = tokens_of(opened._generator, PROMPT, midway=strike)
        assert [leg.place for leg in layers.route] == list(by_key)
        assert opened.tally.read().failovers == 1
    expected = tokens_of(local_generator(open_pack(folder)), PROMPT)
    assert reply.logits_sha256 == expected.logits_sha256
