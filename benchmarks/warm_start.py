"""A warm start to first token, and decoding, against another release, in alternating runs.

python -m benchmarks.warm_start --release CHECKOUT [--model ID|DIR] [--rounds 9]

CHECKOUT is a built clone of the release. It packs the model and fills the mirror, and both sides
then use those very files. Each run is a whole `lumabri chat` process.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.support.models import GRANITE
from tests.support.swarm import LUMABRI, Server, environment

REPLY = ("--prompt", "Hello", "--temperature", 0, "--date", "2026-01-01", "--json")
STORY = ("--prompt", "Tell me a long story.")


def run(command, home, *words):
    """The seconds that a command took, and what it printed."""
    started = time.perf_counter()
    result = subprocess.run(
        [*command, *map(str, words)],
        env=environment(home, own_code(command) | {"LUMABRI_THREADS": None}, defaults=True),
        capture_output=True,
        text=True,
    )
    if result.returncode:
        sys.exit(result.stderr)
    return time.perf_counter() - started, result.stdout


def own_code(command):
    """A PYTHONPATH that names this checkout would make the release run our code."""
    return {"PYTHONPATH": os.environ.get("PYTHONPATH", "") if command == LUMABRI else ""}


def compare(name, sides, home, source, options):
    def chat(side, *flags):
        seconds, output = run(side, home, "chat", *source, *REPLY, *flags)
        return seconds, json.loads(output)

    once_s = [chat(side, "--max-new", 1)[0] for side in sides]
    starts, speeds = [], []
    for number in range(options.rounds):
        order = -1 if number % 2 else 1
        first = [chat(side, "--max-new", 1) for side in sides[::order]][::order]
        long = [chat(side, *STORY, "--max-new", options.tokens) for side in sides[::order]][::order]
        for pair in (first, long):
            assert len({reply["logits_sha256"] for _, reply in pair}) == 1
            assert not any(reply["bytes_fetched"] for _, reply in pair)
        starts.append([seconds for seconds, _ in first])
        speeds.append([reply["decode_tok_s"] for _, reply in long])
    print(f"| {name}: the first start after an upgrade, s | | {once_s[1]:.3g} | |")
    for what, pairs in (("start to first token, s", starts), ("decode, tokens/s", speeds)):
        cells = [
            f"{statistics.median(side):.3g} ({min(side):.3g}–{max(side):.3g})"
            for side in zip(*pairs, strict=True)
        ]
        ratio = statistics.median(ours / theirs for theirs, ours in pairs)
        print(f"| {name}: {what} | {' | '.join(cells)} | {ratio:.2f}× |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--release", type=Path, required=True, metavar="CHECKOUT")
    parser.add_argument("--model", default=GRANITE)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--tokens", type=int, default=128, help="how many to decode")
    options = parser.parse_args()
    release = (str(options.release.absolute() / ".venv/bin/lumabri"),)
    sides = [release, LUMABRI]
    with tempfile.TemporaryDirectory() as scratch:
        local, chatter = Path(scratch, "local"), Path(scratch, "chatter")
        pack = run(release, local, "pack", options.model)[1].strip()
        print("| Median (range) | The release | This checkout | Ratio |\n|---|--:|--:|--:|")
        compare("Local pack", sides, local, ("--local", options.model), options)

        serve = ("serve", "--model", pack, "--no-exec", "--listen", "127.0.0.1", "--port", "0")
        log = Path(scratch, "origin.log")
        origin = Server([*release, *serve], local, own_code(release), log, defaults=True)
        try:
            source = ("--tracker", origin.wait_until_ready().invitation, "--experts", "local")
            for prompt in (("--max-new", 1), (*STORY, "--max-new", options.tokens)):
                run(release, chatter, "chat", *source, *REPLY, *prompt)
            compare("Warm mirror", sides, chatter, source, options)
        finally:
            origin.stop()


if __name__ == "__main__":
    main()
