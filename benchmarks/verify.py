"""How much quicker a receipt is checked than its reply was made, on real Granite.

Each round makes a sampled reply to a new question, with the default settings, and then verifies it.
"Reply" runs from the prompt to the last token, and "verify" from the receipt to the verdict.
The last row times whole commands, so that starting and opening the model count on both sides.
"""

import argparse
import json
import logging
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import lumabri
from benchmarks import machine
from lumabri import kernels
from lumabri.engine.model import Model
from lumabri.engine.packing import ensure_pack
from lumabri.settings import Settings
from tests.support.models import GRANITE, LASTING_HOME
from tests.support.swarm import LUMABRI, Swarm, environment

SUBJECTS = ("lighthouse keeper", "beekeeper", "night train", "mapmaker", "ferry", "clockmaker")


def question(turn: int) -> str:
    return f"Write a long story about a {SUBJECTS[turn % len(SUBJECTS)]}."


def in_process(model: Model, tokens: int, turn: int) -> tuple[int, float, float]:
    """The tokens of a reply, the seconds that it took, and the seconds that verifying it took."""
    started = time.perf_counter()
    messages = [{"role": "user", "content": question(turn)}]
    # A key of its own makes the reply read its whole prompt, as the check must.
    reply = model.chat(messages, seed=turn, max_new=tokens, cache_key=str(turn))
    reply.read()
    replied = time.perf_counter()
    verdict = model.verify(reply.receipt())
    assert verdict.verified, verdict.problems
    return verdict.tokens, replied - started, time.perf_counter() - replied


def as_commands(pack: Path, threads: int, tokens: int, turn: int) -> tuple[int, float, float]:
    def run(*words: object, stdin: bytes = b"") -> bytes:
        command = [*LUMABRI, *map(str, words), "--local", str(pack), "--json"]
        env = environment(LASTING_HOME, {"LUMABRI_THREADS": threads})
        return subprocess.run(command, input=stdin, env=env, capture_output=True, check=True).stdout

    started = time.perf_counter()
    receipt = run("chat", "--prompt", question(turn), "--seed", turn, "--max-new", tokens)
    replied = time.perf_counter()
    verdict = json.loads(run("verify", "-", stdin=receipt))
    return verdict["tokens"], replied - started, time.perf_counter() - replied


def print_row(name: str, measure: Callable[[int], tuple[int, float, float]], rounds: int) -> None:
    measure(rounds)  # This brings the weights into RAM.
    results = [measure(turn) for turn in range(rounds)]
    tokens, reply_s, verify_s = map(statistics.median, zip(*results, strict=True))
    ratio = statistics.median(made_s / checked_s for _, made_s, checked_s in results)
    print(f"| {name} | {tokens:.0f} | {reply_s:.2f} | {verify_s:.2f} | {ratio:.1f}× |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tokens", type=int, default=400, help="the most in a reply")
    parser.add_argument("--threads", type=int, default=kernels.describe().threads)
    options = parser.parse_args()
    logging.disable(logging.WARNING)  # The notices of a first visit would break the table.
    pack, rounds = ensure_pack(GRANITE, "q8", LASTING_HOME), options.rounds

    print("| Where | Tokens | Reply, s | Verify, s | Ratio |")
    print("|---|--:|--:|--:|--:|")
    with lumabri.load(pack, settings=Settings(LASTING_HOME, threads=options.threads)) as model:
        print_row("One machine", partial(in_process, model, options.tokens), rounds)
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        swarm = stack.enter_context(Swarm(folder, defaults=True))
        origin = swarm.serve("--model", pack, env={"LUMABRI_THREADS": options.threads})
        settings = Settings(swarm.new_home(), threads=options.threads)
        with lumabri.connect(origin.invitation, experts="remote", settings=settings) as model:
            print_row("Experts on a peer", partial(in_process, model, options.tokens), rounds)
    commands = partial(as_commands, pack, options.threads, options.tokens)
    print_row("One machine, whole commands", commands, rounds)
    print(f"\n{machine.processor()}, {kernels.describe().isa}, {options.threads} threads")


if __name__ == "__main__":
    main()
