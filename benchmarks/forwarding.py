"""Granite on four distant holders, against a release: forwarding, drafts and conversations.

RELEASE is a clone of the release in which `make build` has run. Each side has its own origin,
holders and chatter, as real processes, with a delay line before each holder. The sides answer in
turn, and every reply must have the bits of a local run. The release checks nothing. For the checked
column the holders are plain members, and the chatter repeats their work from its own disk.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import NamedTuple

import click
import psutil

import lumabri
from benchmarks import machine
from benchmarks.distance import PROSE
from lumabri.engine.packing import ensure_pack
from lumabri.settings import Settings
from tests.support.delay import DelayLine
from tests.support.manual import REPOSITORY
from tests.support.models import GRANITE, LASTING_HOME
from tests.support.swarm import Swarm, environment, free_port, python_of

LAYERS = ("0-5", "6-11", "12-17", "18-23")
LINKS = {"30 ms": (0.03, None), "100 ms": (0.1, None), "LAN, 30 ms away": (0.03, 0.0003)}
SAMPLING = {"temperature": 0.7, "seed": 1, "logit_bias": {0: -100}}  # The bias is against ending.
STEADY_TOKENS = 24  # With no draft every token takes as long, so a few will do.
SCRIPTED_GUESS_S = 0.003  # This is what a head of one layer, and the output matrix, might take.


class Case(NamedTuple):
    link: str
    draft: str | float | None = None  # A number is how often a scripted draft is right.
    conversations: int = 1

    def __str__(self):
        draft = f"a {self.draft:.0%} draft" if isinstance(self.draft, float) else "a `q4` draft"
        what = draft if self.draft else "no draft"
        many = f"{self.conversations} conversations in total"
        return f"{self.link}, {many if self.conversations > 1 else what}"


TARGETS = [Case("30 ms"), Case("30 ms", "q4"), Case("30 ms", None, 8), Case("100 ms", "q4")]
TARGETS += [Case("LAN, 30 ms away")]
SCRIPTED = [Case(link, chance) for link in ("30 ms", "100 ms") for chance in (0.5, 0.65, 0.8)]

# Each line asks for replies. The release is asked for no draft, so it meets only documented names.
CHATTER = """
import dataclasses, json, sys, time, lumabri
from concurrent.futures import ThreadPoolExecutor

def reply(prompt):
    with model.complete(prompt, max_new=ask["tokens"], **{sampling}) as reply:
        reply.read()
        return dataclasses.asdict(reply.summary())

with lumabri.connect(sys.argv[1], experts="remote", spans="always") as model:
    real_draft = getattr(model._generator, "draft_source", None)
    for ask in map(json.loads, sys.stdin):
        model._generator.draft_source = real_draft if ask["draft"] == "q4" else None
        if isinstance(ask["draft"], float):
            from tests.support.drafts import ScriptedDrafts
            model._generator.draft_source = ScriptedDrafts([ask["text"]], ask["draft"], {guess_s})
        began = time.perf_counter()
        replies = list(ThreadPoolExecutor(8).map(reply, ask["prompts"]))
        print(json.dumps([time.perf_counter() - began, replies]), flush=True)
""".format(sampling=SAMPLING, guess_s=SCRIPTED_GUESS_S)  # noqa: UP032


class Side:
    """One checkout's swarm."""

    def __init__(self, stack, python, pack, threads):
        self._python, self._env, self._lines = python, {"LUMABRI_THREADS": threads}, []
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        self.swarm = stack.enter_context(Swarm(folder, defaults=True, python=python))
        self.invitation = self.swarm.serve("--model", pack, "--no-exec").invitation
        self.home, self._holders = self.swarm.new_home(), []
        for layers in LAYERS:
            port = free_port()
            self._lines.append(line := stack.enter_context(DelayLine(("127.0.0.1", port + 2))))
            flags = "--join", self.invitation, "--model", pack, "--layers", layers, "--port", port
            outside = "--advertise", f"127.0.0.1:{line.port - 2}"
            self._holders.append(self.swarm.serve(*flags, *outside, env=self._env))
        for line in self._lines:
            line.near = [holder.process.pid for holder in self._holders]

    @contextmanager
    def chatter(self, link, *, checked=False, draft="auto"):
        """Yields a function from a request to its seconds, summaries, and processor seconds."""
        for line in self._lines:
            line.rtt_s, line.near_rtt_s = LINKS[link]
        vouched = ",".join(holder.key.hex() for holder in self._holders)
        env = {} if checked else {"LUMABRI_TRUSTED_PEERS": vouched, "LUMABRI_VERIFY": 0}
        env |= {} if draft == "auto" else {"LUMABRI_DRAFT": draft}
        with subprocess.Popen(
            [*self._python, "-c", CHATTER, self.invitation],
            env=environment(self.home, self._env | env, defaults=True),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        ) as process:
            pids = [process.pid, *(holder.process.pid for holder in self._holders)]

            def busy_s():
                return sum(sum(psutil.Process(pid).cpu_times()[:2]) for pid in pids)

            def ask(request):
                before_s = busy_s()
                print(json.dumps(request), file=process.stdin, flush=True)
                if not (answer := process.stdout.readline()):
                    raise click.ClickException(f"the chatter failed: {' '.join(self._python)}")
                return *json.loads(answer), busy_s() - before_s

            yield ask


class Result(NamedTuple):
    tok_s: float
    cores: float  # So many were busy on average, in the chatter and the holders together.
    guesses: int
    accepted: int


class Judge:
    """Asks a chatter for a case's replies, and compares them with a local run's."""

    def __init__(self, model, tokens):
        self._model, self._tokens = model, tokens
        self._story = model.prompt_ids([{"role": "user", "content": PROSE}], date="2026-01-01")

    def run(self, ask, case, tokens=None):
        tokens = tokens or (self._tokens if case.draft else STEADY_TOKENS)
        prompts = [[1000 + n] for n in range(case.conversations)]
        prompts = prompts if case.conversations > 1 else [self._story]
        local = [self._local(tuple(prompt), tokens) for prompt in prompts]
        text = prompts[0] + local[0].token_ids
        spent_s, replies, busy_s = ask(
            dict(prompts=prompts, tokens=tokens, draft=case.draft, text=text)
        )
        if [each["logits_sha256"] for each in replies] != [each.logits_sha256 for each in local]:
            raise click.ClickException(f"the replies differ: {case}")
        first = replies[0]
        tok_s = first["decode_tok_s"] if len(replies) == 1 else len(replies) * tokens / spent_s
        return Result(tok_s, busy_s / spent_s, first.get("guesses"), first.get("guesses_accepted"))

    @cache  # noqa: B019
    def _local(self, prompt, tokens):
        with self._model.complete(prompt, max_new=tokens, **SAMPLING) as reply:
            reply.read()
            return reply.summary()


def measure(judge, chatters, cases, rounds):
    """For each case, its row of the table. The cases share a link."""
    results = defaultdict(list)
    for side, ask in chatters.items():  # The prompt is read, and the holders meet.
        judge.run(ask, Case(cases[0].link, None if side == "release" else "q4"), STEADY_TOKENS)
    for _ in range(rounds):
        for plain in dict.fromkeys(case._replace(draft=None) for case in cases):
            results[plain, "release"].append(judge.run(chatters["release"], plain))
        for case in cases:
            for side in list(chatters)[1:]:
                results[case, side].append(judge.run(chatters[side], case))

    def median(case, side, field="tok_s"):
        return statistics.median(getattr(result, field) for result in results[case, side])

    for case in cases:
        theirs, ours = median(case._replace(draft=None), "release"), median(case, "unchecked")
        checked = f"{median(case, 'checked') / theirs:.2f}×" if "checked" in chatters else ""
        guessed = " of ".join(
            f"{median(case, 'unchecked', f):.0f}" for f in ("accepted", "guesses")
        )
        cells = case, f"{theirs:.1f}", f"{ours:.1f}", f"{ours / theirs:.2f}×", checked
        cells += guessed if case.draft else "", f"{median(case, 'unchecked', 'cores'):.1f}"
        yield f"| {' | '.join(map(str, cells))} |"


@click.command(help=__doc__)
@click.argument("release", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--link", "links", type=click.Choice(list(LINKS)), multiple=True, help="Repeatable.")
@click.option("--scripted/--no-scripted", default=True, help="Drafts that are right less often.")
@click.option("--checked/--no-checked", default=True, help="Each case with default checking too.")
@click.option("--tokens", default=128, show_default=True, help="Of a reply with a draft.")
@click.option("--rounds", default=3, show_default=True)
@click.option("--threads", default=len(os.sched_getaffinity(0)), help="For each process.")
def main(release, links, scripted, checked, tokens, rounds, threads):
    pythons = ("env", "-C", str(REPOSITORY), sys.executable), python_of(release)
    pack, draft = (ensure_pack(GRANITE, quant, LASTING_HOME) for quant in ("q8", "q4"))
    with ExitStack() as stack:
        ours, theirs = (Side(stack, python, pack, threads) for python in pythons)
        local = stack.enter_context(lumabri.load(pack, settings=Settings(LASTING_HOME)))
        if checked:
            ours.swarm.run("pull", "--tracker", ours.invitation, home=ours.home).check_returncode()
        click.echo(f"Granite q8 on {machine.processor()}, {threads} threads in each process\n")
        click.echo(
            "| Case | Release, tok/s | Here | Ratio | Checked | Guesses right | Busy cores |"
        )
        click.echo("|---|--:|--:|--:|--:|--:|--:|")
        judge = Judge(local, tokens)
        for link in links or LINKS:
            with ExitStack() as open_chatters:
                sides = {
                    "release": theirs.chatter(link),
                    "unchecked": ours.chatter(link, draft=draft),
                }
                if checked:
                    sides["checked"] = ours.chatter(link, checked=True, draft=draft)
                chatters = {name: open_chatters.enter_context(each) for name, each in sides.items()}
                cases = [case for case in TARGETS + SCRIPTED * scripted if case.link == link]
                for row in measure(judge, chatters, cases, rounds):
                    click.echo(row)


if __name__ == "__main__":
    main()
