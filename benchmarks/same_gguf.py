"""Lumabri against a native llama.cpp on the same GGUF files of real Granite.

The method is that of `benchmarks.engine`. The first run quantises and packs each file.
"""

import argparse
from functools import partial

import lumabri
from benchmarks.engine import DECODED, Case, cells, decode, measure, prefill
from lumabri import kernels
from lumabri.settings import Settings
from tests.support import llama_cpp
from tests.support.models import LASTING_HOME

PROMPT_TOKENS = 256


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="*", default=["Q4_K_M", "Q2_K"])
    parser.add_argument("--rounds", type=int, default=5, help="of decode; prefill has half as many")
    parser.add_argument("--threads", type=int, default=kernels.describe().threads)
    options = parser.parse_args()
    llama_cpp.ensure_built()
    settings = Settings(LASTING_HOME, threads=options.threads, speculate=False)

    print("| Case | Lumabri | llama.cpp | Ratio |")
    print("|---|--:|--:|--:|")
    for kind in options.types:
        with lumabri.load(llama_cpp.ensure_quantised(kind), settings=settings) as model:
            prefill(model, PROMPT_TOKENS)  # brings every expert into RAM
            peer = partial(llama_cpp.bench, kind, options.threads)
            decoding = partial(decode, model), partial(peer, "-p", 0, "-n", DECODED)
            reading = (
                partial(prefill, model, PROMPT_TOKENS),
                partial(peer, "-n", 0, "-p", PROMPT_TOKENS),
            )
            for name, case, rounds in (
                ("Decode", Case(*decoding), options.rounds),
                (f"Prefill {PROMPT_TOKENS}", Case(*reading), -(-options.rounds // 2)),
            ):
                row = f"{name}, {kind}", *cells(measure(case, rounds))
                print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
