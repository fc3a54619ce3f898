import re
from dataclasses import replace

import pytest
from rich.console import Console

from lumabri.chat.canvas import render
from lumabri.chat.swarm import picture
from lumabri.swarm.view import LayerView, LegView, PeerView, SwarmView


def show(peers, layers, width, height=None, route=()):
    view = SwarmView("[red]m\x1b", tuple(peers), tuple(layers), route)
    return render(Console(color_system=None), picture(view, width, height), width)


def peer(number, calls):
    basics = number, ("disk", "compute"), "ready", 1.1, "relay", 384, calls, "member"
    return PeerView(*basics, ram_bytes=1_250_000_000, disk_bytes=150 * 10**9, call_ms=50.25)


def test_each_kind_of_coverage_has_its_own_shape():
    coverage = [(8, 2), (8, 1), (3, 0), (0, 0)]
    lines = show([peer(1, 7)], [LayerView(n, 8, *c) for n, c in enumerate(coverage, 3)], 100)
    assert lines[0] == "[red]m\ufffd · 1 peer · 19 of 32 experts covered · down"
    row = "1 ready 50.2 ms 1.25 GB 150 GB member 7 relay 384 disk+compute"
    assert " ".join(lines[4].split()) == row
    assert lines[-2:] == ["██ ▆▆ ▃▃ __", " 3  4  5  6"]


def test_a_name_stays_text_and_an_idle_peer_has_its_reason():
    named = replace(peer(2, 0), name="[red]attic", idle="peer 1 is quicker")
    lines = show([peer(1, 7), named], [LayerView(0, 8, 8, 2)], 80)
    assert lines[5].startswith("2 [red]attic  ready")
    assert lines[6] == "Peer 2 [red]attic is idle: peer 1 is quicker."


def test_the_route_takes_one_line_once_it_has_a_span():
    def shown(*route, width=80):
        return show([peer(1, 7)], [LayerView(0, 8, 8, 1)], width, route=route)

    assert shown(LegView(0, 23, None)) == shown()
    assert "Layers 0-11 on peer 1, 12-23 here" in shown(LegView(0, 11, 1), LegView(12, 23, None))
    assert len(shown(*(LegView(n, n, 1) for n in range(24)), width=60)) == len(shown()) + 1


@pytest.mark.parametrize("width", [40, 80])
def test_a_large_swarm_shows_its_busiest_peers_and_every_layer(width):
    peers = [peer(n, calls=n == 1500) for n in range(1, 2001)]
    lines = show(peers, [LayerView(n, 896, 896, 1) for n in range(93)], width, 30)
    text = "\n".join(lines)
    assert len(lines) <= 30
    assert "1500  ready" in text
    hidden = int(re.search(r"and ([\d,]+) more", text)[1].replace(",", ""))
    assert text.count("ready") + hidden == 2000
    assert text.count("▆▆") == 93 + 1  # and the legend's
