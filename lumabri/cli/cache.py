"""`lumabri cache`"""

import json
from contextlib import closing
from datetime import datetime
from typing import Any

import click
from rich.console import Console
from rich.filesize import decimal
from rich.table import Column, Table

from lumabri.cli.shared.progress import show_progress
from lumabri.engine.packing.hub_id import HubId
from lumabri.engine.packing.stored import StoredPack, remove_pack, stored_packs
from lumabri.errors import BadInput, LumabriError
from lumabri.settings import Settings, typed_path
from lumabri.store.cache import GB, Cache, CacheEntry
from lumabri.terminal import visible

_COMMIT_DIGITS = 7
_ROOT_DIGITS = 12
_LEAST_ROOT_DIGITS = 6
_BLOCKS_SHOWN = 10


@click.group(invoke_without_command=True)
@click.pass_context
def command(context: click.Context) -> None:
    """List, verify and remove the models on this machine.

    A mirror was fetched from a swarm, and a pack was made here. A MODEL is a mirror's name, which
    stands for all its versions, or the start of its root; or a pack's name, folder or hub id.
    """
    context.obj = context.with_resource(closing(Cache(Settings.load())))
    if not context.invoked_subcommand:
        context.invoke(list_)


@command.command("list")
@click.option("--json", "as_json", is_flag=True, help="Print the mirrors as a JSON array.")
@click.option("--packs", "only_packs", is_flag=True, help="Only the packs, with --json too.")
@click.pass_obj
def list_(cache: Cache, as_json: bool, only_packs: bool) -> None:
    """Show each mirror, the latest used first, and each pack. This is the default."""
    home = Settings.load().home
    mirrors, packs = [] if only_packs else cache.entries()[::-1], stored_packs(home)
    if as_json:
        rows = map(_pack_row, packs) if only_packs else (_mirror_row(cache, m) for m in mirrors)
        click.echo(json.dumps(list(rows)))
        return
    if not mirrors and not packs:
        click.echo(f"No models in {cache.folder.parent} or {home / 'packs'}.")
        return
    console = Console(markup=False, emoji=False, highlight=False)
    for table in (_mirror_table(cache, mirrors), _pack_table(packs)):
        if table.rows:
            console.print(table, "")
    total_bytes = sum(m.disk_bytes for m in mirrors) + sum(p.disk_bytes for p in packs)
    click.echo(f"{decimal(total_bytes)} in all. `lumabri cache remove NAME` deletes one.")
    if any(pack.provenance for pack in packs):
        click.echo("`lumabri pack ORG/NAME --update` takes the hub's latest commit.")


@command.command()
@click.argument("models", nargs=-1, metavar="[MODEL]...")
@click.pass_obj
def verify(cache: Cache, models: tuple[str, ...]) -> None:
    """Hash mirrors again. A damaged MiB is fetched when it is next needed."""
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
    home, names, busy = Settings.load().home, {entry.name for entry in cache.entries()}, []
    stored = stored_packs(home)
    # A pack is far dearer to make again, so a name that a mirror has too stands for the mirror.
    packs_of = {m: [p for p in stored if _is_named(p, m)] for m in models if m not in names}
    for entry in _select(cache, tuple(model for model in models if not packs_of.get(model))):
        if cache.remove(entry):
            click.echo(f"{_label(entry)}: removed {decimal(entry.disk_bytes)}")
        else:
            busy.append(_label(entry))
    for pack in dict.fromkeys(pack for packs in packs_of.values() for pack in packs):
        if remove_pack(pack, home):
            click.echo(f"{visible(pack.name)}: removed {decimal(pack.disk_bytes)}")
        else:
            busy.append(pack.name)
    if busy:
        raise LumabriError(f"still open: {', '.join(busy)}; stop the programs that use them first")


@command.command()
@click.argument("gb", type=float)
@click.pass_obj
def trim(cache: Cache, gb: float) -> None:
    """Delete the least recently used mirrors, until the rest fit in GB gigabytes."""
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
            if any(_is_named(pack, model) for pack in stored_packs(Settings.load().home)):
                raise BadInput(f"{model!r} is a pack; `lumabri pack` on its folder checks that")
            raise BadInput(f"{model!r} is no model here; give a name or root from `lumabri cache`")
        chosen += named or rooted
    return list(dict.fromkeys(chosen))


def _is_named(pack: StoredPack, model: str) -> bool:
    hub_id = HubId.parse(model)
    if hub_id and pack.name == f"{hub_id.label}-{pack.quant}":
        return True
    return model == pack.name or typed_path(model).absolute() == pack.folder


def _mirror_row(cache: Cache, mirror: CacheEntry) -> dict[str, Any]:
    manifest = cache.manifest(mirror.root)
    return {
        "name": mirror.name,
        "root": mirror.root.hex(),
        "folder": str(mirror.folder),
        "disk_bytes": mirror.disk_bytes,
        "size_bytes": manifest.size_bytes if manifest else None,
        "in_use": mirror.in_use,
    }


def _pack_row(pack: StoredPack) -> dict[str, Any]:
    return {
        "name": pack.name,
        "folder": str(pack.folder),
        "disk_bytes": pack.disk_bytes,
        "whole": pack.is_whole,
        "in_use": pack.in_use,
        "hub_id": pack.provenance and pack.provenance.hub_id,
        "commit": pack.provenance and pack.provenance.commit,
    }


def _mirror_table(cache: Cache, mirrors: list[CacheEntry]) -> Table:
    table = _table("Mirror", "Root", "On disk", "Whole", "Last used")
    for mirror in mirrors:
        used = "open now" if mirror.in_use else f"{datetime.fromtimestamp(mirror.used_at):%F %R}"
        whole = decimal(manifest.size_bytes) if (manifest := cache.manifest(mirror.root)) else "?"
        table.add_row(mirror.name, _short(mirror), decimal(mirror.disk_bytes), whole, used)
    return table


def _pack_table(packs: list[StoredPack]) -> Table:
    table = _table("Pack", "Commit", "On disk", "State")
    for pack in packs:
        state = "open now" if pack.in_use else "whole" if pack.is_whole else "unfinished"
        commit = pack.provenance.commit[:_COMMIT_DIGITS] if pack.provenance else "-"
        table.add_row(visible(pack.name), visible(commit), decimal(pack.disk_bytes), state)
    return table


def _table(names: str, *others: str) -> Table:
    """A name is for typing, so it is folded rather than cut short."""
    rest = (Column(header, no_wrap=True) for header in others)
    return Table(Column(names, overflow="fold"), *rest, box=None, pad_edge=False)


def _finding(file: str, blocks: list[int]) -> str:
    shown = ", ".join(map(str, blocks[:_BLOCKS_SHOWN])) + (
        ", …" if len(blocks) > _BLOCKS_SHOWN else ""
    )
    return f"{len(blocks)} MiB damaged in {file}, at MiB {shown}"


def _short(entry: CacheEntry) -> str:
    return entry.root.hex()[:_ROOT_DIGITS]


def _label(entry: CacheEntry) -> str:
    return f"{entry.name} ({_short(entry)})"
