"""What distant, slow and frozen executors cost, and what one executor gives four chatters.

Real donors each hold every expert. The chatter uses the default settings, and vouches for
the donors of each case alone, so it samples their results. Cases are interleaved,
and every reply must have the same bits.
"""

import itertools
import logging
import statistics
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import click
from rich.console import Console
from rich.table import Table

from lumabri.engine.packing import ensure_pack
from lumabri.settings import Settings
from tests.support.chatter import Chatter
from tests.support.delay import delay_process
from tests.support.experts_suite import random_call
from tests.support.models import GRANITE, LASTING_HOME
from tests.support.rogue import Rogue
from tests.support.swarm import Swarm, free_port

PROMPT = "Once upon a time"


def decode(chatter, tokens):
    with chatter.model.complete(PROMPT, max_new=tokens, temperature=0) as reply:
        reply.read()
        return reply.summary()


class Bench:
    def __init__(self, stack, pack, threads):
        self.stack, self.threads = stack, threads
        self.swarm = stack.enter_context(Swarm(stack.enter_context(tempfile.TemporaryDirectory())))
        self.origin = self.swarm.serve("--model", pack, "--no-exec")
        self.home = self.swarm.new_home()
        self.flags = ["--join", self.origin.address, "--model", pack, "--hold", 1 << 20]
        self.env = {"LUMABRI_THREADS": threads or ""}

    def donor(self, rtt_s=0.0):
        flags = self.flags
        if rtt_s:
            port = free_port()
            line = self.stack.enter_context(delay_process(("127.0.0.1", port + 2), rtt_s))
            flags = [*flags, "--port", port, "--advertise", f"127.0.0.1:{line - 2}"]
        return self.swarm.serve(*flags, env=self.env)

    def slow_donor(self):
        return Rogue(self.swarm, *self.flags, fault="slow", env=self.env).wait_until_ready()

    def chatter(self, *donors, **settings):
        settings = {
            "threads": self.threads,
            "verify": Settings.verify,
            "split": Settings.split,
        } | settings
        return self.stack.enter_context(
            closing(Chatter(self.origin, self.home, donors, **settings))
        )


def compare(chatters, tokens, rounds):
    """Each chatter's speed, and its ratio to the first's in the same round.

    Short replies in rotating order keep a drift in the machine's speed out of the ratios.
    """
    names, speeds, hashes = list(chatters), defaultdict(list), set()
    for turn in range(rounds):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            reply = decode(chatters[name], tokens)
            speeds[name].append(reply.decode_tok_s)
            hashes.add(reply.logits_sha256)
    assert len(hashes) == 1, "the replies differ"
    for name, each in speeds.items():
        ratio = statistics.median(a / b for a, b in zip(each, speeds[names[0]], strict=True))
        spread = f"{min(each):.1f} to {max(each):.1f}"
        yield name, f"{statistics.median(each):.2f} tok/s", spread, f"{ratio:.2f} x"


def choice_rows(bench, near, far, rounds):
    beside_near = {
        "one near executor": bench.chatter(near),
        "  and one 30 ms away": bench.chatter(near, far),
        "  and one ten times slower": bench.chatter(near, bench.slow_donor()),
    }
    yield from compare(beside_near, tokens=12, rounds=rounds)
    beside_far = {
        "one executor 30 ms away": bench.chatter(far),
        "  and one 2 ms away": bench.chatter(far, bench.donor(0.002)),
    }
    yield from compare(beside_far, tokens=6, rounds=max(1, rounds // 6))


def crowd_rows(bench, near):
    """Each chatter is a process, so that they do not share an interpreter."""
    env = {"LUMABRI_TRUSTED_PEERS": near.key.hex(), "LUMABRI_SPECULATE": 0}
    flags = ("--tracker", bench.origin.address, "--experts", "remote")

    def chat(topic):
        prompt = f"Write a long story about {topic}."
        return bench.swarm.chat(*flags, prompt=prompt, max_new=48, home=bench.home, env=env)

    topics = ["rain", "a fox", "the sea", "a clock"]
    alone = [chat(topic) for topic in topics]
    with ThreadPoolExecutor(len(topics)) as pool:
        together = list(pool.map(chat, topics))
    for one, other in zip(alone, together, strict=True):
        assert one["logits_sha256"] == other["logits_sha256"], "a reply changed in company"
    single = statistics.median(reply["decode_tok_s"] for reply in alone)
    steps = sum(len(reply["token_ids"]) - 1 for reply in together)
    total = steps / max(reply["decode_s"] for reply in together)
    each = [reply["decode_tok_s"] for reply in together]
    yield "one chatter, on one thread", f"{single:.2f} tok/s", "", ""
    spread = f"{min(each):.1f} to {max(each):.1f} each"
    yield "four chatters, in total", f"{total:.2f} tok/s", spread, f"{total / single:.2f} x"


def freeze_rows(bench, near, far):
    """The time of the one call that finds the donor frozen, with the replacement's round trip."""
    for name, hedge_ms, rows in (
        ("a donor freezes", None, 1),
        ("  under a call of 512 rows", None, 512),
        ("  with LUMABRI_HEDGE_MS=50", 50, 1),
    ):
        chatter = bench.chatter(near, far, hedge_ms=hedge_ms)
        experts, call = chatter.swarm.experts, random_call(chatter.pack, rows=rows)
        expected, took_s = experts.start(call)(), []
        near.freeze()
        for _ in range(10):
            began = time.perf_counter()
            assert (experts.start(call)() == expected).all()
            took_s.append(time.perf_counter() - began)
        near.thaw()
        yield name, f"{took_s[0]:.2f} s once", f"then at most {max(took_s[1:]):.2f} s", ""


@click.command()
@click.option("--model", default=GRANITE, show_default=True)
@click.option("--rounds", default=18, show_default=True)
@click.option("--threads", type=int, help="For each process.  [default: all cores]")
def main(model, rounds, threads):
    logging.disable(logging.WARNING)  # first visits, and the failover that we cause
    pack = ensure_pack(model, None, LASTING_HOME)
    table = Table("Case", "Result", "Range", "Ratio", box=None)
    with ExitStack() as stack:
        bench = Bench(stack, pack, threads)
        near, far = bench.donor(), bench.donor(0.03)
        for row in itertools.chain(
            choice_rows(bench, near, far, rounds),
            crowd_rows(bench, near),
            freeze_rows(bench, near, far),
        ):
            table.add_row(*row)
    Console().print(table)


if __name__ == "__main__":
    main()
