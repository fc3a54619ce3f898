"""`expert_node`: a compute donor, under the name and flags that the C Lumabri gave it."""

from dataclasses import asdict, replace

import click

from lumabri.cli import serve
from lumabri.cli.shared.holding import holding_options, upload_option
from lumabri.cli.shared.options import (
    device_option,
    listen_option,
    metrics_option,
    pubkey_option,
    quant_option,
)
from lumabri.errors import BadInput
from lumabri.peer.compute.budget import HoldOptions
from lumabri.rpc.address import Address
from lumabri.settings import Settings
from lumabri.tracker.holdings import Service

_LOWEST_PORT = Service.EXECUTOR + 1
_PORT = click.IntRange(_LOWEST_PORT, 65535)


@click.command()
@click.option("--tracker", metavar="TRACKERS", help="Addresses or invitations, or @FILE of them.")
@click.option("--model-name", metavar="NAME", help="The model's name in the swarm.")
@click.option("--model", metavar="DIR", help="A copy of the model, to read instead of fetching.")
@quant_option
@pubkey_option
@holding_options
@upload_option
@device_option
@click.option("--port", type=_PORT, metavar="P", help="Serve experts here.  [default: a free port]")
@listen_option
@click.option("--advertise", metavar="HOST[:P]", help="This port, as others reach it.")
@metrics_option
def command(
    tracker: str | None,
    holding: HoldOptions,
    port: int | None,
    advertise: str | None,
    **flags: object,
) -> None:
    """Lend RAM and cores to a swarm. Without other flags, as much as is spare.

    It is `lumabri-server --join`, except that a port here is the executor's own.
    """
    if not tracker and not Settings.load().tracker:
        raise BadInput("a donor needs a swarm; give its address or invitation with --tracker")
    if advertise and (outside := Address.parse(advertise, 0)).port:
        if outside.port < _LOWEST_PORT:
            raise BadInput(f"--advertise has too low a port; use one from {_LOWEST_PORT}")
        port = port or outside.port
        advertise = str(outside._replace(port=outside.port - Service.EXECUTOR))
    click.get_current_context().invoke(
        serve.command,
        join=tracker or "",
        port=port - Service.EXECUTOR if port else 0,
        advertise=advertise,
        **asdict(holding or replace(holding, hold="auto")),
        **flags,
    )
