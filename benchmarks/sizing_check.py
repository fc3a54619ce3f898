"""The simulation against Granite on real processes, each donor behind a delay line.

The simulation is told the speeds of a local run. Its `wake_s` was fitted to an earlier run of this.
Its holders would read a prompt at the same time, and these share the cores, so only one holder's
prompts are compared.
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
from lumabri.sizing.hardware import Link, Machine
from lumabri.sizing.simulation import Simulation, token_bytes
from lumabri.store.folder import Folder
from tests.support.distant_swarm import RAM_GB, DistantSwarm, decode, prefill, simulated
from tests.support.models import GRANITE, LASTING_HOME

THREADS = len(os.sched_getaffinity(0))
HOLDS = {"One donor": [768], "Four": [192] * 4, "Four, with split layers": [208, 208, 176, 176]}
RTTS_MS, SPANS = (0, 2, 30, 100), ("never", "auto")
CASE_S, PROMPT_TOKENS = 1.5, 256


def main():
    folder, errors = ensure_pack(GRANITE, "q8", LASTING_HOME), []
    settings = Settings(LASTING_HOME, threads=THREADS, speculate=False)
    with lumabri.load(folder, settings=settings) as model:
        model.logits(range(1000, 1064))  # brings the weights into RAM
        local_tok_s = statistics.median(decode(model, 32)[0] for _ in range(5))
        prompts = (prefill(model, 1000 * n, PROMPT_TOKENS) for n in range(2, 5))
        prompt_gain = statistics.median(prompts) / local_tok_s
    columns = "Swarm", "Link, ms", "--spans", "Predicted", "Measured", "Error", "Trips", "Prompt"
    title = f"Decode, tok/s, with {THREADS} threads and {local_tok_s:.1f} tok/s locally"
    table = Table(*columns, title=title, box=None)
    with closing(Folder(folder, LASTING_HOME)) as store:
        pack = Pack(store)
        machine = Machine(RAM_GB * 1e9, local_tok_s * token_bytes(pack), prompt_gain=prompt_gain)
        for name, holds in HOLDS.items():
            donors = simulated(pack, machine, holds)
            with DistantSwarm(folder, holds, THREADS) as swarm:
                for rtt_ms, spans in ((rtt_ms, spans) for rtt_ms in RTTS_MS for spans in SPANS):
                    predicted = Simulation(donors, machine, Link(rtt_ms / 1e3), spans)
                    with swarm.connect(rtt_ms / 1e3, spans) as model:
                        tokens = max(2, round(CASE_S * (expected := predicted.decode_tok_s())))
                        if rtt_ms < 10 or spans == "auto":  # The holders meet meanwhile.
                            model.logits(range(1000, 1016))
                            decode(model, tokens)
                        tok_s, trips = decode(model, tokens)
                        prompt = ""
                        if len(holds) == 1:
                            measured = prefill(model, 2000, PROMPT_TOKENS)
                            prompt = (
                                f"{predicted.prompt_tok_s(PROMPT_TOKENS):.0f} and {measured:.0f}"
                            )
                    errors.append(expected / tok_s - 1)
                    speeds = f"{expected:.2f}", f"{tok_s:.2f}", f"{errors[-1]:+.0%}"
                    counts = f"{predicted.round_trips} and {trips:.1f}"
                    table.add_row(name, str(rtt_ms), spans, *speeds, counts, prompt)
    Console(width=120).print(table)
    sizes = [*map(abs, errors)]
    print(f"The median error is {statistics.median(sizes):.0%}, and the worst {max(sizes):.0%}.")


if __name__ == "__main__":
    main()
