"""`lumabri invite`: the line to send to a friend, or a code for the machines nearby."""

import sys
from dataclasses import replace

import click

from lumabri.cli.shared.service import stop_on_signals
from lumabri.errors import BadInput
from lumabri.limits import MAX_CODE_MINUTES
from lumabri.rpc.address import Address
from lumabri.rpc.credentials import invitation_path
from lumabri.rpc.invitation import parse_trackers
from lumabri.settings import Settings


@click.command()
@click.option("--advertise", metavar="HOST[:PORT]", help="Where the friend reaches the tracker.")
@click.option("--code", is_flag=True, help="Show a short code for machines on this network.")
@click.option(
    "--minutes",
    type=click.FloatRange(0, MAX_CODE_MINUTES, min_open=True),
    metavar="N",
    help="How long the code is good.  [default: 10]",
)
@click.option(
    "--port",
    type=click.IntRange(1, 65535),
    metavar="P",
    help="Take the code on this port.  [default: a free one]",
)
def command(advertise: str | None, code: bool, minutes: float | None, port: int | None) -> None:
    """Print the invitation to the swarm that this machine serves.

    It has the tracker's address and key, the operator's key, and a private swarm's token.
    With --code, hand it to each machine that types the code, until that expires or Ctrl-C.
    """
    if (minutes or port) and not code:
        raise BadInput("--minutes and --port are for a code; add --code")
    if minutes and not minutes > 0:  # A range lets `nan` through, and that would never expire.
        raise BadInput(f"--minutes is {minutes}; give a number up to {MAX_CODE_MINUTES}")
    if not (path := invitation_path(settings := Settings.load())).exists():
        raise BadInput(
            f"there is no {path} yet; start lumabri-server first, with the same LUMABRI_HOME"
        )
    first, *others = parse_trackers(f"@{path}")
    if advertise:
        first = replace(first, address=Address.parse(advertise, first.address.port))
    if not code:
        click.echo(",".join(invitation.line() for invitation in (first, *others)))
        return

    from lumabri.cli.shared.showing import DEFAULT_MINUTES, ShownCode

    stop_on_signals()
    minutes = minutes or DEFAULT_MINUTES
    with ShownCode(settings, (first, *others), click.echo, minutes, port or 0) as shown:
        click.echo(f"{shown.instructions}\n")
        shown.wait()
    sys.exit(1 if shown.code.is_withdrawn else 0)
