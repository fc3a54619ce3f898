"""Granite's decode speed in this checkout against a release: locally, on experts and on spans.

RELEASE is a clone of the release in which `make build` has run. Each side has its own origin and
chatter, as real processes with default settings but for speculation, which is off. They answer in
turn, so that a busy neighbour slows both, and every reply must have the bits of the others.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import click

from benchmarks import machine
from lumabri.engine.packing import ensure_pack
from tests.support.manual import REPOSITORY
from tests.support.models import GRANITE, LASTING_HOME
from tests.support.swarm import Swarm, environment, python_of

# How a chatter opens the model, given the pack and the origin's invitation.
PLACES = {
    "local": "lumabri.load(sys.argv[1])",
    "experts": "lumabri.connect(sys.argv[2], experts='remote', spans='never')",
    "spans": "lumabri.connect(sys.argv[2], experts='remote', spans='always')",
}

# It uses only the documented interface, so it runs in any release. Each line asks for a reply.
CHATTER = """
import dataclasses, json, sys, lumabri
with {open} as model:
    for line in sys.stdin:
        options = dict(max_new=int(line), temperature=1.5, seed=1, logit_bias={{0: -100}})
        with model.complete("Once upon a time", **options) as reply:
            reply.read()
            print(json.dumps(dataclasses.asdict(reply.summary())), flush=True)
"""


class Side:
    """One checkout, with an origin that runs every expert and layer."""

    def __init__(self, stack, python, pack, threads, env=None):
        self._python, self._pack = python, pack
        self._env = {"LUMABRI_THREADS": threads, "LUMABRI_SPECULATE": 0, **(env or {})}
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        swarm = stack.enter_context(Swarm(folder, defaults=True, python=python))
        self._origin = swarm.serve("--model", pack, env=self._env)
        self._home = swarm.new_home()

    @contextmanager
    def chatter(self, place):
        """Yields a function from a number of tokens to the summary of such a reply."""
        invitation = self._origin.invitation
        with subprocess.Popen(
            [*self._python, "-c", CHATTER.format(open=PLACES[place]), self._pack, invitation],
            env=environment(self._home, self._env, defaults=True),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        ) as process:

            def reply(tokens):
                print(tokens, file=process.stdin, flush=True)
                answer = process.stdout.readline()
                if not answer:
                    raise click.ClickException(f"the chatter failed: {' '.join(self._python)}")
                return json.loads(answer)

            yield reply


def compare(ours, theirs, place, tokens, rounds):
    """One row of the table."""
    with ours.chatter(place) as our_reply, theirs.chatter(place) as their_reply:
        replies = {our_reply: [], their_reply: []}
        for reply in replies:
            reply(tokens)  # brings the weights into RAM
        for number in range(rounds):
            for reply in reversed(replies) if number % 2 else replies:
                replies[reply].append(reply(tokens))
    summaries = replies[our_reply] + replies[their_reply]
    if len({summary["logits_sha256"] for summary in summaries}) != 1:
        raise click.ClickException(f"the replies differ: {place}")
    speeds = [[summary["decode_tok_s"] for summary in side] for side in replies.values()]
    ratios = [our / their for our, their in zip(*speeds, strict=True)]
    low, middle, high = statistics.quantiles(ratios, method="inclusive")
    trips = (f"{side[-1]['round_trips'] / tokens:.1f}" for side in replies.values())
    cells = [place, *(f"{statistics.median(side):.1f}" for side in speeds)]
    cells += [f"{middle:.3f}× ({low:.2f}–{high:.2f})", " and ".join(trips)]
    return f"| {' | '.join(cells)} |"


@click.command(help=__doc__)
@click.argument("release", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option(
    "--place",
    "places",
    type=click.Choice(list(PLACES)),
    multiple=True,
    help="Repeatable.  [default: all]",
)
@click.option("--tokens", type=click.IntRange(2), default=48, show_default=True, help="A reply.")
@click.option("--rounds", type=click.IntRange(2), default=21, show_default=True)
@click.option("--threads", default=len(os.sched_getaffinity(0)), help="For each process.")
def main(release, places, tokens, rounds, threads):
    pythons = ("env", "-C", str(REPOSITORY), sys.executable), python_of(release)
    pack = ensure_pack(GRANITE, "q8", LASTING_HOME)
    with ExitStack() as stack:
        ours, theirs = (Side(stack, python, pack, threads) for python in pythons)
        click.echo(f"Granite q8 on {machine.processor()}, {threads} threads in each process\n")
        click.echo("| Where | Here, tok/s | Release | Ratio, and its quartiles | Trips a token |")
        click.echo("|---|--:|--:|--:|--:|")
        for place in places or PLACES:
            click.echo(compare(ours, theirs, place, tokens, rounds))


if __name__ == "__main__":
    main()
