"""`lumabri needs`"""

import dataclasses
import json

import click

from lumabri.cli.shared.options import quant_option
from lumabri.cli.shared.progress import show_progress
from lumabri.engine.packing.needs import USUAL_CONTEXT, needs_of
from lumabri.settings import Settings


def _size(size_bytes: int | None) -> str:
    if size_bytes is None:
        return "unknown"
    return f"{size_bytes / 1e9:,.1f} GB" if size_bytes >= 1e9 else f"{size_bytes / 1e6:,.1f} MB"


@click.command()
@click.argument("model")
@quant_option
@click.option(
    "--ctx",
    type=click.IntRange(min=1),
    metavar="N",
    help=f"The tokens in a conversation.  [default: {USUAL_CONTEXT}, or the model's limit]",
)
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object, in bytes.")
def command(model: str, quant: str | None, ctx: int | None, as_json: bool) -> None:
    """Show the disk and RAM that MODEL takes. No weights are downloaded.

    MODEL is a hub id, a checkpoint, a GGUF file, a pack, or a folder with only a config.json.
    """
    with show_progress():
        needs = needs_of(model, quant, Settings.load().home, ctx)
    if as_json:
        click.echo(json.dumps(dataclasses.asdict(needs)))
        return
    download_note = "each shard can be deleted once packed" if needs.download_bytes else ""
    for label, size_bytes, note in (
        ("Download", needs.download_bytes, download_note),
        ("Origin's disk", needs.pack_bytes, f"packed as {needs.quant}"),
        ("Swarm's RAM", needs.swarm_ram_bytes, f"for one copy of {needs.experts:,} experts"),
        ("  per token", needs.expert_bytes_per_token, "read from that RAM, or else from SSD"),
        ("Chatter's RAM", needs.chatter_ram_bytes, "and as much disk"),
        ("  with spans", needs.span_chatter_ram_bytes, "when peers run whole layers"),
        (
            "Context",
            needs.context_bytes,
            f"more for each conversation of {needs.context:,} tokens, where the layers run",
        ),
    ):
        click.echo(f"{label:14}{_size(size_bytes):>11}   {note}".rstrip())
