"""The flags that say what a server lends, shared by `serve` and `expert_node`."""

import functools
import re
from collections.abc import Callable
from typing import Any

import click

from lumabri.limits import MAX_LAYERS
from lumabri.peer.compute.budget import HoldOptions

_NUMBER = r"\s*([0-9]{1,9})\s*"


def _hold(text: str) -> int | str:
    if text.lower() == "auto":
        return "auto"
    if not re.fullmatch(_NUMBER, text) or not int(text):
        raise ValueError("give a number of experts, from 1, or auto")
    return int(text)


def _layers(text: str) -> tuple[int, ...]:
    layers: set[int] = set()
    for word in text.split(","):
        match = re.fullmatch(f"{_NUMBER}(?:-{_NUMBER})?", word)
        if not match or not int(match[1]) <= int(match[2] or match[1]) < MAX_LAYERS:
            raise ValueError("give layer numbers or ranges, such as 0,1,8-11")
        layers.update(range(int(match[1]), int(match[2] or match[1]) + 1))
    return tuple(sorted(layers))


def _stride(text: str) -> tuple[int, int]:
    match = re.fullmatch(f"{_NUMBER}:{_NUMBER}", text)
    if not match or int(match[2]) >= int(match[1]):
        raise ValueError("give N:OFFSET with OFFSET below N, such as 2:0")
    return int(match[1]), int(match[2])


upload_option = click.option(
    "--upload-mbit",
    type=click.FloatRange(0.01, 1_000_000),
    metavar="N",
    help="Send at most this many Mbit/s, shared equally among clients.",
)


def holding_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the flags, and pass them to the command as `holding`."""

    @click.option(
        "--hold", type=_hold, metavar="N|auto", help="Run this many experts; auto fills spare RAM."
    )
    @click.option(
        "--cache",
        type=click.IntRange(1),
        metavar="N",
        help="Keep this many experts in RAM, and read the others from disk.",
    )
    @click.option("--layers", type=_layers, metavar="A,B,C-D", help="Only these layers' experts.")
    @click.option("--stride", type=_stride, metavar="N:OFFSET", help="Only every Nth expert.")
    @functools.wraps(command)
    def with_holding(hold: Any, cache: Any, layers: Any, stride: Any, **flags: Any) -> None:
        command(holding=HoldOptions(hold, cache, layers, stride), **flags)

    return with_holding
