"""`lumabri sign`"""

import re
from pathlib import Path

import click

from lumabri.cli.shared.options import quant_option
from lumabri.cli.shared.progress import show_progress
from lumabri.errors import BadInput
from lumabri.peer.files.model_flag import default_name, model_folder
from lumabri.settings import Settings
from lumabri.trust.keys import SecretKey
from lumabri.trust.ledger import sign_next
from lumabri.trust.version import MAX_SERIAL, add_version, check_name, read_versions


@click.command()
@click.option("--key", type=Path, metavar="FILE", required=True, help="The operator's secret key.")
@click.option("--model", metavar="DIR|GGUF|HUB_ID", help="The model, as `serve` will be given it.")
@quant_option
@click.option("--as-files", is_flag=True, help="As for `serve`.")
@click.option("--root", metavar="HEX", help="The model's root, on a machine without the model.")
@click.option("--model-name", metavar="NAME", help="The name to sign.  [default: the folder's]")
@click.option(
    "--serial",
    type=click.IntRange(0, MAX_SERIAL),
    metavar="N",
    help="Must rise with each version.  [default: the time in ms]",
)
@click.option(
    "--out", type=Path, metavar="FILE", help="Add the signature to FILE.  [default: print it]"
)
def command(
    key: Path,
    model: str | None,
    quant: str | None,
    as_files: bool,
    root: str | None,
    model_name: str | None,
    serial: int | None,
    out: Path | None,
) -> None:
    """Sign a model for `serve --signature`, so that the key can stay offline."""
    settings = Settings.load()
    secret = SecretKey.load(key)
    if bool(model) == bool(root) or not (name := model_name or (model and default_name(model))):
        raise BadInput("nothing definite to sign; give either --model, or --root and --model-name")
    check_name(name)
    if root and not re.fullmatch(r"[0-9a-fA-F]{64}", root):
        raise BadInput("--root is not a model root; copy its 64 hex digits from the server's log")
    if out and out.exists():
        read_versions(out)  # a slip of --out fails now, and not after hours of packing

    if model:
        with show_progress() as progress:
            root = model_folder(model, quant, settings, progress, as_files).root.hex()
    version = sign_next(secret, name, bytes.fromhex(root or ""), settings.home, serial)
    if out:
        add_version(out, version)
        click.echo(f"Signed {name}, root {version.root.hex()}, serial {version.serial}.", err=True)
    else:
        click.echo(version.line(), nl=False)
