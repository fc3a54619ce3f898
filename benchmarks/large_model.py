"""A random q4 pack of Qwen3.6-35B-A3B's shape, on an origin and two donors of 4 GB each.

    python -m benchmarks.large_model FOLDER

FOLDER takes 31 GB, which stay there for the next run.

Nothing caps the peers from outside. Each is given the LUMABRI_RAM_GB that it would choose in a
container of 4 GB, and its peak resident set is then checked. The rest of this machine's RAM must
not stand in for the disk, so every page of the model that no process maps is dropped from the
page cache each second.
"""

import os
from pathlib import Path

import click
from rich.console import Console
from rich.table import Table

from lumabri.engine.fixture import real
from tests.support import footprint
from tests.support.large_model import SHAPE, WAYS, Rig

PEER_BYTES, WEIGHTS_GB = 4e9, 3.7


def memory_table(rig, prompt_tokens, tokens):
    """Also returns the processes that took too much."""
    with rig.sweeping():
        replies = {way: rig.chat(way, prompt_tokens, tokens) for way in (*reversed(WAYS), None)}
    local = replies.pop(None)
    title = f"{len(local['prompt_ids'])} tokens read and {len(local['token_ids'])} written"
    columns = "Process", "Peak, GB", "Limit", "Read from disk, GB", "Fetched, GB", "Logits"
    table, over = Table(*columns, title=title, box=None), []

    def add(name, peak_bytes, limit_bytes, *cells):
        table.add_row(name, f"{peak_bytes / 1e9:.2f}", f"{limit_bytes / 1e9:.1f}", *cells)
        if peak_bytes > limit_bytes:
            over.append(name)

    table.add_row(
        "Local run", f"{local['peak_bytes'] / 1e9:.2f}", "", "", "", local["logits_sha256"][:16]
    )
    for way, reply in replies.items():
        assert reply["logits_sha256"] == local["logits_sha256"], f"{way}: the logits differ"
        assert not reply["expert_bytes_fetched"]
        cells = "", f"{reply['bytes_fetched'] / 1e9:.2f}", reply["logits_sha256"][:16]
        add(f"Chatter, {way.lower()}", reply["peak_bytes"], WAYS[way][2], *cells)
    for name, peer in rig.peers.items():
        pid = peer.process.pid
        read_gb = f"{footprint.disk_read_bytes(pid) / 1e9:.1f}"
        add(name, footprint.peak_bytes(pid), PEER_BYTES, read_gb)
    return table, over


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(path_type=Path, file_okay=False, resolve_path=True))
@click.option("--prompt-tokens", default=600, show_default=True)
@click.option("--tokens", default=32, show_default=True)
@click.option("--threads", default=len(os.sched_getaffinity(0)), help="For each process.")
def main(folder, prompt_tokens, tokens, threads):
    with Rig(folder, real.CONFIGS[SHAPE], WEIGHTS_GB, threads) as rig:
        table, over = memory_table(rig.start(), prompt_tokens, tokens)
    Console(width=120).print(table)
    if over:
        raise click.ClickException(f"over the limit: {', '.join(over)}")


if __name__ == "__main__":
    main()
