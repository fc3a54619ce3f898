"""The predictions in docs/sizing.md."""

import random
import statistics
from collections import defaultdict
from pathlib import Path

from lumabri.engine.packing.outline import outline_of
from lumabri.sizing.donors import Donors
from lumabri.sizing.hardware import DONORS, INTERNET, LAN, Link
from lumabri.sizing.prediction import predict
from lumabri.sizing.simulation import Simulation, alone_tok_s, token_bytes
from lumabri.sizing.view import Chatter

MODELS = ("Qwen3.6-35B-A3B", "DeepSeek-V4-Flash", "GLM-5.2", "Kimi-K3")
DESKTOPS, GBITS_S = (2, 4, 8), (1, 2.5, 10)
SPARES, LOST_SHARE, DRAWS = (1, 1.25, 2, 3), 0.1, 100


def model_rows(model, pack):
    experts = len(pack.experts.layers) * pack.experts.count
    sizes_gb = sum(pack.store.sizes.values()) / 1e9, token_bytes(pack) / 1e9
    alone = f"{alone_tok_s(pack, DONORS['desktop']):.2f}"
    yield model, f"{experts:,}", *(f"{size:,.0f} GB" for size in sizes_gb), alone


def speed_rows(link):
    def rows(model, pack):
        for name, machine in DONORS.items():
            p = predict(pack, machine, link)
            speeds = f"{p.decode_tok_s:.2f}", f"{p.drafted_tok_s:.2f}", f"{p.prompt_tok_s:.1f}"
            costs = str(p.round_trips), f"{p.chatter_bytes / 1e9:.0f} GB"
            yield model, f"{p.donors} {name}{'s' * (p.donors > 1)}", *speeds, *costs

    return rows


def desktop_rows(model, pack):
    """The chatter is one of the desktops, and has the model on its SSD."""
    if model == "Kimi-K3":  # A desktop cannot hold its dense weights.
        return
    desktop, swarm = DONORS["desktop"], Donors(pack, are_near=True)
    chatter, alone_s = Chatter(desktop, has_model=True), 1 / alone_tok_s(pack, desktop)
    for count in DESKTOPS:
        while len(swarm) < count - 1:
            swarm.join(desktop)
        links = (Link(LAN.rtt_s, gbit_s * 1e9, gbit_s * 1e9) for gbit_s in GBITS_S)
        speeds = (Simulation(swarm, chatter, link).decode_tok_s() for link in links)
        cells = (f"{tok_s:.2f} ({tok_s * alone_s:.1f}×)" for tok_s in speeds)
        yield model, str(count), f"{swarm.coverage:.0%}", *cells


def coverage_rows(model, pack):
    swarm, draw = Donors(pack, are_near=True).cover(DONORS["desktop"]), random.Random(0)
    least = len(swarm)
    for factor in SPARES if least > 1 else ():
        while len(swarm) < factor * least:
            swarm.join(DONORS["desktop"])
        count = max(1, round(LOST_SHARE * len(swarm)))
        losses = [swarm.without(draw.sample(list(swarm.by_key), count)) for _ in range(DRAWS)]
        shares = [rest.coverage for rest in losses]
        for rest in losses:
            rest.repair()
        healed = [rest.coverage for rest in losses]
        odds = (f"{each.count(1) / DRAWS:.0%}" for each in (shares, healed))
        yield model, str(len(swarm)), str(count), f"{statistics.mean(shares):.1%}", *odds


_SPEEDS = "Reply | With a draft | Prompt | Round trips | On the chatter"
_LINKS = " | ".join(f"{gbit_s} Gbit/s, predicted" for gbit_s in GBITS_S)
TABLES = {
    "Model | Experts | Pack | A token reads | One desktop and its SSD, predicted tok/s": model_rows,
    f"Model | Desktops | Experts on donors | {_LINKS}": desktop_rows,
    f"Model | On a LAN | {_SPEEDS}": speed_rows(LAN),
    f"Model | Across the Internet | {_SPEEDS}": speed_rows(INTERNET),
    "Model | Desktops | Lost | Experts still held | Chance that all are | And after repair": (
        coverage_rows
    ),
}


def markdown(heading, rows):
    rule = "|---" + "|--:" * heading.count("|") + "|"
    return "\n".join([f"| {heading} |", rule, *(f"| {' | '.join(row)} |" for row in rows)])


def main():
    rows = defaultdict(list)
    for model in MODELS:
        pack = outline_of(model, "q4", Path())
        for heading, make in TABLES.items():
            rows[heading] += make(model, pack)
    print(
        "Predictions, not measurements.", *(markdown(*table) for table in rows.items()), sep="\n\n"
    )


if __name__ == "__main__":
    main()
