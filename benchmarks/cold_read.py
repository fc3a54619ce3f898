"""How fast verified weights arrive: a real origin, loopback, TLS, and an empty home each time.

python -m benchmarks.cold_read [--mib 1024] [--runs 3]
"""

import argparse
import hashlib
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path

from lumabri.limits import MIB
from lumabri.settings import Settings
from lumabri.store.mirror import Mirror
from lumabri.store.source import Extent
from lumabri.swarm.peers.directory import Directory
from lumabri.swarm.weights.files import open_model
from lumabri.telemetry import Tally
from tests.support.swarm import Swarm


def sha256(size: int) -> float:
    block, started = os.urandom(MIB), time.perf_counter()
    for _ in range(size // MIB):
        hashlib.sha256(block).digest()
    return time.perf_counter() - started


def write(path: Path, size: int) -> float:
    """Every block differs, or the content-addressed store would download just one."""
    block, started = os.urandom(MIB - 8), time.perf_counter()
    with path.open("wb") as file:
        for number in range(size // MIB):
            file.write(number.to_bytes(8) + block)
        file.flush()
        os.fdatasync(file.fileno())
    return time.perf_counter() - started


def cold(tracker: str, use: Callable[[Mirror, int], None], size: int) -> float:
    """From before the first connection until every block is durable."""
    with tempfile.TemporaryDirectory() as home:
        settings, tally = Settings(Path(home), tracker=tracker), Tally()
        started = time.perf_counter()
        with (
            Directory(settings) as directory,
            closing(open_model(directory, None, settings, tally)) as mirror,
        ):
            use(mirror, size)
        elapsed = time.perf_counter() - started
    assert tally.read().bytes_fetched == size
    return elapsed


def fetch_whole(mirror: Mirror, size: int) -> None:
    mirror.fetch(Extent("weights", 0, size))


def read_in_order(mirror: Mirror, size: int) -> None:
    for offset in range(0, size, MIB):
        mirror.read(Extent("weights", offset, MIB))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mib", type=int, default=1024)
    parser.add_argument("--runs", type=int, default=3)
    options = parser.parse_args()
    size = options.mib * MIB
    with tempfile.TemporaryDirectory() as scratch, Swarm(scratch) as swarm:
        model = Path(scratch, "model")
        model.mkdir()
        write(model / "weights", size)
        tracker = swarm.serve("--model", model).invitation
        cases = {
            "Cold verified read, one range": partial(cold, tracker, fetch_whole),
            "Cold verified read, 1 MiB at a time": partial(cold, tracker, read_in_order),
            "SHA-256, one core": sha256,
            "Plain write and fdatasync": partial(write, Path(scratch, "plain")),
        }
        rounds = [[size / case(size) / 1e6 for case in cases.values()] for _ in range(options.runs)]
    print(f"| {options.mib} MiB, {options.runs} runs | Median MB/s | Range |\n|---|--:|--:|")
    for name, speeds in zip(cases, zip(*rounds, strict=True), strict=True):
        print(f"| {name} | {statistics.median(speeds):.0f} | {min(speeds):.0f}-{max(speeds):.0f} |")


if __name__ == "__main__":
    main()
