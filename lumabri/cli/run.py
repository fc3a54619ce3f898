"""`lumabri run`: any program, on a model that is not on this disk."""

import sys
from pathlib import Path

import click

from lumabri.cli.shared.options import pubkey_option
from lumabri.cli.shared.progress import show_progress
from lumabri.errors import BadInput
from lumabri.mount.command import run_command
from lumabri.mount.mount import mount_model
from lumabri.settings import Settings
from lumabri.telemetry import Tally, no_progress


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--tracker", metavar="H:P", help="The swarm: an address or an invitation.")
@click.option("--model", metavar="NAME", help="Which of the swarm's models.")
@pubkey_option
@click.option(
    "--vroot",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="DIR",
    help="Where the model's files appear.  [default: a folder in ~/.lumabri/mounts]",
)
@click.option(
    "--fetch-all",
    is_flag=True,
    help="Fetch the whole model first, for static binaries and others that go around libc.",
)
@click.option("--stats", is_flag=True, help="Afterwards, say how much was fetched.")
@click.argument("arguments", metavar="-- COMMAND...", nargs=-1, required=True)
def command(
    tracker: str | None,
    model: str | None,
    pubkey: str | None,
    vroot: Path | None,
    fetch_all: bool,
    stats: bool,
    arguments: tuple[str, ...],
) -> None:
    """Run a program that reads a swarm's model as local files.

    The files are in the folder $LUMABRI_VROOT. Only what the program touches is fetched.
    """
    settings = Settings.load(tracker=tracker, model=model, pubkey=pubkey, vroot=vroot)
    if settings.tracker is None:
        raise BadInput("no swarm was named; give --tracker H:P")
    tally = Tally()
    with (
        show_progress() as bars,
        # Once the command runs, the terminal is its own.
        mount_model(
            settings, tally, bars if fetch_all else no_progress, fetch_all=fetch_all
        ) as mount,
    ):
        status = run_command(arguments, mount.environment)
    if stats:
        size_bytes = mount.mirror.manifest.size_bytes
        click.echo(f"fetched {tally.read().bytes_fetched} of {size_bytes} bytes", err=True)
    sys.exit(status)
