"""What the commands print, other than the picture of the swarm."""

from collections.abc import Iterator, Mapping

from rich.console import Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from lumabri.chat.markdown import Block
from lumabri.chat.models import FinishedReply
from lumabri.chat.report import facts, footer, time_spent
from lumabri.engine.text.messages import Message
from lumabri.terminal import inert

_BAR_WIDTH = 24
_KEYS = {
    "Ctrl-C": "Stop the reply, and keep what was said",
    "Ctrl-D": "Leave",
    "Alt-Enter": 'Add a line; or paste several, or write them between """',
    "Up, Ctrl-R": "Go through earlier messages, or search them",
    "//": "Begin a message with a slash",
}


def _pairs(rows: Mapping[str, str], label_style: str) -> Table:
    table = Table.grid(Column(style=label_style), Column(overflow="fold"), padding=(0, 2))
    for label, text in rows.items():
        table.add_row(Text(label), Text(inert(text)))
    return table


def help_page(commands: Mapping[str, str]) -> RenderableType:
    return _pairs({**commands, "": "", **_KEYS}, "cyan")


def stats_page(reply: FinishedReply) -> RenderableType:
    if reply.summary is None:
        return Text(footer(reply, None))
    spent = time_spent(reply.summary)
    total_s = sum(spent.values()) or 1
    table = Table.grid("", Column(justify="right"), Column(justify="right"), "", padding=(0, 2))
    for place, seconds in spent.items():
        bar = Text("━" * round(_BAR_WIDTH * seconds / total_s), "cyan", overflow="crop")
        table.add_row(Text(place, "dim"), f"{seconds:.2f} s", f"{seconds / total_s:.0%}", bar)
    heading = Text("\nWhere the time went", "bold")
    return Group(_pairs(facts(reply.summary), "dim"), heading, table)


def choices_page(names: list[str], current: str | None) -> RenderableType:
    return Text("\n").join(
        Text(f"* {inert(name)}", "bold") if name == current else Text(f"  {inert(name)}")
        for name in names
    )


def transcript(messages: list[Message]) -> Iterator[RenderableType]:
    for message in messages:
        text = inert(message["content"])
        if message["role"] == "assistant":
            yield from (Text(), Block(text), Text())
        else:
            mark = ">>> " if message["role"] == "user" else "/system "
            yield Text.assemble((mark, "bold cyan"), text)
