"""Granite across a distance: remote experts, spans and llama.cpp RPC, and what speculation adds.

Every executor is a real process behind a delay line. Cases are interleaved, and every reply must
have the bits of the others. The table is made without speculation, and nothing is checked.
"""

import itertools
import json
import os
import signal
import statistics
import subprocess
import tempfile
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from functools import partial

import click
from rich.console import Console
from rich.table import Table

import lumabri
from benchmarks import machine
from lumabri.engine.packing import ensure_pack
from lumabri.settings import Settings
from tests.support import llama_cpp
from tests.support.delay import DelayLine
from tests.support.models import GRANITE, LASTING_HOME
from tests.support.swarm import Swarm, free_port

LINKS = {  # the round trip, and the chatter's uplink in bits a second
    "0": (0, None),
    "2": (0.002, None),
    "30": (0.03, None),
    "100": (0.1, None),
    "30/20": (0.03, 20e6),
}
EXPERTS, ONE, TWO, LLAMA = "Remote experts", "One span", "Two spans", "llama.cpp RPC"

PROSE = "Tell the story of a lighthouse keeper who finds a message in a bottle."
EDIT = '''Rename the variable `t` to `total` in this code. Reply with the whole code only.

```python
def summarise(orders, discount=0.0):
    """Return the number of paid orders, and what they cost after the discount."""
    paid = [order for order in orders if order.status == "paid"]
    t = 0.0
    for order in paid:
        for line in order.lines:
            t += line.price * line.quantity
    if not 0.0 <= discount < 1.0:
        raise ValueError("the discount must be between 0 and 1")
    return len(paid), round(t * (1.0 - discount), 2)
```'''
PROMPTS = {"Editing code": EDIT, "Prose": PROSE}
_SLOW_PROSE_TOKENS = 64  # with remote experts, where each takes most of a second
PLACES = {  # for speculation: a label, and --spans
    "experts": ("Remote experts, 30 ms", "never"),
    "span": ("One span, 30 ms", "always"),
    "local": ("One machine", None),
}


class Bench(ExitStack):
    def __init__(self, threads):
        super().__init__()
        self.threads, self._lines = threads, []
        self._pack = ensure_pack(GRANITE, "q8", LASTING_HOME)
        self._swarm = self.enter_context(Swarm(self.enter_context(tempfile.TemporaryDirectory())))
        self._origin = self._swarm.serve("--model", self._pack, "--no-exec")
        self._home = self._swarm.new_home()

    def line_to(self, port):
        self._lines.append(self.enter_context(DelayLine(("127.0.0.1", port))))
        return self._lines[-1].port

    def set_link(self, name):
        for line in self._lines:
            line.rtt_s, line.up.bits_s = LINKS[name]

    def executor(self, layers):
        port = free_port()
        outside = f"127.0.0.1:{self.line_to(port + 2) - 2}"
        flags = ("--join", self._origin.address, "--model", self._pack, "--layers", layers)
        env = {"LUMABRI_THREADS": self.threads}
        return self._swarm.serve(*flags, "--port", port, "--advertise", outside, env=env)

    def chatter(self, executors, spans, speculate=False):
        trusted = ",".join(executor.key.hex() for executor in executors)
        settings = Settings(
            self._home, threads=self.threads, trusted_peers=trusted, verify=0, speculate=speculate
        )
        address = self._origin.address
        return lumabri.connect(address, experts="remote", spans=spans, settings=settings)

    def local(self, speculate):
        settings = Settings(self._home, threads=self.threads, speculate=speculate)
        return lumabri.load(self._pack, settings=settings)

    @contextmanager
    def llama(self, tokens, runs):
        """Yields a function that times one more reply, with all layers remote.

        The client uploads the model at each start, so one is started, and paused between replies.
        """
        llama_cpp.ensure_built()
        with llama_cpp.rpc_server(self.threads) as port:
            command = [llama_cpp.tool("llama-bench"), "-m", llama_cpp.gguf("Q8_0"), "-ngl", 99]
            command += ["-rpc", f"127.0.0.1:{self.line_to(port)}", "-t", self.threads, "-p", 0]
            command += ["-n", "1" + f",{tokens}" * runs, "-r", 1, "--delay", 1, "-o", "jsonl"]
            with subprocess.Popen(
                list(map(str, command)),
                env=os.environ | llama_cpp.RPC_ENVIRONMENT,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
            ) as client:

                def decode_tok_s():
                    client.send_signal(signal.SIGCONT)
                    result = json.loads(client.stdout.readline())
                    client.send_signal(signal.SIGSTOP)
                    return result["avg_ts"]

                try:
                    decode_tok_s()  # the upload, with no delay
                    yield decode_tok_s
                finally:
                    client.kill()


def summary(reply):
    with reply:
        reply.read()
        return reply.summary()


def ask(model, question, tokens):
    messages = [{"role": "user", "content": question}]
    return summary(model.chat(messages, max_new=tokens, temperature=0, date="2026-01-01"))


def distance_tables(bench, whole, links, tokens, rounds):
    halves = [bench.executor("0-11"), bench.executor("12-23")]
    kinds = {EXPERTS: ([whole], "never"), ONE: ([whole], "always"), TWO: (halves, "always")}
    models = {name: bench.enter_context(bench.chatter(*kind)) for name, kind in kinds.items()}
    # 30 ms stands for the Internet, so that is the link to repeat.
    runs = [link for link in links for _ in range(rounds if link == "30" else 1)]
    decode, prefill, choice, hashes = defaultdict(list), {}, {}, defaultdict(set)
    for model in models.values():
        summary(model.complete(range(1000, 1064), max_new=1))  # brings the weights into RAM
    with bench.llama(tokens, len(runs)) as llama_tok_s:
        for number, link in enumerate(runs):
            bench.set_link(link)
            for name, model in models.items():
                count = 4 if name == EXPERTS and LINKS[link][0] > 0.01 else tokens + 1
                reply = summary(model.complete("Once upon a time", max_new=count, temperature=0))
                decode[link, name].append(reply.decode_tok_s)
                hashes[count].add(reply.logits_sha256)
            decode[link, LLAMA].append(llama_tok_s())
            if link not in choice:
                with bench.chatter([whole], "auto") as model:
                    choice[link] = "the span" if model.swarm.layers.route[0].remote else "experts"
                for name, model in models.items():
                    first = 2000 + 256 * number  # so that no prefix is reused
                    reply = summary(model.complete(range(first, first + 256), max_new=1))
                    prefill[link, name] = reply.prefill_tok_s
                    hashes[link].add(reply.logits_sha256)
    assert all(len(found) == 1 for found in hashes.values()), "the replies differ"

    speed = {case: statistics.median(each) for case, each in decode.items()}
    ratios = {"One / experts": (ONE, EXPERTS), "Two / experts": (TWO, EXPERTS)}
    ratios["One / llama.cpp"] = (ONE, LLAMA)
    decoding = Table("Link", *kinds, LLAMA, *ratios, "Auto takes", title="Decode, tok/s", box=None)
    reading = Table("Link", *kinds, title="Prefill of 256 tokens, tok/s", box=None)
    for link in links:
        rtt_s, up_bits_s = LINKS[link]
        label = f"{rtt_s * 1000:.0f} ms" + (f", {up_bits_s / 1e6:.0f} Mbit/s" if up_bits_s else "")
        speeds = (f"{speed[link, name]:.2f}" for name in (*kinds, LLAMA))
        gains = (f"{speed[link, a] / speed[link, b]:.2f} x" for a, b in ratios.values())
        decoding.add_row(label, *speeds, *gains, choice[link])
        reading.add_row(label, *(f"{prefill[link, name]:.0f}" for name in kinds))
    return decoding, reading


def speculation_table(bench, whole, places, tokens):
    columns = ("Tokens", "Off, tok/s", "On, tok/s", "Gain", "Round trips", "Rows sent")
    table = Table("Where", "Prompt", *columns, title="Speculation", box=None)
    for place, (name, question) in itertools.product(places, PROMPTS.items()):
        label, spans = PLACES[place]
        opener = partial(bench.chatter, [whole], spans) if spans else bench.local
        slow = place == "experts"
        count = min(tokens, _SLOW_PROSE_TOKENS) if slow and question == PROSE else tokens
        with opener(speculate=False) as plain, opener(speculate=True) as drafting:
            bench.set_link("0")
            for model in (plain, drafting):
                ask(model, question, 1)  # the prompt is then reused, and adds no rows to the counts
            # Without drafts every token takes as long, so a slow reply is counted at 0 ms, and
            # only a few of its tokens are timed.
            bench.set_link("0" if slow else "30")
            off = ask(plain, question, count)
            bench.set_link("30")
            off_tok_s = (ask(plain, question, 6) if slow else off).decode_tok_s
            on = ask(drafting, question, count)
        assert on.logits_sha256 == off.logits_sha256, "speculation changed the reply"
        table.add_row(
            label,
            name,
            str(len(on.token_ids)),
            f"{off_tok_s:.2f}",
            f"{on.decode_tok_s:.2f}",
            f"{on.decode_tok_s / off_tok_s:.2f} x",
            f"{off.round_trips} to {on.round_trips}" if spans else "",
            f"{on.rows_sent / off.rows_sent - 1:+.1%}" if spans else "",
        )
    return table


@click.command()
@click.option("--part", type=click.Choice(["table", "speculation"]), help="[default: both]")
@click.option(
    "--link",
    "links",
    type=click.Choice(list(LINKS)),
    multiple=True,
    help="Milliseconds, and Mbit/s up. Repeatable.  [default: all]",
)
@click.option(
    "--place",
    "places",
    type=click.Choice(list(PLACES)),
    multiple=True,
    help="Where to speculate. Repeatable.  [default: all]",
)
@click.option("--tokens", default=24, show_default=True, help="Of each reply in the table.")
@click.option("--drafted-tokens", default=160, show_default=True, help="At most, with speculation.")
@click.option("--rounds", default=5, show_default=True, help="At 30 ms.")
@click.option("--threads", default=len(os.sched_getaffinity(0)), help="For each process.")
def main(part, links, places, tokens, drafted_tokens, rounds, threads):
    console = Console(width=140)
    console.print(f"Granite q8 on {machine.processor()}, {threads} threads in each process")
    with Bench(threads) as bench:
        whole = bench.executor("0-23")
        if part != "speculation":
            console.print(*distance_tables(bench, whole, links or list(LINKS), tokens, rounds))
        if part != "table":
            console.print(speculation_table(bench, whole, places or PLACES, drafted_tokens))


if __name__ == "__main__":
    main()
