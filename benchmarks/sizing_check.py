"""The simulation against Granite on real processes, each donor behind a delay line.

The simulation is told the speed of a local run. Its `wake_s` was fitted to an earlier run of this.
"""

import os
import statistics
from contextlib import closing

from rich.console import Console
from rich.table import Table

import lumabri
from lumabri.engine.pack import Pack
from lumabri.engine.packing import ensure_pack
from lumabri.settings import Settings
from lumabri.store.folder import Folder
from tests.support.distant_swarm import RAM_GB, DistantSwarm, decode, simulated
from tests.support.models import GRANITE, LASTING_HOME
from tests.support.simulation import Link, Machine, Simulation

THREADS = len(os.sched_getaffinity(0))
HOLDS = {"One donor": [768], "Four, with split layers": [208, 208, 176, 176]}
RTTS_MS, SPANS = (0, 2, 30, 100), ("never", "auto")
CASE_S = 1.5


def main():
    folder, errors = ensure_pack(GRANITE, "q8", LASTING_HOME), []
    settings = Settings(LASTING_HOME, threads=THREADS, speculate=False)
    with lumabri.load(folder, settings=settings) as model:
        model.logits(range(1000, 1064))  # brings the weights into RAM
        local_tok_s = statistics.median(decode(model, 32)[0] for _ in range(5))
    columns = "Swarm", "Link, ms", "--spans", "Predicted", "Measured", "Error", "Round trips"
    title = f"Decode, tok/s, with {THREADS} threads and {local_tok_s:.1f} tok/s locally"
    table = Table(*columns, title=title, box=None)
    with closing(Folder(folder, LASTING_HOME)) as store:
        pack = Pack(store)
        machine = Machine(RAM_GB * 1e9, local_tok_s * Simulation(pack).token_bytes)
        for name, holds in HOLDS.items():
            simulation = simulated(pack, machine, holds)
            with DistantSwarm(folder, holds, THREADS) as swarm:
                for rtt_ms, spans in ((rtt_ms, spans) for rtt_ms in RTTS_MS for spans in SPANS):
                    predicted = simulation.predict(machine, Link(rtt_ms / 1e3), spans)
                    with swarm.connect(rtt_ms / 1e3, spans) as model:
                        if rtt_ms < 10:
                            model.logits(range(1000, 1016))
                        tok_s, trips = decode(model, max(2, round(CASE_S * predicted.tok_s)))
                    errors.append(predicted.tok_s / tok_s - 1)
                    speeds = f"{predicted.tok_s:.2f}", f"{tok_s:.2f}", f"{errors[-1]:+.0%}"
                    counts = f"{predicted.round_trips} and {trips:.1f}"
                    table.add_row(name, str(rtt_ms), spans, *speeds, counts)
    Console(width=120).print(table)
    sizes = [*map(abs, errors)]
    print(f"The median error is {statistics.median(sizes):.0%}, and the worst {max(sizes):.0%}.")


if __name__ == "__main__":
    main()
