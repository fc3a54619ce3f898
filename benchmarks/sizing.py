"""The predictions in docs/sizing.md, or those for a swarm of your own."""

import random
import statistics
import tempfile
from collections import defaultdict
from contextlib import closing, contextmanager
from pathlib import Path

import click

from lumabri.engine.fixture import real
from lumabri.engine.pack import Pack
from lumabri.engine.packing.plan import Plan
from lumabri.errors import BadInput
from lumabri.peer.compute.budget import HoldOptions
from lumabri.store.folder import Folder
from tests.support.hollow import write_hollow_pack
from tests.support.simulation import Link, Machine, Simulation

MODELS = ("DeepSeek-V4-Flash", "GLM-5.2", "Kimi-K3")
DONORS = {
    "Laptop": Machine(10e9, 25e9),
    "Desktop": Machine(45e9, 40e9),
    "Server": Machine(380e9, 150e9),
}
CHATTER = Machine(22e9, 40e9)
LAN, INTERNET = Link(0.0003, 1e9, 1e9), Link(0.03, 20e6, 100e6)
SPARES, LOST_SHARE, DRAWS = (1, 1.25, 2, 3), 0.1, 100
_ABOVE_ZERO = click.FloatRange(0, min_open=True)


@contextmanager
def shaped_like(model):
    plan = Plan(real.CONFIGS[model], "q4", mxfp4=model in real.MXFP4_EXPERTS)
    with tempfile.TemporaryDirectory() as scratch:
        folder = write_hollow_pack(plan, Path(scratch, "pack"))
        with closing(Folder(folder, Path(scratch, "home"))) as store:
            yield Pack(store)


def just_covered(pack, machine, hold="auto"):
    swarm = Simulation(pack)
    while swarm.coverage < 1:
        swarm.join(machine, HoldOptions(hold))
    return swarm


def model_rows(model, pack):
    swarm = Simulation(pack)
    experts = len(pack.experts.layers) * pack.experts.count
    sizes_gb = sum(pack.store.sizes.values()) / 1e9, swarm.token_bytes / 1e9
    alone = f"{swarm.alone_tok_s(DONORS['Desktop']):.2f}"
    yield model, f"{experts:,}", *(f"{size:,.0f} GB" for size in sizes_gb), alone


def speed_rows(model, pack):
    for name, machine in DONORS.items():
        swarm = just_covered(pack, machine)
        near, far = (swarm.predict(CHATTER, link) for link in (LAN, INTERNET))
        cells = (
            cell
            for p in (near, far)
            for cell in (f"{p.tok_s:.2f}", str(p.round_trips), f"{p.chatter_bytes / 1e9:.0f} GB")
        )
        yield model, f"{len(swarm.donors)} {name.lower()}{'s' * (len(swarm.donors) > 1)}", *cells


def coverage_rows(model, pack):
    swarm, draw = just_covered(pack, DONORS["Desktop"]), random.Random(0)
    least = len(swarm.donors)
    for factor in SPARES:
        while len(swarm.donors) < factor * least:
            swarm.join(DONORS["Desktop"])
        count = max(1, round(LOST_SHARE * len(swarm.donors)))
        losses = [swarm.without(draw.sample(list(swarm.donors), count)) for _ in range(DRAWS)]
        shares = [rest.coverage for rest in losses]
        for rest in losses:
            rest.place()
        healed = [rest.coverage for rest in losses]
        odds = (f"{each.count(1) / DRAWS:.0%}" for each in (shares, healed))
        yield model, str(len(swarm.donors)), str(count), f"{statistics.mean(shares):.1%}", *odds


TABLES = {
    "Model | Experts | Pack | A token reads | One desktop and its SSD, predicted tok/s": model_rows,
    "Model | Donors | LAN, predicted tok/s | Round trips | On the chatter "
    "| Internet, predicted tok/s | Round trips | On the chatter": speed_rows,
    "Model | Desktops | Lost | Experts still held | Chance that all are | And after repair": (
        coverage_rows
    ),
}


def markdown(heading, rows):
    rule = "|---" + "|--:" * heading.count("|") + "|"
    return "\n".join([f"| {heading} |", rule, *(f"| {' | '.join(row)} |" for row in rows)])


def predictions():
    rows = defaultdict(list)
    for model in MODELS:
        with shaped_like(model) as pack:
            for heading, make in TABLES.items():
                rows[heading] += make(model, pack)
    return [markdown(*table) for table in rows.items()]


@click.group(help=__doc__, invoke_without_command=True)
@click.pass_context
def main(context):
    if not context.invoked_subcommand:
        click.echo("Predictions, not measurements.\n\n" + "\n\n".join(predictions()))


@main.command()
@click.argument("model", type=click.Choice(list(real.CONFIGS), case_sensitive=False))
@click.option("--donors", type=click.IntRange(1), help="[default: just enough]")
@click.option("--hold", type=click.IntRange(1), help="Experts on each.  [default: auto]")
@click.option("--ram-gb", type=_ABOVE_ZERO, default=45, help="That each donor can spare.")
@click.option("--gb-s", type=_ABOVE_ZERO, default=40, help="At which a donor reads weights.")
@click.option("--rtt-ms", type=click.FloatRange(0), default=0.3)
@click.option("--mbit-s", type=_ABOVE_ZERO, default=1000, help="The chatter's link, each way.")
def predict(model, donors, hold, ram_gb, gb_s, rtt_ms, mbit_s):
    """Predict for a swarm of your own."""
    machine, link = Machine(ram_gb * 1e9, gb_s * 1e9), Link(rtt_ms / 1e3, *[mbit_s * 1e6] * 2)
    with shaped_like(model) as pack:
        try:
            swarm = Simulation(pack) if donors else just_covered(pack, machine, hold or "auto")
            for _ in range(donors or 0):
                swarm.join(machine, HoldOptions(hold or "auto"))
        except BadInput as error:
            raise click.ClickException(str(error)) from None
        click.echo(
            f"Predicted: {len(swarm.donors)} donors hold {swarm.coverage:.0%} of the experts."
        )
        if outcome := swarm.predict(CHATTER, link):
            click.echo(
                f"{outcome.tok_s:.2f} tok/s, with {outcome.round_trips} round trips a token."
            )


if __name__ == "__main__":
    main()
