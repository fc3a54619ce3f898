"""`lumabri fixture`"""

from pathlib import Path

import click

from lumabri.cli.shared.options import quant_option
from lumabri.cli.shared.progress import show_progress
from lumabri.engine.fixture import real, tiny, write_fixture
from lumabri.engine.fixture.random_pack import write_random_pack
from lumabri.errors import BadInput


@click.command()
@click.argument("folder", type=click.Path(path_type=Path, file_okay=False, resolve_path=True))
@click.option(
    "--family",
    type=click.Choice(list(tiny.CONFIGS), case_sensitive=False),
    help="The family of a tiny checkpoint.  [default: granitemoe]",
)
@click.option(
    "--shape",
    type=click.Choice(list(real.CONFIGS), case_sensitive=False),
    help="Write instead a pack with this model's full size.",
)
@click.option("--layers", type=int, help="Keep only so many of the shape's first layers.")
@quant_option
@click.option("--seed", type=int, default=0, show_default=True)
def command(
    folder: Path,
    family: str | None,
    shape: str | None,
    layers: int | None,
    quant: str | None,
    seed: int,
) -> None:
    """Write a random model to FOLDER. It talks nonsense, but needs no download."""
    if (shape and family) or (not shape and (quant or layers is not None)):
        raise BadInput(
            "these options do not go together; give --family, or --shape with --layers and --quant"
        )
    if folder.exists() and any(folder.iterdir()):
        raise BadInput(f"{folder} is not empty; choose a new folder, or delete it")
    if shape:
        config, mxfp4 = real.config_of(shape, layers), shape in real.MXFP4_EXPERTS
        with show_progress() as progress:
            write_random_pack(config, quant or "q8", folder, seed, progress, mxfp4=mxfp4)
    else:
        write_fixture(folder, family or "granitemoe", seed)
    click.echo(folder)
