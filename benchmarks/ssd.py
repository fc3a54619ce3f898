"""Decoding from a cold SSD with RAM for a tenth of the experts, against a release and llama.cpp.

FOLDER must be on the disk to be measured. It gets a random q4 pack and a Q4_K_M GGUF of a sixth of
Qwen3-30B-A3B, 6 GB together, which stay for the next run. RELEASE is a built clone of a release.

Every engine runs in a control group with the same limit, which counts the page cache too. That is
the limit under which this checkout, with no setting, gives its experts a tenth of their size. The
model leaves the page cache before each run, and the second of two replies is timed.
"""

import json
import os
import subprocess
import sys
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

import click
import psutil
from rich.console import Console
from rich.table import Table

from benchmarks import machine
from benchmarks.random_gguf import write_random_gguf
from lumabri.engine.fixture import real
from lumabri.engine.fixture.random_pack import write_random_pack
from lumabri.engine.pack import Pack, is_expert_file
from lumabri.engine.run.expert_ram import WORK_SHARE
from lumabri.machine import PROCESS_BYTES
from lumabri.store.folder import Folder
from tests.support import footprint, llama_cpp
from tests.support.memory_limit import memory_limit
from tests.support.swarm import environment, python_of

# The vocabulary is cut with the layers, so that a token's work keeps its proportions. Random
# layers drown a token's embedding, and then choose the same experts again and again, each model in
# its own way. A large epsilon keeps them quiet, so that both route evenly: a cache's worst case.
CONFIG = real.config_of("Qwen3-30B-A3B", 8) | dict(vocab_size=25_344, rms_norm_eps=100.0)

# This uses only the documented interface, so it runs in any release.
DECODE = """
import json, resource, sys, time, lumabri
def read_bytes():
    return 512 * resource.getrusage(resource.RUSAGE_SELF).ru_inblock
def reply(model, seed):
    with model.complete([seed], max_new=tokens, temperature=1, seed=seed, logit_bias=never) as it:
        it.read()
        assert len(it.summary().token_ids) == tokens
        return it.summary().logits_sha256
tokens, never, due = int(sys.argv[2]), {stop: -100 for stop in range(300)}, []
with lumabri.load(sys.argv[1]) as model:
    reply(model, 1)
    exec(sys.argv[3])
    before, began = read_bytes(), time.perf_counter()
    digest = reply(model, 2)
    print(json.dumps([time.perf_counter() - began, read_bytes() - before, due, digest]))
"""

# Reads count as due during all of a layer's call, its arithmetic too, and during any other read.
NOTE_WHEN_READS_ARE_DUE = """
from lumabri.engine.run.expert_cache import ExpertCache
from lumabri.engine.run.experts import LocalExperts
def noted(function):
    def noting(*arguments):
        began, result = time.perf_counter(), function(*arguments)
        due.append((began, time.perf_counter()))
        return result
    return noting
LocalExperts.start, ExpertCache.deliver = noted(LocalExperts.start), noted(ExpertCache.deliver)
ExpertCache._read = noted(ExpertCache._read)
"""
DO_NOT_LOOK_AHEAD = """
from lumabri.engine.run.expert_cache import ExpertCache
ExpertCache.expect = lambda *_: None
"""


class Run(NamedTuple):
    """The timed reply."""

    seconds: float
    read_bytes: int
    due: Sequence[tuple[float, float]] = ()  # These spans of time may overlap.
    digest: str = ""

    @property
    def due_s(self):
        total_s = reached = 0
        for start, stop in sorted(self.due):
            total_s += max(0, stop - max(start, reached))
            reached = max(reached, stop)
        return total_s


def limit_for(pack, budget_bytes):
    """The limit of a control group in which the experts get this budget by default."""
    dense_bytes = sum(size for file, size in pack.store.sizes.items() if not is_expert_file(file))
    return PROCESS_BYTES + dense_bytes + int(budget_bytes / (1 - WORK_SHARE))


def run_lumabri(python, probe, folder, prefix, tokens, threads):
    footprint.drop_unmapped(folder.glob("pack/*.safetensors"))
    command = [*prefix, *python, "-c", DECODE, folder / "pack", str(tokens), probe]
    env = environment(folder / "home", {"LUMABRI_THREADS": threads, "LUMABRI_SPECULATE": 0})
    return Run(*json.loads(subprocess.check_output(command, env=env)))


def run_llama_cpp(folder, prefix, tokens, threads):
    """Repacking would copy every expert into RAM, so it is off."""
    footprint.drop_unmapped([model := folder / "model.gguf"])
    flags = f"-t {threads} -p 0 -n {tokens} -r 2 --repack 0 --progress -o json".split()
    command = [*prefix, llama_cpp.tool("llama-bench"), "-m", model, *flags]
    with psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as bench:
        next(line for line in bench.stderr if "generation run 2/2" in line)
        before_bytes = bench.io_counters().read_bytes
        (result,) = json.load(bench.stdout)
        read_bytes = 512 * os.wait4(bench.pid, 0)[2].ru_inblock - before_bytes
    return Run(result["samples_ns"][1] / 1e9, read_bytes)


@click.command(help=__doc__)
@click.argument("folder", type=click.Path(path_type=Path, file_okay=False, resolve_path=True))
@click.option("--release", type=click.Path(path_type=Path, exists=True), metavar="RELEASE")
@click.option("--no-llama", is_flag=True, help="Leave out llama.cpp, which takes the longest.")
@click.option("--tokens", default=48, show_default=True, help="In each reply.")
@click.option("--rounds", default=3, show_default=True)
@click.option("--threads", default=2, show_default=True)
def main(folder, release, no_llama, tokens, rounds, threads):
    if not (folder / "pack").exists():
        write_random_pack(CONFIG, "q4", folder / "pack")
    pack = Pack(Folder(folder / "pack", folder / "home"))
    assert pack.store.root  # Otherwise each run would hash the model for its reply's summary.
    expert_bytes = pack.experts.shape.size_bytes
    limit_bytes = limit_for(pack, sum(map(pack.experts.file_bytes, pack.experts.layers)) // 10)

    engines = {
        "Lumabri": partial(run_lumabri, [sys.executable], NOTE_WHEN_READS_ARE_DUE),
        "Without looking ahead": partial(run_lumabri, [sys.executable], DO_NOT_LOOK_AHEAD),
    }
    if release:
        engines["The release"] = partial(run_lumabri, python_of(release), "")
    if not no_llama:
        write_random_gguf(CONFIG, folder / "model.gguf")
        llama_cpp.ensure_built()
        engines["llama.cpp"] = run_llama_cpp
    runs, disk = defaultdict(list), []
    with memory_limit(limit_bytes) as prefix:
        for _ in range(rounds):
            disk.append(footprint.disk_bytes_s(sorted(folder.glob("pack/experts-*")), expert_bytes))
            for name, run in engines.items():
                runs[name].append(run(folder, prefix, tokens, threads))
    digests = {run.digest for each in runs.values() for run in each if run.digest}
    assert len(digests) == 1, "the logits differ"

    title = f"{machine.processor()}, {threads} threads, {limit_bytes / 1e9:.2f} GB of memory"
    columns = "Tok/s", "In each round", "Lumabri's lead", "From disk, MB a token", "GB/s"
    table = Table("Engine", *columns, title=title, box=None)
    for name, each in runs.items():
        leads = (
            run.seconds / ours.seconds for run, ours in zip(each, runs["Lumabri"], strict=True)
        )
        table.add_row(
            name,
            f"{median(tokens / run.seconds for run in each):.1f}",
            " ".join(f"{tokens / run.seconds:.1f}" for run in each),
            f"{median(leads):.2f}",
            f"{median(run.read_bytes for run in each) / tokens / 1e6:.0f}",
            f"{median(run.read_bytes / run.seconds for run in each) / 1e9:.2f}",
        )
    Console(width=120).print(table)
    for run, bytes_s in zip(runs["Lumabri"], disk, strict=True):
        print(
            f"Reads were due for {run.due_s / run.seconds:.0%} of the time, and then ran at "
            f"{run.read_bytes / run.due_s / bytes_s:.0%} of the disk's {bytes_s / 1e9:.2f} GB/s."
        )


if __name__ == "__main__":
    main()
