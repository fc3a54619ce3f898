"""`lumabri invite`: the line to send to a friend."""

from dataclasses import replace

import click

from lumabri.errors import BadInput
from lumabri.rpc.address import Address
from lumabri.rpc.credentials import invitation_path
from lumabri.rpc.invitation import parse_trackers
from lumabri.settings import Settings


@click.command()
@click.option("--advertise", metavar="HOST[:PORT]", help="Where the friend reaches the tracker.")
def command(advertise: str | None) -> None:
    """Print the invitation to the swarm that this machine serves.

    It has the tracker's address and key, the operator's key, and a private swarm's token.
    """
    if not (path := invitation_path(Settings.load())).exists():
        raise BadInput(
            f"there is no {path} yet; start lumabri-server first, with the same LUMABRI_HOME"
        )
    first, *others = parse_trackers(f"@{path}")
    if advertise:
        first = replace(first, address=Address.parse(advertise, first.address.port))
    click.echo(",".join(invitation.line() for invitation in (first, *others)))
