"""`/swarm`: the peers, the route, and a map of how well each layer is covered."""

import os
import select
import sys
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from textwrap import wrap

from rich.console import Console, Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from lumabri.chat.canvas import Canvas, render
from lumabri.chat.keyboard import unechoed
from lumabri.chat.report import count
from lumabri.swarm.view import LayerView, LegView, PeerView, SwarmView, gigabytes

_REFRESH_S = 0.5
_CELL_WIDTH = 3
# The shapes differ as well as the colours, for terminals without colour.
_SPARE = ("██", "green", "has a spare")
_ONCE = ("▆▆", "cyan", "covered once")
_PARTLY = ("▃▃", "yellow", "partly covered")
_UNCOVERED = ("__", "red", "no peer")
_HEALTH_COLOURS = {"ok": "green", "degraded": "yellow", "offline": "yellow", "down": "red"}
_IDLERS_SHOWN = 4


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


def _label(peer: PeerView) -> str:
    return f"{peer.number} {peer.name}" if peer.name else str(peer.number)


def _table(peers: Sequence[PeerView], width: int) -> Table:
    """A narrow screen loses the last columns."""
    columns: dict[str, Callable[[PeerView], str]] = {
        "Peer": _label,
        "Status": lambda peer: peer.status,
        "Call": lambda peer: "-" if peer.call_ms is None else f"{peer.call_ms:.1f} ms",
        "RAM": lambda peer: gigabytes(peer.ram_bytes),
        "Disk": lambda peer: gigabytes(peer.disk_bytes),
        "Trust": lambda peer: peer.standing,
        "Calls": lambda peer: f"{peer.calls:,}",
        "Path": lambda peer: peer.path or "-",
        "Experts": lambda peer: f"{peer.experts:,}",
        "Roles": lambda peer: "+".join(peer.roles),
    }
    cells = {name: [Text(cell(peer)) for peer in peers] for name, cell in columns.items()}
    widths = (2 + max([len(name), *(cell.cell_len for cell in cells[name])]) for name in cells)
    headers = list(cells)[: max(2, bisect_right(list(accumulate(widths)), width + 2))]
    words = ("Peer", "Roles", "Trust", "Path", "Status")
    table = Table(
        *(Column(name, justify="left" if name in words else "right") for name in headers),
        box=None,
        pad_edge=False,
        header_style="dim",
    )
    for row in zip(*(cells[name] for name in headers), strict=True):
        table.add_row(*row)
    return table


def _remarks(view: SwarmView) -> list[str]:
    idlers = [peer for peer in view.peers if peer.idle][:_IDLERS_SHOWN]
    return [*(f"Peer {_label(peer)} is idle: {peer.idle}." for peer in idlers), *view.problems]


def picture(view: SwarmView, width: int, height: int | None = None) -> RenderableType:
    """Where `height` lines cannot list every peer, the busiest are shown."""
    covered = sum(layer.covered for layer in view.layers)
    experts = sum(layer.experts for layer in view.layers)
    facts = f" · {count(len(view.peers), 'peer')} · {covered:,} of {experts:,} experts covered · "
    health = view.health, _HEALTH_COLOURS[view.health]
    head = [Text.assemble((view.model, "bold"), facts, health), Text(view.summary), Text()]
    foot = [*map(Text, _remarks(view)), Text(), *_route(view.route), *_map(view.layers, width)]
    taken = sum(len(wrap(text.plain, width)) or 1 for text in (*head, *foot) if not text.no_wrap)
    room = len(view.peers) if height is None else max(1, height - taken - 3)
    busiest = sorted(view.peers, key=lambda peer: -peer.calls)[:room]
    hidden = len(view.peers) - len(busiest)
    return Group(
        *head,
        _table(sorted(busiest, key=lambda peer: peer.number), width),
        *([Text(f"and {hidden:,} more", "dim")] if hidden else []),
        *foot,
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
