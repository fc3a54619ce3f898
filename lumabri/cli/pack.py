"""`lumabri pack`"""

from pathlib import Path

import click

from lumabri import kernels
from lumabri.cli.shared.options import quant_option
from lumabri.cli.shared.progress import show_progress
from lumabri.engine import packing
from lumabri.errors import BadInput
from lumabri.settings import Settings


@click.command()
@click.argument("model")
@quant_option
@click.option(
    "--out",
    type=click.Path(path_type=Path, resolve_path=True),
    help="A new folder for the pack.  [default: where serve and chat look for it]",
)
@click.option(
    "--discard-shards",
    is_flag=True,
    help="Delete each shard that this downloads once it is packed, even with room to keep it.",
)
@click.option(
    "--update",
    is_flag=True,
    help="MODEL is a hub id: ask the hub again, and replace the pack if the model has changed.",
)
@click.option(
    "--accept-changes",
    is_flag=True,
    help="MODEL is a pack that you have edited: take its files as they are now.",
)
def command(
    model: str,
    quant: str | None,
    out: Path | None,
    discard_shards: bool,
    update: bool,
    accept_changes: bool,
) -> None:
    """Pack MODEL, a checkpoint's folder or a hub id, and print where the pack is.

    Serving and chatting pack on first use, so this is for doing it ahead of time. A pack that
    exists is checked, and its damaged files are packed again.
    """
    if accept_changes and (quant or out or discard_shards or update):
        raise BadInput("--accept-changes packs nothing; give it only the pack's folder")
    settings = Settings.load()
    kernels.configure(settings.isa, settings.threads)
    with show_progress() as progress:
        if accept_changes:
            folder = packing.accept_changes(model, settings.home, progress)
        else:
            folder = packing.ensure_pack(
                model,
                quant,
                settings.home,
                progress,
                out=out,
                discard=discard_shards,
                check=True,
                update=update,
            )
    click.echo(folder)
