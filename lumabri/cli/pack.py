"""`lumabri pack`"""

from pathlib import Path

import click

from lumabri import kernels
from lumabri.cli.shared.options import quant_option
from lumabri.cli.shared.progress import show_progress
from lumabri.engine.packing import ensure_pack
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
def command(model: str, quant: str | None, out: Path | None, discard_shards: bool) -> None:
    """Pack MODEL, a checkpoint's folder or a hub id, and print where the pack is.

    Serving and chatting pack on first use, so this is only for doing it ahead of time.
    """
    settings = Settings.load()
    kernels.configure(settings.isa, settings.threads)
    with show_progress() as progress:
        folder = ensure_pack(model, quant, settings.home, progress, out=out, discard=discard_shards)
    click.echo(folder)
