"""The simulation against real runs. It is told only what benchmarks/hardware.py measures."""

import json
import os
import statistics
import tempfile
from contextlib import ExitStack
from pathlib import Path

import click
from rich.console import Console
from rich.table import Table

import lumabri
from benchmarks import splitting
from benchmarks.hardware import Gauge, pinned, simulated, wired_port
from lumabri.engine.pack import Pack
from lumabri.engine.packing import ensure_pack
from lumabri.peer.compute.budget import HoldOptions
from lumabri.settings import Settings
from lumabri.sizing.donors import Donors
from lumabri.sizing.hardware import Link
from lumabri.sizing.simulation import Simulation, alone
from lumabri.sizing.view import Chatter
from lumabri.store.folder import Folder
from tests.support.distant_swarm import decode
from tests.support.models import GRANITE, LASTING_HOME
from tests.support.swarm import Swarm, free_port, wait_until

# Each donor's experts, whether they are stripes, and the chatter's --spans and LUMABRI_SPLIT.
# Two cores can stand for more machines only if no more than two work at once.
SWARMS = {
    "one": ([768], True, [("never", "never"), ("never", "auto"), ("always", "never")]),
    "stripes": ([384] * 2, True, [("never", "never")]),
    "spans": ([192] * 4, False, [("always", "never")]),
}
BITS_S, CASE_S, ROUNDS = 1e9, 0.8, 5


def show(rows):
    table = Table("Run", "Case", "Predicted, tok/s", "Measured", "Error", box=None)
    errors = [predicted / measured - 1 for *_, predicted, measured in rows]
    for (*names, predicted, measured), error in zip(rows, errors, strict=True):
        table.add_row(*names, f"{predicted:.2f}", f"{measured:.2f}", f"{error:+.0%}")
    Console(width=120).print(table)
    sizes = [*map(abs, errors)]
    print(f"The median error is {statistics.median(sizes):.0%}, and the worst {max(sizes):.0%}.")


@click.group(help=__doc__)
def main():
    pass


@main.command()
@click.argument("results", type=Path, default=splitting.RESULTS)
def split(results):
    """The runs that benchmarks.splitting has made."""
    rows, runs = [], json.loads(results.read_text())
    for name, run in runs.items():
        for phase in filter(run.get, ("decode", "prefill")):
            for case, tok_s in predict(run, phase).items():
                rows.append((name, f"{phase}, {case}", tok_s, run[phase][case]["tok_s"]))
    show(rows)
    print("Predicted for decode, if neither core slowed the other:")
    for name, run in runs.items():
        tok_s = predict(run, "decode", experts_crowding=1, dense_crowding=1)
        one_tok_s = tok_s.pop(splitting.ALONE)
        print(name, *(f"{case}: {rate / one_tok_s:.2f}×" for case, rate in tok_s.items()), sep="; ")


def predict(run, phase, **figures):
    """Each case's tokens a second. `figures` stand in for those that were measured."""
    folder = splitting.random_pack(run["shape"], run["layers"], run["quant"])
    pack, (rtt_s, bits_s) = Pack(Folder(folder, LASTING_HOME)), run["link"].values()
    machine, call = simulated(run["hardware"][phase] | figures)
    origin, chatter = Donors(pack, are_near=True), Chatter(machine, has_model=True)
    origin.join(machine, HoldOptions())
    swarms = {
        splitting.ALONE: alone(pack, machine),
        splitting.LOOPBACK: Simulation(origin, chatter, Link(0, call=call)),
        splitting.WIRED: Simulation(origin, chatter, Link(rtt_s, bits_s, bits_s, call=call)),
    }
    return {
        case: swarm.decode_tok_s() if phase == "decode" else swarm.prompt_tok_s(run["prompt"])
        for case, swarm in swarms.items()
    }


@main.command()
@click.argument("name", type=click.Choice(list(SWARMS)))
@click.option("--rtt-ms", default=0.3, show_default=True, help="At 1 Gbit/s. 0 is loopback.")
def granite(name, rtt_ms):
    """Granite's decoding on real donors, with the chatter holding no expert."""
    folder, (holds, stripes, ways) = ensure_pack(GRANITE, "q8", LASTING_HOME), SWARMS[name]
    cores, rates = sorted(os.sched_getaffinity(0))[:2], {way: [] for way in ways}
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        gauge, swarm = stack.enter_context(Gauge(folder)), stack.enter_context(Swarm(scratch))
        address, donors = swarm.serve("--model", folder, "--no-exec").address, []
        env = {"LUMABRI_THREADS": 1, "LUMABRI_RAM_GB": 4, "LUMABRI_STRIPES": int(stripes)}
        for number, hold in enumerate(holds):
            port = free_port()
            flags = ["--join", address, "--model", folder, "--hold", hold, "--port", port]
            if rtt_ms:
                outside = wired_port(stack, scratch, port + 2, rtt_ms / 1e3, BITS_S) - 2
                flags += ["--advertise", f"127.0.0.1:{outside}"]
            with pinned([cores[1 - number % 2]]):
                donors.append(swarm.serve(*flags, env=env))
        os.sched_setaffinity(0, cores[:1])
        home, trusted = swarm.new_home(), ",".join(donor.key.hex() for donor in donors)
        usual = {"threads": 1, "speculate": False, "trusted_peers": trusted, "verify": 0}
        models = {}
        for spans, split in ways:
            settings = Settings(home, split=split, **usual)
            model = lumabri.connect(address, experts="remote", spans=spans, settings=settings)
            models[spans, split] = stack.enter_context(model)
            model.logits(range(1000, 1064))  # This brings the weights into RAM.
            if spans == "always":
                wait_until(lambda m=model: decode(m, 2)[1] == 1, "the holders to meet")
        for _ in range(ROUNDS):
            gauge.sample()
            for way, model in models.items():
                tokens = max(round(CASE_S * decode(model, 2)[0]), 2)
                rates[way].append(decode(model, tokens)[0])
        machine, call = simulated(gauge.figures())
    print(machine, call, sep="\n")
    donors = Donors(Pack(Folder(folder, LASTING_HOME)), are_near=stripes)
    for hold in holds:
        donors.join(machine, HoldOptions(hold))
    link = Link(rtt_ms / 1e3, BITS_S, BITS_S, call=call) if rtt_ms else Link(0, call=call)
    rows = []
    for (spans, split), measured in rates.items():
        tok_s = Simulation(donors, Chatter(machine, spans=spans, split=split), link).decode_tok_s()
        case = f"spans {spans}, split {split}"
        rows.append((f"{name}, {rtt_ms:g} ms", case, tok_s, statistics.median(measured)))
    show(rows)


if __name__ == "__main__":
    main()
