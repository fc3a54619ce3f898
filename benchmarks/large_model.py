"""A random q4 pack of Qwen3.6-35B-A3B's shape, on an origin and two donors of 4 GB each.

    python -m benchmarks.large_model FOLDER [--part memory|speed]

FOLDER takes 31 GB, which stay there for the next run. It must be on the disk to be measured.

Nothing caps the peers from outside. Each is given the LUMABRI_RAM_GB that it would choose in a
container of 4 GB, and its peak resident set is then checked. The rest of this machine's RAM must
not stand in for the disk, so every page of the model that no process maps is dropped from the
page cache: each second in the first part, and between tokens, off the clock, in the second.
"""

import os
import time
from contextlib import closing
from pathlib import Path

import click
import numpy as np
from rich.console import Console
from rich.table import Table

from lumabri.engine.fixture import real
from lumabri.engine.pack import Pack
from lumabri.engine.run.experts import LocalExperts
from lumabri.engine.seams import ExpertCall
from lumabri.engine.text.events import Scored
from lumabri.store.folder import Folder
from tests.support import footprint
from tests.support.large_model import SAMPLING, SHAPE, WAYS, Rig

PEER_BYTES, WEIGHTS_GB = 4e9, 3.7
WARM_TOKENS = 8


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


def decode(rig, way, tokens):
    """A token's mean time and bytes from disk, and the reply's digest."""
    samples = []
    with rig.open(way) as model:
        options = dict(max_new=WARM_TOKENS + tokens, logprobs=0, **SAMPLING)
        with model.complete([1, 2, 3, 4], **options) as reply:
            scored = (event for event in reply.events() if isinstance(event, Scored))
            for _ in range(WARM_TOKENS + tokens):
                rig.sweep()
                read_bytes, started = rig.disk_read_bytes(), time.perf_counter()
                next(scored)
                samples.append((time.perf_counter() - started, rig.disk_read_bytes() - read_bytes))
            return *np.mean(samples[WARM_TOKENS:], axis=0), reply.summary().logits_sha256


def stream(rig, calls=160):
    """The time and the bytes from disk for a token's experts, if none is in RAM."""
    with closing(Folder(rig.pack, rig.folder / "Origin")) as store:
        pack, draw = Pack(store), np.random.default_rng(0)
        layout = pack.experts
        experts = LocalExperts(pack, 8 * layout.top_k * layout.shape.size_bytes)
        rows = layout.shape.encode(np.ones((1, layout.shape.width), np.float32))
        gates = np.ones((1, layout.top_k), np.float32)
        orders = {i: draw.permutation(layout.count).astype(np.int32) for i in layout.layers}
        rig.sweep()
        read_bytes, started = rig.disk_read_bytes(), time.perf_counter()
        for number in range(calls):
            lap, place = divmod(number, len(layout.layers))
            chosen = orders[layer := layout.layers[place]][None, lap * layout.top_k :]
            experts.start(ExpertCall(layer, rows, chosen[:, : layout.top_k].copy(), gates))()
        tokens = calls / len(layout.layers)
        elapsed_s = time.perf_counter() - started
        return elapsed_s / tokens, (rig.disk_read_bytes() - read_bytes) / tokens


def speed_table(rig, tokens):
    ceiling = footprint.disk_bandwidth_bytes_s(sorted(rig.pack.glob("experts-*")))
    title = f"Decode, {rig.threads} threads; the disk reads {ceiling / 1e9:.2f} GB/s"
    columns = "Way", "Tok/s", "From disk, MB a token", "GB/s", "Share of the disk's bandwidth"
    table = Table(*columns, title=title, box=None)
    # These two come first, since pages that a peer maps would serve them too.
    cases = {"One machine": decode(rig, None, tokens), "Its experts alone, all cold": stream(rig)}
    rig.start()
    cases |= {way: decode(rig, way, tokens) for way in WAYS}
    assert {cases[way][2] for way in WAYS} == {cases["One machine"][2]}, "the logits differ"
    for name, (token_s, read_bytes, *_) in cases.items():
        bytes_s = read_bytes / token_s
        cells = f"{read_bytes / 1e6:.0f}", f"{bytes_s / 1e9:.2f}", f"{bytes_s / ceiling:.0%}"
        table.add_row(name, f"{1 / token_s:.2f}", *cells)
    return table


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(path_type=Path, file_okay=False, resolve_path=True))
@click.option("--part", type=click.Choice(["memory", "speed"]), help="[default: both]")
@click.option("--prompt-tokens", default=600, show_default=True, help="For memory.")
@click.option("--tokens", default=32, show_default=True)
@click.option("--threads", default=len(os.sched_getaffinity(0)), help="For each process.")
def main(folder, part, prompt_tokens, tokens, threads):
    console, over = Console(width=120), []
    options = folder, real.CONFIGS[SHAPE], WEIGHTS_GB, threads
    if part != "speed":
        with Rig(*options) as rig:
            table, over = memory_table(rig.start(), prompt_tokens, tokens)
            console.print(table)
    if part != "memory":
        with Rig(*options) as rig:
            console.print(speed_table(rig, tokens))
    if over:
        raise click.ClickException(f"over the limit: {', '.join(over)}")


if __name__ == "__main__":
    main()
