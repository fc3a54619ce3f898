"""The flags that `chat`, `demo` and the guided start share."""

import functools
from collections.abc import Callable, Collection
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import click

from lumabri.cli.shared.options import Callback, with_flags
from lumabri.settings import typed_path

ROLES = ("chat", "disk", "compute", "all")
_FOLDER = click.Path(file_okay=False, path_type=Path)

_CHAT_FLAGS = (
    click.option("--prompt", metavar="TEXT", help="Answer this and exit; - reads standard input."),
    click.option("--system", metavar="TEXT", help="The system message."),
    click.option("--json", is_flag=True, help="Print each reply as one JSON object."),
    click.option("--plain", is_flag=True, help="No Markdown, colour or cursor movement."),
    click.option("--receipt", metavar="FILE", help="With --prompt, save a receipt of the reply."),
)
_SAMPLING_FLAGS = {
    "max_new": (click.IntRange(1), "N", "The most tokens in a reply."),
    "temperature": (click.FLOAT, "T", "0 always takes the likeliest token."),
    "top_p": (click.FLOAT, "P", "Draw from this much probability."),
    "top_k": (click.INT, "N", "Draw from this many tokens; 0 is all."),
    "min_p": (click.FLOAT, "P", "Skip tokens below this share of the likeliest."),
    "presence_penalty": (click.FLOAT, "X", "Discourage tokens that have appeared."),
    "frequency_penalty": (click.FLOAT, "X", "Discourage tokens for each appearance."),
    "repetition_penalty": (click.FLOAT, "X", "Scale down tokens that have appeared; 1 is off."),
    "seed": (click.INT, "N", "With the same --date, gives the same reply anywhere."),
    "thinking": (click.STRING, "on|off|EFFORT", "Whether a model that can reason does."),
}
_EXTRA_FLAGS = (
    click.option(
        "--role",
        type=click.Choice(ROLES, case_sensitive=False),
        help="Also lend disk, RAM and cores, or both, until the chat ends.",
    ),
    click.option(
        "--donate",
        type=click.FloatRange(0, min_open=True),
        metavar="GB",
        help="How much disk to lend.",
    ),
    click.option("--model-dir", type=_FOLDER, metavar="DIR", help="Where the lent disk is."),
    click.option("--engine", metavar="BIN|auto", help="Answer with this Colibri engine."),
    click.option(
        "--engines-dir", type=_FOLDER, metavar="DIR", help="Pick the Colibri engine from here."
    ),
    click.option(
        "--cap", type=click.IntRange(1), metavar="N", help="Experts that the engine caches a layer."
    ),
)


@dataclass(frozen=True)
class ChatOptions:
    """How to ask, and how to show the answer."""

    prompt: str | None
    system: str | None
    json: bool
    plain: bool
    sampling: dict[str, Any]  # These are the options of `Model.chat` that were given.
    receipt: Path | None = None


@dataclass(frozen=True)
class Extras:
    """What runs beside the chat: a donor, or an external engine."""

    role: str | None = None
    donate: float | None = None
    model_dir: Path | None = None
    engine: str | None = None
    engines_dir: Path | None = None
    cap: int | None = None

    @property
    def uses_engine(self) -> bool:
        return bool(self.engine or self.engines_dir)


def chat_options(function: Callback) -> Callback:
    """The command receives these flags as one argument, `options`."""

    @functools.wraps(function)
    def command(
        prompt: str | None,
        system: str | None,
        json: bool,
        plain: bool,
        receipt: str | None,
        **flags: Any,
    ) -> None:
        values = {name: flags.pop(name) for name in _SAMPLING_FLAGS}
        sampling = {name: value for name, value in values.items() if value is not None}
        _check_sampling(sampling)
        if thinking := sampling.get("thinking", "").lower():
            sampling["thinking"] = {"on": True, "off": False}.get(thinking, thinking)
        path = None if receipt is None else typed_path(receipt)
        function(options=ChatOptions(prompt, system, json, plain, sampling, path), **flags)

    return with_flags(command, [*_CHAT_FLAGS, sampling_flags(_SAMPLING_FLAGS)])


def sampling_flags(names: Collection[str]) -> Callable[[Callback], Callback]:
    """A decorator that adds the sampling flags of these names, where there are such flags."""
    flags = [
        click.option(f"--{name.replace('_', '-')}", type=kind, metavar=metavar, help=purpose)
        for name, (kind, metavar, purpose) in _SAMPLING_FLAGS.items()
        if name in names
    ]
    return lambda function: with_flags(function, flags)


def _check_sampling(given: dict[str, Any]) -> None:
    """Opening the model may take hours, so have the sampler refuse its options before that."""
    from lumabri.engine.generate.sampler import Sampling

    Sampling(**{field.name: given[field.name] for field in fields(Sampling) if field.name in given})


def extra_options(function: Callback) -> Callback:
    """The command receives these flags as one argument, `extras`."""

    @functools.wraps(function)
    def command(**flags: Any) -> None:
        extras = Extras(**{field.name: flags.pop(field.name) for field in fields(Extras)})
        function(extras=extras, **flags)

    return with_flags(command, _EXTRA_FLAGS)
