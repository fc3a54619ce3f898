"""`/swarm`: the peers, the route, and a map of how well each layer is covered."""

import os
import select
import sys
from collections.abc import Callable, Iterator, Sequence

from rich.console import Console, Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from lumabri.chat.canvas import Canvas, render
from lumabri.chat.keyboard import unechoed
from lumabri.chat.report import count
from lumabri.swarm.view import LayerView, LegView, PeerView, SwarmView

_REFRESH_S = 0.5
_CELL_WIDTH = 3
# The shapes differ as well as the colours, for terminals without colour.
_SPARE = ("██", "green", "has a spare")
_ONCE = ("▆▆", "cyan", "covered once")
_PARTLY = ("▃▃", "yellow", "partly covered")
_UNCOVERED = ("__", "red", "no peer")


def _cell(layer: LayerView) -> tuple[str, str, str]:
    if layer.covered < layer.experts:
        return _PARTLY if layer.covered else _UNCOVERED
    return _SPARE if layer.replicas > 1 else _ONCE


def _map(layers: Sequence[LayerView], width: int) -> Iterator[Text]:
    legend = [cell for cell in (_SPARE, _ONCE, _PARTLY, _UNCOVERED) if cell in map(_cell, layers)]
    keys = (Text.assemble(cell[:2], (f" {cell[2]}", "dim")) for cell in legend)
    yield Text("   ").join([Text("Coverage by layer", "dim"), *keys])
    per_row = max(1, width // _CELL_WIDTH)
    for start in range(0, len(layers), per_row):
        row = layers[start : start + per_row]
        yield Text(" ").join(Text(*_cell(layer)[:2]) for layer in row)
        yield Text(" ".join(f"{layer.layer % 100:>2}" for layer in row), "dim")


def _route(legs: Sequence[LegView]) -> Iterator[Text]:
    """Nothing while every layer runs here."""
    if any(leg.peer for leg in legs):
        words = (
            f"{leg.first}-{leg.last} {f'on peer {leg.peer}' if leg.peer else 'here'}"
            for leg in legs
        )
        yield Text.assemble(("Layers ", "dim"), ", ".join(words), no_wrap=True, overflow="ellipsis")


def _table(peers: Sequence[PeerView], width: int) -> Table:
    columns: dict[str, Callable[[PeerView], str]] = {
        "Peer": lambda peer: str(peer.number),
        "Roles": lambda peer: "+".join(peer.roles),
        "Trust": lambda peer: peer.standing,
        "Path": lambda peer: peer.path or "-",
        "Latency": lambda peer: "-" if peer.latency_ms is None else f"{peer.latency_ms:.1f} ms",
        "Status": lambda peer: peer.status,
        "Experts": lambda peer: f"{peer.experts:,}",
        "Calls": lambda peer: f"{peer.calls:,}",
    }
    headers = list(columns)[: max(2, width // 10)]  # A narrow screen loses the last ones.
    words = ("Roles", "Trust", "Path", "Status")
    table = Table(
        *(Column(name, justify="left" if name in words else "right") for name in headers),
        box=None,
        pad_edge=False,
        header_style="dim",
    )
    for peer in peers:
        table.add_row(*(Text(columns[name](peer)) for name in headers))
    return table


def picture(view: SwarmView, width: int, height: int | None = None) -> RenderableType:
    """Where `height` lines cannot list every peer, the busiest are shown."""
    covered = sum(layer.covered for layer in view.layers)
    experts = sum(layer.experts for layer in view.layers)
    facts = f" · {count(len(view.peers), 'peer')} · {covered:,} of {experts:,} experts covered"
    coverage = [Text(), *_route(view.route), *_map(view.layers, width)]
    room = len(view.peers) if height is None else max(1, height - len(coverage) - 5)
    busiest = sorted(view.peers, key=lambda peer: -peer.calls)[:room]
    hidden = len(view.peers) - len(busiest)
    return Group(
        Text.assemble((view.model, "bold"), facts),
        Text(),
        _table(sorted(busiest, key=lambda peer: peer.number), width),
        *([Text(f"and {hidden:,} more", "dim")] if hidden else []),
        *coverage,
    )


def watch(console: Console, look: Callable[[], SwarmView]) -> None:
    """Keep the picture fresh until a key is pressed, and leave the last one on the screen."""
    canvas = Canvas(console)

    def lines() -> list[str]:
        return render(console, picture(look(), console.width, canvas.height - 2), console.width)

    hint = render(console, Text("Live; press any key to go back.", "dim"), console.width)
    with unechoed():
        try:
            canvas.paint([], [*lines(), "", *hint])
            while not select.select([sys.stdin], [], [], _REFRESH_S)[0]:
                canvas.paint([], [*lines(), "", *hint])
            os.read(sys.stdin.fileno(), 1024)
        except KeyboardInterrupt:
            pass
        canvas.paint(lines(), [])
