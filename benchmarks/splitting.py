"""What a second machine adds to one reply, at the widths of real models.

Each machine is one pinned core with one thread. The peer is the origin, and the chatter has the
whole model too. It maps the origin's own files, so that RAM need hold them only once. All other
settings are the defaults, but for speculation. Cases are interleaved, and must give the same bits.
"""

import json
import multiprocessing
import os
import re
import statistics
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import click
import numpy as np
from rich.console import Console
from rich.table import Table

import lumabri
from benchmarks.hardware import Gauge, pinned, wired_port
from lumabri.engine.fixture import real
from lumabri.engine.fixture.random_pack import write_random_pack
from lumabri.engine.pack import Pack
from lumabri.settings import Settings
from lumabri.store.folder import Folder
from lumabri.swarm import connect
from tests.support.models import LASTING_HOME
from tests.support.swarm import Swarm, free_port, wait_until

LAYERS = {"Qwen3-30B-A3B": 16, "GLM-5.2": 4, "DeepSeek-V4-Flash": 3}
LINK = {"rtt_s": 0.0003, "bits_s": 1e9}
ALONE, THREADS, LOOPBACK, WIRED = "one core", "two threads", "loopback", "0.3 ms, 1 Gbit/s"
RESULTS = Path("build/splitting.json")


def random_pack(shape, layers, quant):
    folder = LASTING_HOME.parent / "shapes" / f"{shape}-{layers}-{quant}"
    if not (folder / "pack.json").exists():
        config = real.config_of(shape, layers)
        write_random_pack(config, quant, folder, mxfp4=shape in real.MXFP4_EXPERTS)
    return folder


def _is_warm(model):
    """Whether the peer has been timed at over a quarter of the speed that it reports."""
    [peer] = model.swarm.table.contacts.values()
    # An idle chatter stops timing its peers.
    model.swarm.layers._routing.executors.used_at = time.monotonic()
    return 0 < peer.speed.experts.read.value * peer.holding.speed_bytes_s < 4


def _chat(pipe, pack_dir, home, threads, invitation):
    """Answers each (prompt length, tokens) with the summary of a reply."""
    settings = Settings(home, threads=threads, speculate=False)
    if invitation:
        own = Pack(Folder(pack_dir, LASTING_HOME))
        with mock.patch.object(connect, "Pack", return_value=own):
            model = lumabri.connect(invitation, settings=settings)
        # Its share of the experts varies, so earlier rounds would not have checked them all.
        for layer in own.experts.layers:
            model.swarm.crew.own.experts.load(layer, range(own.experts.count))
        wait_until(lambda: _is_warm(model), "the origin to read its weights", 120)
    else:
        model = lumabri.load(pack_dir, settings=settings)
    with model:
        for number, (length, tokens) in enumerate(iter(pipe.recv, None)):
            prompt = np.random.default_rng(0).integers(200, size=length).tolist()
            options = {"max_new": tokens, "temperature": 1, "seed": 0, "cache_key": str(number)}
            with model.complete(prompt, **options) as reply:
                reply.read()
                summary = reply.summary()
            model.forget()
            pipe.send(summary)


class Machines(ExitStack):
    def __init__(self, pack_dir):
        super().__init__()
        self._pack_dir, self._folder = (
            pack_dir,
            Path(self.enter_context(tempfile.TemporaryDirectory())),
        )
        self._swarm = self.enter_context(Swarm(self._folder, defaults=True))
        self._cores = sorted(os.sched_getaffinity(0))[:2]

    def case(self, name):
        """Returns the function that asks its chatter for a reply."""
        invitation = self._origin(wired=name == WIRED) if name in (LOOPBACK, WIRED) else None
        threads, spawn = 2 if name == THREADS else 1, multiprocessing.get_context("spawn")
        home = self._swarm.new_home() if invitation else LASTING_HOME
        ours, theirs = spawn.Pipe()
        process = spawn.Process(
            target=_chat, args=(theirs, self._pack_dir, home, threads, invitation)
        )
        with pinned(self._cores[:threads]):
            process.start()
        theirs.close()
        self.callback(process.join)
        self.callback(ours.send, None)
        return lambda *request: ours.send(request) or ours.recv()

    def _origin(self, *, wired):
        flags, port = ["--model", self._pack_dir], free_port()
        if wired:
            flags += ["--port", port, "--advertise", f"127.0.0.1:{self._link(port + 2) - 2}"]
        # A home that lasts keeps the files' hashes.
        home = self._pack_dir.with_name(f"origin-{'wired' if wired else 'near'}")
        with pinned(self._cores[1:]):
            origin = self._swarm.serve(*flags, home=home, env={"LUMABRI_THREADS": 1})
        # Only the executor is behind the link.
        return re.sub(r"127\.0\.0\.1:\d+", origin.address, origin.invitation)

    def _link(self, port):
        return wired_port(self, self._folder, port, **LINK)


def compare(cases, request, rounds, rate, gauge=None):
    """Each case's median rate, and that of its ratios to the first case in the same round."""
    names, rates, hashes = list(cases), defaultdict(list), set()
    for turn in range(rounds):
        if gauge:
            gauge.sample()
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            summary = cases[name](*request)
            rates[name].append(getattr(summary, rate))
            hashes.add(summary.logits_sha256)
    assert len(hashes) == 1, "the replies differ"
    ratios = {name: np.divide(rates[name], rates[names[0]]).tolist() for name in names}
    return {
        name: {
            "tok_s": statistics.median(rates[name]),
            "ratio": statistics.median(ratios[name]),
            "range": (min(ratios[name]), max(ratios[name])),
        }
        for name in names
    }


@click.command(help=__doc__)
@click.argument("shapes", nargs=-1, type=click.Choice(list(LAYERS)))
@click.option("--quant", default="q4", show_default=True)
@click.option("--layers", type=int, help="In place of as many as fit in 24 GB.")
@click.option("--rounds", default=5, show_default=True)
@click.option("--tokens", default=12, show_default=True)
@click.option("--prompt", default=128, show_default=True, help="Its tokens, for prefill; or 0.")
def main(shapes, quant, layers, rounds, tokens, prompt):
    results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    table = Table("Model", "Case", "Decode, tok/s", "Ratio", "Range", "Prefill, tok/s", "Ratio")
    for shape in shapes or LAYERS:
        count = layers or LAYERS[shape]
        pack_dir = random_pack(shape, count, quant)
        with Gauge(pack_dir) as gauge, Machines(pack_dir) as machines:
            cases = {name: machines.case(name) for name in (ALONE, THREADS, LOOPBACK, WIRED)}
            compare(cases, (4, tokens), 2, "decode_tok_s")  # Each reads and checks its weights.
            result = {"decode": compare(cases, (4, tokens), rounds, "decode_tok_s", gauge)}
            result["hardware"] = {"decode": gauge.figures()}
            if prompt:
                compare(cases, (prompt, 1), 1, "prefill_tok_s")
                result["prefill"] = compare(cases, (prompt, 1), 3, "prefill_tok_s", gauge)
                result["hardware"]["prefill"] = gauge.figures()
        name = f"{shape}, {count} layers, {quant}"
        described = {
            "shape": shape,
            "layers": count,
            "quant": quant,
            "link": LINK,
            "prompt": prompt,
        }
        results[name] = described | result
        for case, decode in result["decode"].items():
            cells = [f"{decode['tok_s']:.2f}", f"{decode['ratio']:.2f}"]
            cells.append("{:.2f} to {:.2f}".format(*decode["range"]))
            if prefill := result.get("prefill", {}).get(case):
                cells += [f"{prefill['tok_s']:.1f}", f"{prefill['ratio']:.2f}"]
            table.add_row(name, case, *cells)
    RESULTS.parent.mkdir(exist_ok=True)
    RESULTS.write_text(json.dumps(results, indent=1))
    Console(width=130).print(table)


if __name__ == "__main__":
    main()
