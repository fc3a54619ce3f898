"""What the shim costs: a warm 4 KiB `pread`, and a cold sequential read over loopback with TLS."""

import argparse
import logging
import os
import shutil
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from statistics import median

from lumabri.store.source import Extent
from tests.support.mount import MIB, mounted
from tests.support.swarm import Swarm

ROUNDS = 5


@contextmanager
def cold_mount(address, folder):
    """Already connected, with the hash list and first block here, so only the flow is timed."""
    with mounted(address, folder / "home") as mount:
        mount.mirror.fetch(Extent("weights", 0, 1))
        yield mount
    shutil.rmtree(folder / "home")


def run_reader(folder, mount, mode, *arguments):
    command = [folder / "shim", mode, mount.vroot / "weights", *map(str, arguments)]
    output = subprocess.check_output(command, env=mount.environment, text=True)
    return [[float(number) for number in line.split()] for line in output.splitlines()]


def warm(address, folder, size_bytes):
    print(f"{'warm 4 KiB pread':<40}{'shim ns':>10}{'native ns':>12}{'ratio':>8}")
    with cold_mount(address, folder) as mount:
        # While a block is missing, every read goes through the shim's own code.
        most = size_bytes - MIB
        for name, here, span in [
            ("one page, file incomplete", most, 4096),
            (f"random in {most // MIB} MiB, file incomplete", most, most),
            (f"random in {most // MIB} MiB, file complete", size_bytes, most),
        ]:
            mount.checked.check(Extent("weights", 0, here))
            os.sync()
            rounds = run_reader(folder, mount, "warm", folder / "model/weights", span)
            shim_ns, native_ns = map(median, zip(*rounds, strict=True))
            print(f"{name:<40}{shim_ns:>10.0f}{native_ns:>12.0f}{shim_ns / native_ns:>8.2f}")


def cold(address, folder, size_bytes):
    def store_s(mount):
        start_s = time.perf_counter()
        mount.mirror.fetch(Extent("weights", 0, size_bytes))
        return time.perf_counter() - start_s

    ways = {
        "the store, in one fetch": store_s,
        "the shim, 128 KiB a call": lambda mount: run_reader(folder, mount, "cold", 1 << 17)[0][0],
        "the shim, 4 KiB a call": lambda mount: run_reader(folder, mount, "cold", 4096)[0][0],
    }
    speeds = {name: [] for name in ways}
    for _ in range(ROUNDS):
        for name, seconds in ways.items():
            with cold_mount(address, folder) as mount:
                speeds[name].append((size_bytes - MIB) / seconds(mount) / 1e6)
    store = median(speeds["the store, in one fetch"])
    print(f"\n{f'cold read of {size_bytes // MIB} MiB':<40}{'MB/s':>10}{'of the store':>20}")
    for name, speed in speeds.items():
        print(f"{name:<40}{median(speed):>10.0f}{median(speed) / store:>20.0%}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mib", type=int, default=384, help="the file's size")
    size_mib = parser.parse_args().mib
    logging.disable(logging.WARNING)  # each new home would say whom it trusts
    with tempfile.TemporaryDirectory() as name, Swarm(folder := Path(name)) as swarm:
        source = Path(__file__).with_suffix(".c")
        subprocess.run(["gcc", "-O2", source, "-o", folder / "shim"], check=True)
        (folder / "model").mkdir()
        with (folder / "model/weights").open("wb") as file:
            for _ in range(size_mib):
                file.write(os.urandom(MIB))
        address = swarm.serve("--model", folder / "model").address
        warm(address, folder, size_mib * MIB)
        cold(address, folder, size_mib * MIB)


if __name__ == "__main__":
    main()
