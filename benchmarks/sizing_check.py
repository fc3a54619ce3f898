"""The simulation against Granite on real processes, each donor behind a delay line.

The simulation is told the speed of a local run. Its `wake_s` was fitted to an earlier run of this.
"""

import os
import statistics
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

from rich.console import Console
from rich.table import Table

import lumabri
from benchmarks.simulation import Link, Machine, Simulation
from lumabri.engine.pack import Pack
from lumabri.engine.packing import ensure_pack
from lumabri.peer.compute.budget import Holding
from lumabri.settings import Settings
from lumabri.store.folder import Folder
from tests.support.delay import DelayLine
from tests.support.models import GRANITE, LASTING_HOME
from tests.support.swarm import Swarm, free_port

THREADS, RAM_GB = len(os.sched_getaffinity(0)), 4
HOLDS = {"One donor": [768], "Four, with split layers": [208, 208, 176, 176]}
RTTS_MS, SPANS = (0, 2, 30, 100), ("never", "auto")
CASE_S = 1.5


class DistantSwarm(ExitStack):
    """Donors join in turn with `--hold`, and the tracker places them."""

    def __init__(self, pack, holds, threads=THREADS):
        super().__init__()
        folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        swarm, self._lines, self.donors = self.enter_context(Swarm(folder)), [], []
        self._origin = swarm.serve("--model", pack, "--no-exec")
        self._settings = Settings(swarm.new_home(), threads=threads, speculate=False, ram_gb=RAM_GB)
        env = {"LUMABRI_THREADS": threads, "LUMABRI_RAM_GB": RAM_GB}
        for hold in holds:
            port = free_port()
            self._lines.append(line := self.enter_context(DelayLine(("127.0.0.1", port + 2))))
            flags = "--join", self._origin.address, "--model", pack, "--hold", hold, "--port", port
            outside = f"127.0.0.1:{line.port - 2}"
            self.donors.append(swarm.serve(*flags, "--advertise", outside, env=env))

    def connect(self, rtt_s, spans):
        for line in self._lines:
            line.rtt_s = rtt_s
        address = self._origin.address
        return lumabri.connect(address, experts="remote", spans=spans, settings=self._settings)


def simulated(pack, machine, holds):
    simulation = Simulation(pack)
    for hold in holds:
        simulation.join(machine, Holding(hold))
    return simulation


def decode(model, tokens):
    """Tokens a second, and round trips a token."""
    before = model.tally.read().round_trips
    with model.complete([100], max_new=tokens + 1, temperature=0) as reply:
        reply.read()
        trips = model.tally.read().round_trips - before
        return reply.summary().decode_tok_s, trips / len(reply.token_ids)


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
            with DistantSwarm(folder, holds) as swarm:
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
