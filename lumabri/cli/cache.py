"""`lumabri cache`"""

import json
from contextlib import closing
from datetime import datetime

import click
from rich.console import Console
from rich.filesize import decimal
from rich.table import Table

from lumabri.cli.shared.progress import show_progress
from lumabri.errors import BadInput, LumabriError
from lumabri.settings import Settings
from lumabri.store.cache import GB, Cache, CacheEntry

_ROOT_DIGITS = 12
_LEAST_ROOT_DIGITS = 6
_BLOCKS_SHOWN = 10


@click.group(invoke_without_command=True)
@click.pass_context
def command(context: click.Context) -> None:
    """List, verify and remove the models that were fetched to this machine.

    A MODEL is a name, which stands for all its versions, or the start of a root.
    """
    context.obj = context.with_resource(closing(Cache(Settings.load())))
    if not context.invoked_subcommand:
        context.invoke(list_)


@command.command("list")
@click.option("--json", "as_json", is_flag=True, help="Print a JSON array.")
@click.pass_obj
def list_(cache: Cache, as_json: bool) -> None:
    """Show each model, the latest used first. This is the default."""
    entries = cache.entries()[::-1]
    sizes = [m.size_bytes if (m := cache.manifest(entry.root)) else None for entry in entries]
    if as_json:
        rows = [
            {
                "name": entry.name,
                "root": entry.root.hex(),
                "folder": str(entry.folder),
                "disk_bytes": entry.disk_bytes,
                "size_bytes": size,
                "in_use": entry.in_use,
            }
            for entry, size in zip(entries, sizes, strict=True)
        ]
        click.echo(json.dumps(rows))
    elif not entries:
        click.echo(f"No models in {cache.folder.parent}.")
    else:
        table = Table("Model", "Root", "On disk", "Whole", "Last used", box=None, pad_edge=False)
        table.columns[0].overflow = "fold"
        for entry, size in zip(entries, sizes, strict=True):
            used = "open now" if entry.in_use else f"{datetime.fromtimestamp(entry.used_at):%F %R}"
            whole = "?" if size is None else decimal(size)
            table.add_row(entry.name, _short(entry), decimal(entry.disk_bytes), whole, used)
        Console(markup=False, emoji=False, highlight=False).print(table)


@command.command()
@click.argument("models", nargs=-1, metavar="[MODEL]...")
@click.pass_obj
def verify(cache: Cache, models: tuple[str, ...]) -> None:
    """Hash everything again. A damaged MiB is fetched when it is next needed."""
    failed = False
    for entry in _select(cache, models) if models else cache.entries():
        try:
            with show_progress() as progress:
                damage = cache.verify(entry, progress)
            findings = [_finding(file, blocks) for file, blocks in damage.items()]
        except LumabriError as error:
            findings = [str(error)]
        failed |= bool(findings)
        for finding in findings or ["sound"]:
            click.echo(f"{_label(entry)}: {finding}")
    if failed:
        raise LumabriError("found damage; restart whatever uses those models, to fetch it again")


@command.command()
@click.argument("models", nargs=-1, required=True, metavar="MODEL...")
@click.pass_obj
def remove(cache: Cache, models: tuple[str, ...]) -> None:
    """Delete models that nothing has open."""
    busy = []
    for entry in _select(cache, models):
        if cache.remove(entry):
            click.echo(f"{_label(entry)}: removed {decimal(entry.disk_bytes)}")
        else:
            busy.append(_label(entry))
    if busy:
        raise LumabriError(f"still open: {', '.join(busy)}; stop the programs that use them first")


@command.command()
@click.argument("gb", type=float)
@click.pass_obj
def trim(cache: Cache, gb: float) -> None:
    """Delete the least recently used models, until the rest fit in GB gigabytes."""
    if not 0 <= gb <= GB:
        raise BadInput(f"{gb} is not a size; give a number of gigabytes, such as 50")
    room_bytes = cache.trim(int(gb * GB))
    click.echo(f"The cache now takes {decimal(int(gb * GB) - room_bytes)}.")
    if room_bytes < 0:
        raise LumabriError("the rest is open; stop the programs that use it, and trim again")


def _select(cache: Cache, models: tuple[str, ...]) -> list[CacheEntry]:
    entries = cache.entries()
    chosen = []
    for model in models:
        named = [entry for entry in entries if entry.name == model]
        rooted = [entry for entry in entries if entry.root.hex().startswith(model.lower())]
        if not named and (len(model) < _LEAST_ROOT_DIGITS or len(rooted) != 1):
            raise BadInput(f"{model!r} is no model here; give a name or root from `lumabri cache`")
        chosen += named or rooted
    return list(dict.fromkeys(chosen))


def _finding(file: str, blocks: list[int]) -> str:
    shown = ", ".join(map(str, blocks[:_BLOCKS_SHOWN])) + (
        ", …" if len(blocks) > _BLOCKS_SHOWN else ""
    )
    return f"{len(blocks)} MiB damaged in {file}, at MiB {shown}"


def _short(entry: CacheEntry) -> str:
    return entry.root.hex()[:_ROOT_DIGITS]


def _label(entry: CacheEntry) -> str:
    return f"{entry.name} ({_short(entry)})"
