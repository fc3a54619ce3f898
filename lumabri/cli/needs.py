"""`lumabri needs`"""

import dataclasses
import json
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import click
from click.core import ParameterSource

from lumabri.chat.report import count
from lumabri.cli.shared.options import quant_option, with_flags
from lumabri.cli.shared.progress import show_progress
from lumabri.engine.packing.needs import USUAL_CONTEXT, Needs, needs_of
from lumabri.engine.packing.outline import Outline, outline_of
from lumabri.limits import MAX_PEERS, MAX_SET_MEMBERS
from lumabri.machine import spare_ram_bytes
from lumabri.settings import Settings
from lumabri.sizing.advice import suited_quant, weight_bytes
from lumabri.sizing.hardware import DONORS, LAN, Link, Machine
from lumabri.sizing.prediction import USUAL_CHANCE, Prediction, predict
from lumabri.sizing.simulation import PROMPT_TOKENS, token_bytes

_ABOVE_ZERO, _MILLISECONDS = click.FloatRange(1e-3, 1e9), click.FloatRange(0, 1e6)
_DESKTOP = DONORS["desktop"]


def _refuse_nan(_context: click.Context, _flag: click.Parameter, value: float | None) -> Any:
    """No comparison with NaN is true, so click finds it within every range."""
    if value is not None and math.isnan(value):
        raise click.BadParameter("nan is not a number")
    return value


def _flag(name: str, kind: click.ParamType[Any], default: float | None, purpose: str) -> Any:
    return click.option(
        name,
        type=kind,
        metavar="N",
        default=default,
        show_default=True,
        callback=_refuse_nan,
        help=purpose,
    )


_SWARM_FLAGS = (
    _flag(
        "--donors",
        click.IntRange(1, MAX_PEERS),
        None,
        "How many there are.  [default: just enough]",
    ),
    _flag(
        "--hold", click.IntRange(1, MAX_SET_MEMBERS), None, "The experts on each.  [default: auto]"
    ),
    _flag("--ram-gb", _ABOVE_ZERO, _DESKTOP.ram_bytes / 1e9, "The RAM that each can spare."),
    _flag("--gb-s", _ABOVE_ZERO, _DESKTOP.experts.bytes_s / 1e9, "How fast each reads weights."),
    _flag("--rtt-ms", _MILLISECONDS, LAN.rtt_s * 1e3, "The round trip from the chatter."),
    _flag("--between-ms", _MILLISECONDS, None, "That between donors.  [default: the same]"),
    _flag("--mbit-s", _ABOVE_ZERO, LAN.up_bits_s / 1e6, "Each machine's link, each way."),
    _flag("--right", click.FloatRange(0, 1), USUAL_CHANCE, "How often a draft's guess is right."),
)


def _size(size_bytes: int | None) -> str:
    if size_bytes is None:
        return "unknown"
    return f"{size_bytes / 1e9:,.1f} GB" if size_bytes >= 1e9 else f"{size_bytes / 1e6:,.1f} MB"


@click.command()
@click.argument("model")
@quant_option
@click.option(
    "--ctx",
    type=click.IntRange(min=1),
    metavar="N",
    help=f"The tokens in a conversation.  [default: {USUAL_CONTEXT}, or the model's limit]",
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object, in bytes.")
@click.option(
    "--predict",
    "predicts",
    is_flag=True,
    help="Simulate a swarm of like donors. Each flag below describes it, and implies this.",
)
@partial(with_flags, flags=_SWARM_FLAGS)
def command(
    model: str, quant: str | None, ctx: int | None, as_json: bool, predicts: bool, **swarm: Any
) -> None:
    """Show the disk and RAM that MODEL takes, the format that suits this machine, and its speed.

    MODEL is a hub id, a checkpoint, a GGUF file, a pack, a folder with only a config.json, or a
    shape that `lumabri fixture` knows. No weights are downloaded.
    """
    settings = Settings.load()
    with show_progress():
        outline = outline_of(model, quant, settings.home)
        choices = outline.choices()
    source_of = click.get_current_context().get_parameter_source
    predicts |= any(source_of(name) is ParameterSource.COMMANDLINE for name in swarm)
    needs, prediction = needs_of(outline, ctx), _predict(outline, swarm) if predicts else None
    ram_bytes = max(spare_ram_bytes(settings) - needs.context_bytes, 0)
    suited = suited_quant(choices, ram_bytes) if len(choices) > 1 else None
    if as_json:
        predicted = {"prediction": dataclasses.asdict(prediction)} if prediction else {}
        click.echo(json.dumps(dataclasses.asdict(needs) | {"suited_quant": suited} | predicted))
        return
    _show_needs(needs)
    if suited:
        _show_choices(choices, suited, ram_bytes)
    if prediction:
        _show_prediction(prediction, swarm["right"])


def _predict(outline: Outline, swarm: dict[str, Any]) -> Prediction:
    machine = Machine.reading(swarm["ram_gb"] * 1e9, swarm["gb_s"] * 1e9)
    bits_s = swarm["mbit_s"] * 1e6
    between_s = None if swarm["between_ms"] is None else swarm["between_ms"] / 1e3
    link = Link(swarm["rtt_ms"] / 1e3, bits_s, bits_s, between_s)
    donors, hold, chance = swarm["donors"], swarm["hold"], swarm["right"]
    return predict(outline, machine, link, count=donors, hold=hold, chance=chance)


def _show_choices(choices: Sequence[Outline], suited: str, ram_bytes: int) -> None:
    click.echo(f"\nOn this machine alone, with {_size(ram_bytes)} of RAM to spare for weights:")
    for pack in choices:
        place = "all in RAM" if weight_bytes(pack) <= ram_bytes else "partly from SSD"
        note = f"a token reads {_size(token_bytes(pack))}, {place}"
        click.echo(f"  {pack.quant:12}{_size(weight_bytes(pack)):>11}   {note}")
    click.echo(f"--quant {suited} suits it.")


def _show_prediction(prediction: Prediction, chance: float) -> None:
    click.echo(f"\nPredicted, not measured, with {count(prediction.donors, 'donor')}:")
    trips = count(prediction.round_trips, "round trip")
    for label, tok_s, note in (
        ("A reply", prediction.decode_tok_s, f"{trips} a token"),
        ("  with a draft", prediction.drafted_tok_s, f"if {chance:.0%} of its guesses are right"),
        ("A prompt", prediction.prompt_tok_s, f"of {PROMPT_TOKENS:,} tokens"),
    ):
        click.echo(f"{label:14}{tok_s:>8,.2f} tok/s   {note}")


def _show_needs(needs: Needs) -> None:
    download_note = "each shard can be deleted once packed" if needs.download_bytes else ""
    for label, size_bytes, note in (
        ("Download", needs.download_bytes, download_note),
        ("Origin's disk", needs.pack_bytes, f"packed as {needs.quant}"),
        ("Swarm's RAM", needs.swarm_ram_bytes, f"for one copy of {needs.experts:,} experts"),
        ("  per token", needs.expert_bytes_per_token, "read from that RAM, or else from SSD"),
        ("Chatter's RAM", needs.chatter_ram_bytes, "and as much disk"),
        ("  with spans", needs.span_chatter_ram_bytes, "when peers run whole layers"),
        (
            "Context",
            needs.context_bytes,
            f"more for each conversation of {needs.context:,} tokens, where the layers run",
        ),
    ):
        click.echo(f"{label:14}{_size(size_bytes):>11}   {note}".rstrip())
