"""Lumabri against a native llama.cpp, on real Granite and at a real model's shape: `make bench`.

Each case is measured for the engines in turn, round after round, so that a busy neighbour slows
them all. Every figure is a median, and a ratio is the median of the rounds' ratios. Cases that are
left out keep their results from earlier runs.
"""

import argparse
import json
import logging
import re
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np

import lumabri
from benchmarks import chart, machine
from benchmarks.executors import Bench
from benchmarks.llama_bench import LlamaBench, skipping_prompts
from benchmarks.random_gguf import write_random_gguf
from lumabri import kernels
from lumabri.engine.fixture import real
from lumabri.engine.fixture.random_pack import write_random_pack
from lumabri.engine.model import Model
from lumabri.engine.pack import Pack
from lumabri.engine.packing import ensure_pack
from lumabri.kernels import KVCache
from lumabri.kernels.fused import PlainLayer
from lumabri.kernels.pages import PAGE_SLOTS, page_count
from lumabri.kernels.tiles import matrix_bytes
from lumabri.settings import Settings
from tests.support import llama_cpp
from tests.support.delay import delay_process
from tests.support.footprint import drop_unmapped
from tests.support.models import GRANITE, LASTING_HOME, open_pack
from tests.support.swarm import LUMABRI, environment

DECODED = 64
SHAPE, SHAPE_LAYERS = "Qwen3-30B-A3B", 16
_IK_MERGING = "-mqkv", 1, "-muge", 1, "-rcache", 1  # which quicken its decode, and slow its prefill
SHAPES_FOLDER = Path("~/.cache/lumabri/shapes").expanduser()
_random = np.random.default_rng(0)
_NOISE = _random.standard_normal(2048).astype(np.float16)

Rate = Callable[[], float]


class Case(NamedTuple):
    """The measures are rates, so that higher is better."""

    ours: Rate
    theirs: Rate
    ik: Rate | None = None
    ceiling: Rate | None = None  # what the machine would allow us


class Weights(NamedTuple):
    """One model, for us and for them."""

    pack: Path
    gguf: Path


def granite(quant: str) -> Weights:
    kind = "Q8_0" if quant == "q8" else "Q4_K_M"
    return Weights(ensure_pack(GRANITE, quant, LASTING_HOME), llama_cpp.gguf(kind))


def real_shape() -> Weights:
    """Random weights, 6 GB for each side, which are kept for the next run."""
    config, name = real.config_of(SHAPE, SHAPE_LAYERS), f"{SHAPE}-{SHAPE_LAYERS}"
    if not (pack := SHAPES_FOLDER / f"{name}-q4s").exists():
        write_random_pack(config, "q4s", pack)
    return Weights(pack, write_random_gguf(config, SHAPES_FOLDER / f"{name}.gguf"))


@dataclass
class Engines:
    """Starts the engines of one case, which end with `stack`."""

    stack: ExitStack
    threads: int
    ik_program: Path | None

    def ours(self, weights: Weights) -> Model:
        """Start the peers first. They copy their weights, and could push ours out of RAM."""
        drop_unmapped([weights.gguf, *weights.pack.iterdir()])
        settings = Settings(LASTING_HOME, threads=self.threads, speculate=False)
        model = self.stack.enter_context(lumabri.load(weights.pack, settings=settings))
        load_every_expert(model)
        return model

    def llama(self, weights: Weights, test, count: int, *options: object, env=None) -> Rate:
        program, options = llama_cpp.tool("llama-bench"), ("-t", self.threads, *options)
        bench = LlamaBench(program, weights.gguf, test, count, options, env)
        return self.stack.enter_context(closing(bench))

    def ik(self, weights: Weights, test, count: int, *options: object) -> Rate | None:
        if self.ik_program is None:
            return None
        options = "-t", self.threads, "-rtr", 1, *options
        bench = LlamaBench(self.ik_program, weights.gguf, test, count, options)
        return self.stack.enter_context(closing(bench))


def run(model: Model, prompt_ids: list[int], new: int):
    """Sampled at a high temperature, so that the routes vary as llama-bench's random tokens do."""
    no_stop = {0: -100}
    with model.complete(prompt_ids, max_new=new, temperature=1.5, logit_bias=no_stop) as reply:
        reply.read()
        return reply.summary()


def tokens(count: int) -> list[int]:
    return _random.integers(1, 49_000, count).tolist()


def prefill(model: Model, count: int) -> float:
    return run(model, tokens(count), 1).prefill_tok_s


def decode(model: Model, count: int = DECODED) -> float:
    return run(model, tokens(1), count + 1).decode_tok_s


def load_every_expert(model: Model) -> None:
    """Each is checked and mapped at its first use, which no round should have to do."""
    layout, experts = model._pack.experts, model._generator._scheduler._layers._workers.experts
    for layer in layout.layers:
        experts.load(layer, range(layout.count))


def fill_with_noise(_layer, _work, _angles, caches: Iterable[tuple[KVCache, int, slice]], **_):
    """Stands in for a layer, and only writes to its cache, as skip_prompts.c does for llama.cpp."""
    for cache, first, rows in caches:
        for number in range(first // PAGE_SLOTS, page_count(first + rows.stop - rows.start)):
            cache._pages.writable(number).view(np.float16)[:].reshape(-1, _NOISE.size)[:] = _NOISE
    return True


def decode_together(model: Model, conversations: int) -> float:
    started = time.perf_counter()
    with ThreadPoolExecutor(conversations) as threads:
        list(threads.map(lambda _: run(model, tokens(1), DECODED), range(conversations)))
    return conversations * DECODED / (time.perf_counter() - started)


def starts_per_s(command: list[object], threads: int) -> float:
    """A whole process that answers with one token."""
    started = time.perf_counter()
    env = environment(LASTING_HOME, {"LUMABRI_THREADS": threads})
    subprocess.run([*map(str, command)], env=env, input=b"", capture_output=True, check=True)
    return 1 / (time.perf_counter() - started)


def peer_with_remote_experts(threads: int, rtt_s: float) -> float:
    with ExitStack() as stack:
        port = stack.enter_context(llama_cpp.rpc_server(threads))
        if rtt_s:
            port = stack.enter_context(delay_process(("127.0.0.1", port), rtt_s))
        placement = ("-rpc", f"127.0.0.1:{port}", "-ngl", 0, "-ot", f"_exps=RPC0[127.0.0.1:{port}]")
        return llama_cpp.bench("Q8_0", threads, "-p", 0, "-n", DECODED, *placement)


def bytes_per_token(pack: Pack) -> int:
    """The weights that decoding reads. Of an embedding that is not the head too, it reads none."""
    layers, ends = range(pack.layer_count), pack.ends()
    head = ends.head.kernel
    head_bytes = matrix_bytes(head.format, head.rows, head.cols)
    return pack.dense_bytes(layers) + pack.active_bytes(layers) + head_bytes


def multiply_adds_per_token(pack: Pack) -> int:
    """Of a prompt's products, which leave out the head."""
    layout, family = pack.experts, pack.family
    attention = 2 * family.hidden_size * (family.query_width + family.key_width)
    experts = layout.top_k * 3 * layout.shape.width * layout.shape.inner
    return pack.layer_count * (attention + experts)


# The cases. Each peer has the settings that were quickest for it.


def decoding(weights: Callable[[], Weights], engines: Engines) -> Case:
    files = weights()
    peers = engines.llama(files, "-n", DECODED), engines.ik(files, "-n", DECODED, *_IK_MERGING)
    model, read_bytes = engines.ours(files), bytes_per_token(open_pack(files.pack))
    return Case(
        partial(decode, model),
        *peers,
        lambda: machine.memory_bytes_s(engines.threads) / read_bytes,
    )


def prefilling(weights: Callable[[], Weights], count: int, engines: Engines) -> Case:
    files = weights()
    peers = engines.llama(files, "-p", count, "--no-warmup"), engines.ik(files, "-p", count)
    model, pack = engines.ours(files), open_pack(files.pack)
    bits, work = 4 if pack.quant == "q4s" else 8, multiply_adds_per_token(pack)
    return Case(
        partial(prefill, model, count),
        *peers,
        lambda: machine.multiply_adds_s(bits, engines.threads) / work,
    )


def decoding_deep(weights: Callable[[], Weights], depth: int, engines: Engines) -> Case:
    """Neither engine computes the prompt. Every round starts from what stands in for it."""
    files, prompt, count = weights(), tokens(depth), DECODED // 4
    env = skipping_prompts(Path(engines.stack.enter_context(tempfile.TemporaryDirectory())))
    # Only here is llama.cpp quicker without its default flash attention.
    theirs = engines.llama(files, "-n", count, "-d", depth, "-fa", 0, env=env)
    model = engines.ours(files)
    with mock.patch.object(PlainLayer, "run", fill_with_noise):
        run(model, prompt, 1)
    return Case(lambda: run(model, prompt, count + 1).decode_tok_s, theirs)


def four_conversations(engines: Engines) -> Case:
    model = engines.ours(granite("q8"))
    return Case(partial(decode_together, model, 4), partial(decode, model))


def starting(engines: Engines) -> Case:
    threads, files = engines.threads, granite("q8")
    ours = [*LUMABRI, "chat", "--local", GRANITE, "--prompt", "Hello", "--max-new", 1]
    theirs = [llama_cpp.tool("llama-completion"), "-m", files.gguf, "-t", threads]
    theirs += ["-p", "Hello", "-n", 1, "-c", 8192, "--jinja", "--single-turn", "--no-warmup"]
    return Case(partial(starts_per_s, ours, threads), partial(starts_per_s, theirs, threads))


def remote_experts(rtt_s: float, engines: Engines) -> Case:
    bench = Bench(engines.stack, granite("q8").pack, engines.threads)
    model = bench.chatter(bench.donor(rtt_s)).model
    return Case(partial(decode, model), partial(peer_with_remote_experts, engines.threads, rtt_s))


def all_cases() -> dict[str, Callable[[Engines], Case]]:
    cases = {
        "Qwen3 shape: decode": partial(decoding, real_shape),
        "Qwen3 shape: prefill 512": partial(prefilling, real_shape, 512),
        "Qwen3 shape: decode at 16,384": partial(decoding_deep, real_shape, 16_384),
    }
    for quant in ("q8", "q4", "q4s"):
        weights = partial(granite, quant)
        cases[f"Granite {quant}: decode"] = partial(decoding, weights)
        cases[f"Granite {quant}: prefill 512"] = partial(prefilling, weights, 512)
        cases[f"Granite {quant}: decode at 4,096"] = partial(decoding_deep, weights, 4096)
    return cases | {
        "Granite q8: prefill 4,096": partial(prefilling, partial(granite, "q8"), 4096),
        "Four conversations, against our one": four_conversations,
        "Starts to first token": starting,
        "Experts on a peer, 0 ms": partial(remote_experts, 0),
        "Experts on a peer, 2 ms": partial(remote_experts, 0.002),
    }


# Measuring and reporting

Rounds = dict[str, list[float]]
"""By the fields of a `Case`: the rate in each round."""


def measure(case: Case, rounds: int) -> Rounds:
    """The ceiling comes right after us, since it drifts too."""
    sides = [side for side in ("theirs", "ik", "ours", "ceiling") if getattr(case, side)]
    turns = [[getattr(case, side)() for side in sides] for _ in range(rounds)]
    return {side: [turn[i] for turn in turns] for i, side in enumerate(sides)}


def ratio(result: Rounds, side: str) -> float:
    return statistics.median(a / b for a, b in zip(result["ours"], result[side], strict=True))


def spread(rates: Sequence[float]) -> str:
    return f"{statistics.median(rates):.3g} ({min(rates):.3g}–{max(rates):.3g})"


def cells(result: Rounds) -> list[str]:
    """Ours, llama.cpp's, and the ratio."""
    return [spread(result["ours"]), spread(result["theirs"]), f"{ratio(result, 'theirs'):.2f}×"]


def table_row(name: str, result: Rounds) -> str:
    ik = [spread(result["ik"]), f"{ratio(result, 'ik'):.2f}×"] if "ik" in result else ["", ""]
    share = f"{ratio(result, 'ceiling'):.0%}" if "ceiling" in result else ""
    return f"| {' | '.join([name, *cells(result), *ik, share])} |"


def bars(results: dict[str, Rounds]) -> dict[str, float]:
    return {
        name + suffix: ratio(result, side)
        for name, result in results.items()
        for side, suffix in (("theirs", ""), ("ik", ", against ik"))
        if side in result
    }


def save(results: dict[str, Rounds], out: Path) -> None:
    about = {"processor": machine.processor(), **vars(kernels.describe())}
    out.parent.mkdir(parents=True, exist_ok=True)
    out.write_text(json.dumps({**about, "cases": results}, indent=1))
    out.with_suffix(".svg").write_text(chart.ratios(bars(results)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", metavar="REGEX", help="the cases to run")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--add", action="store_true", help="keep a case's earlier rounds too")
    parser.add_argument("--ik", type=Path, metavar="PATH", help="of ik_llama.cpp's llama-bench")
    parser.add_argument("--threads", type=int, default=kernels.describe().threads)
    parser.add_argument("--out", type=Path, default=Path("build/bench.json"))
    options, cases = parser.parse_args(), all_cases()
    if not (chosen := [name for name in cases if re.search(options.only, name)]):
        parser.error(f"--only matches none of: {'; '.join(cases)}")
    if options.ik and not options.ik.is_file():
        parser.error(f"there is no program at {options.ik}")
    llama_cpp.ensure_built()
    logging.disable(logging.WARNING)  # the notices of a first visit would break the table

    results = json.loads(options.out.read_text()).get("cases", {}) if options.out.exists() else {}
    print("| Case | Lumabri | llama.cpp | Ratio | ik_llama.cpp | Ratio | Of the ceiling |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for name, start in cases.items():
        if name in chosen:
            with ExitStack() as stack:
                new = measure(start(Engines(stack, options.threads, options.ik)), options.rounds)
            if options.add and results.get(name, {}).keys() == new.keys():
                new = {side: results[name][side] + new[side] for side in new}
            results[name] = new
            save({name: results[name] for name in cases if name in results}, options.out)
        if name in results:
            print(table_row(name, results[name]), flush=True)


if __name__ == "__main__":
    main()
