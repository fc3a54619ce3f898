"""One layer's experts on a GPU and on the processor, at DeepSeek V4's size with random weights."""

import argparse
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks.machine import processor
from lumabri import kernels
from lumabri.engine.fixture import real, tiny
from lumabri.engine.fixture.random_pack import write_random_pack
from lumabri.engine.run.device import DeviceExperts
from lumabri.engine.run.experts import LocalExperts
from lumabri.engine.seams import ExpertCall
from lumabri.errors import LumabriError
from lumabri.kernels.cuda import Runner, open_card
from tests.support.experts_suite import random_call
from tests.support.models import open_pack

TURNS = 6  # one-row calls that share no expert, so that no cache can hold their weights
MANY_ROWS = 64
QUANTS = {"mxfp4": ("q8", True), "q4": ("q4", False), "q8": ("q8", False)}


def bandwidth_bytes_s(card):
    """The datasheet's figure: two transfers for each tick of a clock that is given in kHz."""
    return 2e3 * card.properties["memoryClockRate"] * card.properties["memoryBusWidth"] / 8


def one_row_calls(pack):
    call = random_call(pack, 1)
    turns = np.arange(pack.experts.count, dtype=np.int32).reshape(TURNS, 1, -1)
    return [ExpertCall(call.layer, call.rows, experts, call.gates) for experts in turns]


def device_s(card, pack, calls, rounds):
    """The time between two events, for each call's launches."""
    from cupy import cuda

    layout, size_bytes = pack.experts, pack.experts.shape.size_bytes
    with ExitStack() as stack:
        stack.callback(card.free, base := card.allocate(layout.count * size_bytes))
        addresses = base + size_bytes * np.arange(layout.count, dtype=np.uint64)
        for expert, address in enumerate(addresses.tolist()):
            weights = pack.store.map(layout.extent(calls[0].layer, expert))
            card.upload(np.frombuffer(weights, np.uint8), address)
        runners = [stack.enter_context(closing(Runner(card, layout.shape))) for _ in calls]
        staged = [
            runner.stage(call.rows, addresses[call.experts], call.gates)
            for runner, call in zip(runners, calls, strict=True)
        ]
        stack.callback(card.unpin, ballast := card.pin(layout.count * size_bytes // 2))
        first, last, times = cuda.Event(), cuda.Event(), []
        for _ in range(1 + rounds):
            card.download(base, ballast)  # keeps the card busy until Python has queued the rest
            first.record(card.stream)
            for runner, call in zip(runners, staged, strict=True):
                runner.launch(call)
            last.record(card.stream)
            card.wait()
            times.append(cuda.get_elapsed_time(first, last) / 1e3 / len(calls))
    return median(times[1:])


def whole_call_s(experts, calls, rounds):
    """The time through the Experts seam, and the sums."""
    sums, times = [experts.start(call)() for call in calls], []
    for call in calls * rounds:
        began = time.perf_counter()
        experts.start(call)()
        times.append(time.perf_counter() - began)
    return median(times), sums


def measure(card, pack, rounds):
    """A row of the table."""
    layout, calls = pack.experts, one_row_calls(pack)
    kernels_s = device_s(card, pack, calls, rounds)
    speed_bytes_s = layout.top_k * layout.shape.size_bytes / kernels_s
    share = speed_bytes_s / bandwidth_bytes_s(card)
    row = f"{kernels_s * 1e6:>11.1f}{speed_bytes_s / 1e9:>7.0f}{share:>7.0%}"
    with closing(DeviceExperts(pack, card, card.room_bytes)) as device:
        for timed in (calls, [random_call(pack, MANY_ROWS)]):
            gpu_s, sums = whole_call_s(device, timed, rounds)
            cpu_s, right = whole_call_s(LocalExperts(pack), timed, rounds)
            if not np.array_equal(sums, right):
                sys.exit("the GPU's sums differ from the processor's")
            row += f"{gpu_s * 1e6:>10.0f}{cpu_s * 1e6:>10.0f}"
    return row


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--tiny", action="store_true", help="only check that this runs")
    options = parser.parse_args()
    config = tiny.CONFIGS["deepseek_v4"] if options.tiny else real.CONFIGS["DeepSeek-V4-Flash"]
    count = TURNS * config["num_experts_per_tok"]
    config = config | dict(num_hidden_layers=1, n_routed_experts=count, vocab_size=tiny.VOCAB_SIZE)

    card, build = open_card(), kernels.describe()
    print(f"GPU: {card.name}, {bandwidth_bytes_s(card) / 1e9:.0f} GB/s")
    print(f"CPU: {processor()}, {build.isa}, {build.threads} threads\n")
    print(f"{'':<7}{'one row, on the device':>25}{'one row, whole':>20}{MANY_ROWS:>8} rows, whole")
    print(f"{'format':<7}{'µs':>11}{'GB/s':>7}{'share':>7}", end="")
    print(f"{'GPU µs':>10}{'CPU µs':>10}" * 2)
    for name, (quant, mxfp4) in QUANTS.items():
        with tempfile.TemporaryDirectory() as scratch:
            pack = open_pack(write_random_pack(config, quant, Path(scratch, "pack"), mxfp4=mxfp4))
            with closing(pack.store):
                print(f"{name:<7}{measure(card, pack, options.rounds)}", flush=True)


if __name__ == "__main__":
    try:
        main()
    except LumabriError as error:
        sys.exit(str(error))
