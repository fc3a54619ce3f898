"""What a call to a peer's experts costs beyond the arithmetic, in this checkout and in a release.

RELEASE is a clone of the release in which `make build` has run. On each side a chatter and an
origin have a core and a thread each, and talk over TLS on loopback. Granite answers locally and
with remote experts in turn. The overhead is the difference in time, divided by the number of calls.
"""

import os
import statistics
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import click
import psutil

from benchmarks import machine
from benchmarks.against_release import Side
from lumabri.engine.packing import ensure_pack
from tests.support.manual import REPOSITORY
from tests.support.models import GRANITE, LASTING_HOME
from tests.support.swarm import python_of


class Cost(NamedTuple):
    """Of one call."""

    overhead_us: float
    in_transit_us: float  # In this part the chatter waits, and the peer does not compute.
    size_bytes: float  # This is all that crosses loopback, in both directions.


def measure(local_reply, remote_reply, tokens):
    local, before_bytes = local_reply(tokens), loopback_bytes()
    remote = remote_reply(tokens)
    if remote["logits_sha256"] != local["logits_sha256"]:
        raise click.ClickException("the replies differ")
    calls = remote["round_trips"]
    extra_token_s = 1 / remote["decode_tok_s"] - 1 / local["decode_tok_s"]
    in_transit_s = remote["round_trip_s"] + remote["transfer_s"] + remote["peer_queue_s"]
    return Cost(
        1e6 * extra_token_s * tokens / calls,
        1e6 * in_transit_s / calls,
        (loopback_bytes() - before_bytes) / calls,
    )


def loopback_bytes():
    return psutil.net_io_counters(pernic=True)["lo"].bytes_sent


def start(stack, python, pack, cores):
    """A side's two chatters. Processes inherit their core from this one."""
    os.sched_setaffinity(0, {cores[0]})
    side = Side(stack, python, pack, threads=1, env={"LUMABRI_SPLIT": "never"})
    os.sched_setaffinity(0, {cores[-1]})
    return [stack.enter_context(side.chatter(place)) for place in ("local", "experts")]


@click.command(help=__doc__)
@click.argument("release", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--tokens", type=click.IntRange(2), default=16, show_default=True, help="A reply.")
@click.option("--rounds", type=click.IntRange(2), default=15, show_default=True)
def main(release, tokens, rounds):
    pythons = {
        "Here": ("env", "-C", str(REPOSITORY), sys.executable),
        "Release": python_of(release),
    }
    pack, cores = ensure_pack(GRANITE, "q8", LASTING_HOME), sorted(os.sched_getaffinity(0))
    with ExitStack() as stack:
        sides = {name: start(stack, python, pack, cores) for name, python in pythons.items()}
        costs = {name: [] for name in sides}
        for chatters in sides.values():
            measure(*chatters, tokens)  # brings the weights into RAM
        for number in range(rounds):
            for name in reversed(sides) if number % 2 else sides:
                costs[name].append(measure(*sides[name], tokens))
    click.echo(f"Granite q8 on {machine.processor()}: medians, with quartiles\n")
    click.echo("| A call | Overhead, µs | Of which in transit | Bytes |")
    click.echo("|---|--:|--:|--:|")
    for name, measured in costs.items():
        quartiles = (statistics.quantiles(column) for column in zip(*measured, strict=True))
        cells = (f"{middle:,.0f} ({low:,.0f}–{high:,.0f})" for low, middle, high in quartiles)
        click.echo(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
