"""`lumabri needs`"""

import dataclasses
import json

import click

from lumabri.cli.shared.options import quant_option
from lumabri.cli.shared.progress import show_progress
from lumabri.engine.packing import open_shards
from lumabri.engine.packing.needs import needs_of


def _size(size_bytes: int) -> str:
    return f"{size_bytes / 1e9:,.1f} GB" if size_bytes >= 1e9 else f"{size_bytes / 1e6:,.1f} MB"


@click.command()
@click.argument("model")
@quant_option
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object, in bytes.")
def command(model: str, quant: str | None, as_json: bool) -> None:
    """Show the disk and RAM that MODEL, a folder or a hub id, takes. No weights are downloaded."""
    with show_progress():
        needs = needs_of(open_shards(model), quant or "q8")
    if as_json:
        click.echo(json.dumps(dataclasses.asdict(needs)))
        return
    for label, size_bytes, note in (
        ("Download", needs.download_bytes, "each shard can be deleted once packed"),
        ("Origin's disk", needs.pack_bytes, f"packed as {quant or 'q8'}"),
        ("Swarm's RAM", needs.swarm_ram_bytes, f"for one copy of {needs.experts:,} experts"),
        ("  per token", needs.expert_bytes_per_token, "read from that RAM, or else from SSD"),
        (
            "Chatter's RAM",
            needs.chatter_ram_bytes,
            "and as much disk; the context's cache is extra",
        ),
        ("  with spans", needs.span_chatter_ram_bytes, "when peers run whole layers"),
    ):
        click.echo(f"{label:14}{_size(size_bytes):>11}   {note}")
