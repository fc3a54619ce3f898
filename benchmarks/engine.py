"""Lumabri against a native llama.cpp on real Granite: `make bench`.

Each case is measured for both engines in turn, round after round, so that a busy neighbour slows
both. Every figure is a median, and a ratio is the median of the rounds' ratios.
"""

import argparse
import json
import logging
import re
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

import lumabri
from benchmarks import chart, machine
from benchmarks.executors import Bench
from lumabri import kernels
from lumabri.engine.model import Model
from lumabri.engine.packing import ensure_pack
from lumabri.settings import Settings
from tests.support import llama_cpp
from tests.support.delay import delay_process
from tests.support.models import GRANITE, LASTING_HOME, open_pack
from tests.support.swarm import LUMABRI, environment

DECODED = 64
_random = np.random.default_rng(0)


class Case(NamedTuple):
    """The measures are rates, so that higher is better."""

    name: str
    ours: Callable[[], float]
    theirs: Callable[[], float]
    ceiling: Callable[[], float] = lambda: 0  # what the machine would allow us, if that is known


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


def decode(model: Model, depth: int = 1, count: int = DECODED) -> float:
    return run(model, tokens(depth), count + 1).decode_tok_s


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


def local_cases(stack: ExitStack, threads: int) -> Iterator[Case]:
    settings = Settings(LASTING_HOME, threads=threads, speculate=False)
    for quant, peer_quant in llama_cpp.EQUIVALENT.items():
        model = stack.enter_context(lumabri.load(GRANITE, quant, settings=settings))
        prefill(model, 512)  # brings every expert into RAM
        peer = partial(llama_cpp.bench, peer_quant, threads)
        decoding, reading = partial(peer, "-p", 0, "-n", DECODED), partial(peer, "-n", 0, "-p")
        short = partial(decode, model), decoding, partial(decode_ceiling, quant, threads)
        yield Case(f"Decode, {quant}", *short)
        prompt = partial(prefill, model, 512), partial(reading, 512)
        yield Case(f"Prefill 512, {quant}", *prompt, partial(prefill_ceiling, quant, threads))
        # Only here is llama.cpp quicker without its default flash attention.
        deep = partial(decode, model, 4096), partial(decoding, "-d", 4096, "-fa", 0)
        yield Case(f"Decode at 4,096, {quant}", *deep)
        long = partial(prefill, model, 4096), partial(reading, 4096, "--no-warmup")
        yield Case(f"Prefill 4,096, {quant}", *long)
        if quant == "q8":
            together = partial(decode_together, model, 4), partial(decode, model)
            yield Case("Four conversations, against our one", *together)

    ours = [*LUMABRI, "chat", "--local", GRANITE, "--prompt", "Hello", "--max-new", 1]
    theirs = [llama_cpp.tool("llama-completion"), "-m", llama_cpp.gguf("Q8_0"), "-t", threads]
    theirs += ["-p", "Hello", "-n", 1, "-c", 8192, "--jinja", "--single-turn", "--no-warmup"]
    yield Case(
        "Starts to first token",
        *(partial(starts_per_s, c, threads) for c in (ours, theirs)),
    )


def peer_with_remote_experts(threads: int, rtt_s: float) -> float:
    with ExitStack() as stack:
        port = stack.enter_context(llama_cpp.rpc_server(threads))
        if rtt_s:
            port = stack.enter_context(delay_process(("127.0.0.1", port), rtt_s))
        placement = ("-rpc", f"127.0.0.1:{port}", "-ngl", 0, "-ot", f"_exps=RPC0[127.0.0.1:{port}]")
        return llama_cpp.bench("Q8_0", threads, "-p", 0, "-n", DECODED, *placement)


def remote_cases(stack: ExitStack, threads: int) -> Iterator[Case]:
    bench = Bench(stack, ensure_pack(GRANITE, "q8", LASTING_HOME), threads)
    for rtt_ms in (0, 2):
        model = bench.chatter(bench.donor(rtt_ms / 1000)).model
        theirs = partial(peer_with_remote_experts, threads, rtt_ms / 1000)
        yield Case(f"Experts on a peer, {rtt_ms} ms", partial(decode, model), theirs)


def per_token(quant: str) -> tuple[int, int]:
    """The bytes that decoding reads, and the multiply-adds of a prefill's products."""
    pack = open_pack(ensure_pack(GRANITE, quant, LASTING_HOME))
    layout, sizes = pack.experts, pack.store.sizes
    routes = len(layout.layers) * layout.top_k
    dense = sum(size for name, size in sizes.items() if name.startswith("dense-"))
    read = dense + sizes["ends.safetensors"] + routes * layout.shape.size_bytes
    return read, dense * 32 // 34 + routes * 3 * layout.shape.width * layout.shape.inner


def decode_ceiling(quant: str, threads: int) -> float:
    return machine.ceilings(threads).bytes_s / per_token(quant)[0]


def prefill_ceiling(quant: str, threads: int) -> float:
    return machine.ceilings(threads).macs_s / per_token(quant)[1]


def median_ratio(these: Sequence[float], those: Sequence[float]) -> float:
    return statistics.median(a / b for a, b in zip(these, those, strict=True))


def measure(case: Case, rounds: int) -> dict:
    turns = [(case.ceiling(), case.ours(), case.theirs()) for _ in range(rounds)]
    ceilings, ours, theirs = zip(*turns, strict=True)
    result = {"case": case.name, "ours": ours, "theirs": theirs}
    if all(ceilings):
        result |= {"ceilings": ceilings, "share": median_ratio(ours, ceilings)}
    return result | {"ratio": median_ratio(ours, theirs)}


def table_row(result: dict) -> str:
    rates = [
        f"{statistics.median(r):.4g} ({min(r):.4g}–{max(r):.4g})"
        for r in (result["ours"], result["theirs"])
    ]
    ratio = f"{result['ratio']:.2f}×"
    share = f"{result['share']:.0%}" if "share" in result else ""
    return f"| {' | '.join([result['case'], *rates, ratio, share])} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--long-rounds", type=int, default=3, help="for the cases of 4,096 tokens")
    parser.add_argument("--threads", type=int, default=kernels.describe().threads)
    parser.add_argument("--only", default="", metavar="REGEX", help="the cases to run")
    parser.add_argument("--out", type=Path, default=Path("build/bench.json"))
    options = parser.parse_args()
    llama_cpp.ensure_built()
    logging.disable(logging.WARNING)  # the notices of a first visit would break the table

    print("| Case | Lumabri | llama.cpp | Ratio | Of the ceiling |")
    print("|---|--:|--:|--:|--:|")
    results = []
    for cases in (local_cases, remote_cases):
        with ExitStack() as stack:
            for case in cases(stack, options.threads):
                if re.search(options.only, case.name):
                    rounds = options.long_rounds if "4,096" in case.name else options.rounds
                    results.append(measure(case, rounds))
                    print(table_row(results[-1]), flush=True)

    about = {"processor": machine.processor(), **vars(kernels.describe())}
    print("", about, sep="\n")
    options.out.parent.mkdir(parents=True, exist_ok=True)
    options.out.write_text(json.dumps({**about, "results": results}, indent=1))
    options.out.with_suffix(".svg").write_text(chart.ratios(results))


if __name__ == "__main__":
    main()
