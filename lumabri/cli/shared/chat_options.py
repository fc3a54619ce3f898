"""The flags that `chat`, `demo` and the guided start share."""

import functools
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import click

from lumabri.cli.shared.options import Callback, with_flags

ROLES = ("chat", "disk", "compute", "all")
_FOLDER = click.Path(file_okay=False, path_type=Path)

_TALK_FLAGS = (
    click.option("--prompt", metavar="TEXT", help="Answer this and exit; - reads standard input."),
    click.option("--system", metavar="TEXT", help="The system message."),
    click.option("--json", is_flag=True, help="Print each reply as one JSON object."),
    click.option("--plain", is_flag=True, help="No Markdown, colour or cursor movement."),
)
_SAMPLING_FLAGS = {
    "max-new": (click.IntRange(1), "N", "The most tokens in a reply."),
    "temperature": (click.FLOAT, "T", "0 always takes the likeliest token."),
    "top-p": (click.FLOAT, "P", "Draw from this much probability."),
    "top-k": (click.INT, "N", "Draw from this many tokens; 0 is all."),
    "min-p": (click.FLOAT, "P", "Skip tokens below this share of the likeliest."),
    "presence-penalty": (click.FLOAT, "X", "Discourage tokens that have appeared."),
    "frequency-penalty": (click.FLOAT, "X", "Discourage tokens for each appearance."),
    "repetition-penalty": (click.FLOAT, "X", "Scale down tokens that have appeared; 1 is off."),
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
class Talk:
    """How to ask, and how to show the answer."""

    prompt: str | None
    system: str | None
    json: bool
    plain: bool
    sampling: dict[str, Any]  # the options of `Model.chat` that were given


@dataclass(frozen=True)
class Extras:
    """What runs beside the chat: a donor, or an external engine."""

    role: str | None = None
    donate: float | None = None
    model_dir: Path | None = None
    engine: str | None = None
    engines_dir: Path | None = None
    cap: int | None = None


def talk_options(function: Callback) -> Callback:
    """The command receives these flags as one argument, `talk`."""

    @functools.wraps(function)
    def command(
        prompt: str | None, system: str | None, json: bool, plain: bool, **flags: Any
    ) -> None:
        names = (name.replace("-", "_") for name in _SAMPLING_FLAGS)
        sampling = {name: value for name in names if (value := flags.pop(name)) is not None}
        _check_sampling(sampling)
        if thinking := sampling.get("thinking", "").lower():
            sampling["thinking"] = {"on": True, "off": False}.get(thinking, thinking)
        function(talk=Talk(prompt, system, json, plain, sampling), **flags)

    sampling_flags = [
        click.option(f"--{name}", type=kind, metavar=metavar, help=purpose)
        for name, (kind, metavar, purpose) in _SAMPLING_FLAGS.items()
    ]
    return with_flags(command, [*_TALK_FLAGS, *sampling_flags])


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
