"""What it costs to check every result, on Granite with real processes and default settings.

A member of a private swarm computes, and the origin checks it. The member shares one core with the
chatter, since they take turns anyway, and the origin has another. Checked and unchecked replies are
interleaved, and must have the same bits. A speed covers the whole reply, from the request on.
The checker's CPU time is what the origin spends beyond what it did in the unchecked reply.
"""

import os
import shutil
import statistics
import tempfile
import time
from contextlib import ExitStack
from typing import NamedTuple

import click
import psutil
from rich.console import Console
from rich.table import Table

import lumabri
from benchmarks import machine
from lumabri.engine.packing import ensure_pack
from lumabri.routine import Routine
from lumabri.settings import Settings
from tests.support.delay import DelayLine
from tests.support.footprint import drop_unmapped
from tests.support.models import GRANITE, LASTING_HOME
from tests.support.swarm import Swarm, free_port, wait_until

PROMPT_TOKENS = 16
ORIGIN_FURTHER_S = 0.06  # This keeps the work on the member, and can only make a check slower.
ENDLESS = {"logit_bias": {0: -100}}  # Granite ends a text with token 0.
SSD_CACHE = 64  # The origin then keeps so many of the 768 experts in RAM.
_DROP_S = 0.25  # This often, what it has let go of leaves the page cache, as with too little RAM.
ROLES = {"span": {"spans": "always"}, "experts": {"spans": "never"}}


class Run(NamedTuple):
    tok_s: float
    member_cpu_s: float
    origin_cpu_s: float
    origin_read_bytes: int
    digest: str


class Bench(ExitStack):
    def __init__(self, *, from_ssd):
        super().__init__()
        own_core, other_core, *_ = cores = sorted(os.sched_getaffinity(0))
        self.callback(os.sched_setaffinity, 0, cores)
        folder = self.enter_context(tempfile.TemporaryDirectory(dir=LASTING_HOME))
        self._swarm = swarm = self.enter_context(Swarm(folder, defaults=True))
        origin_pack = pack = ensure_pack(GRANITE, "q8", LASTING_HOME)
        if from_ssd:  # The member's mapping would keep a shared file in RAM.
            origin_pack = shutil.copytree(pack, swarm.folder / pack.name)
            os.sync()
            files, dropper = list(origin_pack.glob("experts-*")), Routine("page cache")
            dropper.start(lambda: drop_unmapped(files) or _DROP_S)
            self.callback(dropper.stop, wait=True)

        os.sched_setaffinity(0, [other_core])  # A server inherits this.
        cache = ("--cache", SSD_CACHE, "--hold", 768) if from_ssd else ()
        self._origin, self._origin_line = self._serve("--model", origin_pack, *cache)
        os.sched_setaffinity(0, [own_core])
        joining = "--join", self._origin.invitation, "--model", pack, "--stride", "1:0"
        self._member, self._member_line = self._serve(*joining)
        self._home = swarm.new_home()

    def connect(self, role, rtt_s, verify):
        self._member_line.rtt_s, self._origin_line.rtt_s = rtt_s, rtt_s + ORIGIN_FURTHER_S
        settings = Settings(self._home, threads=1, speculate=False, verify=verify)
        model = lumabri.connect(self._origin.invitation, settings=settings, **ROLES[role])
        wait_until(lambda: all(peer.status == "ready" for peer in model.swarm.view().peers))
        return model

    def run(self, model, number, tokens):
        """Each `number` has a prompt of its own, so that no prefix is reused."""
        prompt = range(first := 1000 + PROMPT_TOKENS * number, first + PROMPT_TOKENS)
        before, began = self._usage(), time.perf_counter()
        with model.complete(prompt, max_new=tokens, temperature=1, seed=1, **ENDLESS) as reply:
            reply.read()
        tok_s, summary = tokens / (time.perf_counter() - began), reply.summary()
        assert len(summary.token_ids) == tokens
        assert not (summary.rows_checked and summary.rows_unchecked), "the origin computed"
        assert not summary.expert_bytes_fetched
        spent = (after - was for after, was in zip(self._usage(), before, strict=True))
        return Run(tok_s, *spent, summary.logits_sha256)

    def _serve(self, *flags):
        port = free_port()
        outside = free_port()
        lines = [DelayLine(("127.0.0.1", port + n), port=outside + n) for n in range(3)]
        for line in lines:
            self.enter_context(line)
        flags = *flags, "--port", port, "--advertise", f"127.0.0.1:{outside}"
        return self._swarm.serve(*flags), lines[-1]

    def _usage(self):
        member, origin = (psutil.Process(s.process.pid) for s in (self._member, self._origin))
        cpu_s = (sum(process.cpu_times()[:2]) for process in (member, origin))
        return *cpu_s, origin.io_counters().read_bytes


def measure(bench, role, rtt_s, tokens, rounds):
    with bench.connect(role, rtt_s, 0) as unchecked, bench.connect(role, rtt_s, None) as checked:
        for model in (unchecked, checked):
            bench.run(model, 0, 2)  # This brings the weights into RAM.
        pairs = [
            [bench.run(model, number, tokens) for model in (unchecked, checked)]
            for number in range(1, rounds + 1)
        ]
        assert checked.tally.read().rows_checked == checked.tally.read().rows_sent
    assert all(off.digest == on.digest for off, on in pairs), "the replies differ"
    median = statistics.median
    shares = ((on.origin_cpu_s - off.origin_cpu_s) / on.member_cpu_s for off, on in pairs)
    return (
        f"{median(off.tok_s for off, _ in pairs):.2f}",
        f"{median(on.tok_s for _, on in pairs):.2f}",
        f"{median(on.tok_s / off.tok_s for off, on in pairs):.2f}",
        f"{median(shares):.0%}",
        f"{median(on.origin_read_bytes for _, on in pairs) / tokens / 1e6:.0f}",
    )


@click.command()
@click.option("--tokens", default=192, show_default=True, help="A quarter of it for far experts.")
@click.option("--rounds", default=3, show_default=True, help="Only one for far experts.")
@click.option("--only", type=click.Choice(["in RAM", "on SSD"]), help="The origin's experts.")
def main(tokens, rounds, only):
    columns = ("Unchecked, tok/s", "Checked, tok/s", "Ratio", "Checker's CPU", "MB read a token")
    table = Table("Member runs", "Round trip", "Origin's experts", *columns, box=None)
    cases = {
        "in RAM": [(role, rtt_s) for role in ROLES for rtt_s in (0, 0.03)],
        "on SSD": [(role, 0) for role in ROLES],
    }
    for where in [only] if only else cases:
        with Bench(from_ssd=where == "on SSD") as bench:
            for role, rtt_s in cases[where]:
                size = (tokens // 4, 1) if role == "experts" and rtt_s else (tokens, rounds)
                figures = measure(bench, role, rtt_s, *size)
                table.add_row(role, f"{rtt_s * 1000:.0f} ms", where, *figures)
    console = Console(width=140)
    console.print(f"Granite q8 on {machine.processor()}, one thread in each process", table)


if __name__ == "__main__":
    main()
