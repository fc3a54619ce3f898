"""Asking a person at a terminal."""

import shutil
from collections.abc import Callable, Sequence
from typing import TypeVar

import click

from lumabri.errors import BadInput
from lumabri.terminal import inert

Answer = TypeVar("Answer")

_WIDEST = 80


def say(text: str) -> None:
    """Wrap each paragraph, but for those that are indented."""
    width = min(shutil.get_terminal_size().columns, _WIDEST)
    paragraphs = inert(text).split("\n\n")
    click.echo("\n\n".join(p if p[:1] == " " else click.wrap_text(p, width) for p in paragraphs))


def ask(question: str, default: str | None, check: Callable[[str], Answer]) -> Answer:
    """Ask until `check` accepts the answer, and return what it makes of it."""
    while True:
        answer = click.prompt(question, default, type=str, show_default=bool(default))
        try:
            return check(answer.strip())
        except BadInput as error:
            click.echo(f"error: {inert(str(error))}")


def show_menu(entries: Sequence[str]) -> None:
    click.echo()
    for number, text in enumerate(entries, start=1):
        click.echo(f"{number:>3}  {inert(text)}")


def picked(text: str, count: int) -> int | None:
    """The index that an answer names in a menu of `count` entries, or `None` if it is no number."""
    if not text.isdecimal():
        return None
    if len(text) > len(str(count)) or not 1 <= int(text) <= count:
        raise BadInput(f"there is no such entry; choose a number from 1 to {count}")
    return int(text) - 1
