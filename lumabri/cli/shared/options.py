"""The flags that verbs share, and those by which `chat` and `api` choose a model."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import click

import lumabri
from lumabri.engine.pack.layout import QUANTS
from lumabri.errors import BadInput
from lumabri.settings import Settings
from lumabri.telemetry import Progress

if TYPE_CHECKING:
    from lumabri.engine.model import Model

Callback = Callable[..., None]

device_option = click.option(
    "--device",
    type=click.Choice(["cpu", "cuda"], case_sensitive=False),
    help="What multiplies by this machine's weights; cuda is experimental.  [default: cpu]",
)
pubkey_option = click.option(
    "--pubkey", metavar="SPEC", help="The operator's keys: hex, a list or a file."
)
listen_option = click.option(
    "--listen", metavar="ADDR", help="Accept connections here only.  [default: all]"
)
metrics_option = click.option("--metrics", metavar="[HOST:]PORT", help="Serve Prometheus metrics.")
quant_option = click.option(
    "--quant",
    type=click.Choice(list(QUANTS), case_sensitive=False),
    help="The format to pack weights in.  [default: q8]",
)

_LOCAL = click.option(
    "--local", metavar="DIR|GGUF|HUB_ID", help="Run this model on this machine alone."
)
_SEVERAL_LOCAL = click.option(
    "--local",
    multiple=True,
    metavar="[NAME=]DIR|HUB_ID",
    help="Run this model on this machine alone. Repeat it for several.",
)
_FLAGS = (
    quant_option,
    device_option,
    click.option("--tracker", metavar="H:P", help="The swarm: an address or an invitation."),
    click.option("--model", metavar="NAME", help="Which of the swarm's models."),
    pubkey_option,
    click.option(
        "--experts",
        type=click.Choice(["auto", "remote", "local"], case_sensitive=False),
        help="Where experts run: on peers where they can, only on peers, or here.  [default: auto]",
    ),
    click.option(
        "--spans",
        type=click.Choice(["auto", "never", "always"], case_sensitive=False),
        help="Whether peers run whole layers.  [default: auto with --experts auto, else never]",
    ),
    click.option(
        "--draft",
        metavar="auto|off|lookup|MODEL",
        help="What guesses tokens ahead. A MODEL needs the same vocabulary.  [default: auto]",
    ),
    click.option(
        "--ctx", type=click.IntRange(2), metavar="N", help="The context's length in tokens."
    ),
    click.option(
        "--date",
        metavar="YYYY-MM-DD",
        help="The date that the chat template sees.  [default: today in UTC]",
    ),
)
_SETTINGS = ("tracker", "model", "pubkey", "date", "device", "draft")
_SWARM_ONLY = ("tracker", "model", "pubkey", "experts", "spans")


@dataclass(frozen=True)
class ModelChoice:
    """The model that the flags name: `local` if that is set, or else the swarm's in `settings`."""

    settings: Settings
    local: str | None = None
    quant: str | None = None
    experts: str | None = None
    spans: str | None = None
    ctx: int | None = None

    @property
    def uses_peers(self) -> bool:
        """Whether peers may compute, and so see the conversation."""
        is_all_here = self.experts == "local" and self.spans in (None, "never")
        return self.local is None and not is_all_here

    def with_consent(self) -> "ModelChoice":
        """The same, after asking a person at a terminal whether strangers may compute."""
        if not self.uses_peers:
            return self
        from lumabri.cli.shared.consent import ask_about_strangers

        return replace(self, settings=ask_about_strangers(self.settings))

    def open(self, progress: Progress) -> "Model":
        shared: dict[str, Any] = {
            "context": self.ctx,
            "settings": self.settings,
            "progress": progress,
        }
        if self.local is not None:
            return lumabri.load(self.local, self.quant, **shared)
        if self.settings.tracker is None:
            raise BadInput("no model was named; give --tracker H:P or --local DIR")
        return lumabri.connect(
            self.settings.tracker,
            self.settings.model,
            experts=self.experts or "auto",
            spans=self.spans,
            **shared,
        )


def model_options(function: Callback) -> Callback:
    """Give a command the flags above. It receives them as one argument, `choice`."""
    return with_flags(_with_choice(function), (_LOCAL, *_FLAGS))


def several_model_options(function: Callback) -> Callback:
    """The same, but `--local` may be repeated. All its values come as `local_models`."""

    @functools.wraps(function)
    def command(local: tuple[str, ...], **flags: Any) -> None:
        _with_choice(function)(local=next(iter(local), None), local_models=local, **flags)

    return with_flags(command, (_SEVERAL_LOCAL, *_FLAGS))


def _with_choice(function: Callback) -> Callback:
    @functools.wraps(function)
    def command(**flags: Any) -> None:
        if flags["local"] is None and flags["quant"]:
            raise BadInput("a swarm's format is its operator's choice; use --quant with --local")
        for name in _SWARM_ONLY:
            if flags["local"] is not None and flags[name] is not None:
                raise BadInput(f"--{name} is for a swarm; leave out either it or --local")
        settings = Settings.load(**{name: flags.pop(name) for name in _SETTINGS})
        own = {name: flags.pop(name) for name in ("local", "quant", "experts", "spans", "ctx")}
        function(choice=ModelChoice(settings, **own), **flags)

    return command


def with_flags(function: Callback, flags: Sequence[Callable[[Callback], object]]) -> Callback:
    """Apply `click.option`s so that the help lists them in the order given."""
    for flag in reversed(flags):
        flag(function)
    return function
