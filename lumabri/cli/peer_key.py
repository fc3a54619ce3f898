"""`lumabri peer-key`: this machine's public identity."""

import click

from lumabri.cli.shared.own_swarm import swarm_settings
from lumabri.errors import BadInput
from lumabri.rpc.access import token_proof
from lumabri.rpc.credentials import accept_invitations
from lumabri.rpc.tls import authority_pem
from lumabri.settings import Settings
from lumabri.trust.identity import load_identity
from lumabri.trust.keys import parse_public


@click.command()
@click.argument("key", required=False)
@click.option("--pem", is_flag=True, help="Print it as a certificate, for grpcurl's -cacert.")
@click.option("--proof", is_flag=True, help="Print the proof of the token that it asks for.")
def command(key: str | None, pem: bool, proof: bool) -> None:
    """Print this machine's peer key, making one if there is none.

    With KEY, --pem and --proof are for that peer instead.
    """
    if pem and proof:
        raise BadInput("--pem and --proof print different things; ask for one at a time")
    settings = Settings.load()
    public = parse_public(key, "KEY") if key else load_identity(settings).public
    if pem:
        click.echo(authority_pem(public), nl=False)
    elif not proof:
        click.echo(public.hex())
    else:
        click.echo(token_proof(_with_token(settings), public))


def _with_token(settings: Settings) -> Settings:
    if not settings.token:
        settings = swarm_settings(None)
        settings = accept_invitations(settings) if settings.tracker else settings
    if not settings.token:
        raise BadInput("there is no token to prove; put the invitation in LUMABRI_TRACKER")
    return settings
