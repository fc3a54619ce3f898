"""A GPU beside the processor, with random weights at real sizes: experts, products and replies."""

import argparse
import logging
import sys
import tempfile
import time
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks.machine import processor
from lumabri import kernels
from lumabri.engine.fixture import real, tiny
from lumabri.engine.fixture.random_pack import write_random_pack
from lumabri.engine.run import vram_budget
from lumabri.engine.run.device_experts import DeviceExperts
from lumabri.engine.run.device_products import DeviceProducts
from lumabri.engine.run.experts import LocalExperts
from lumabri.engine.run.layers import LocalLayers
from lumabri.engine.run.products import LocalProducts
from lumabri.engine.seams import ExpertCall, Feed
from lumabri.errors import LumabriError
from lumabri.kernels import EVERY_SLICE
from lumabri.kernels.cuda import (
    DensePlan,
    DenseRunner,
    ExpertRunner,
    VramPiece,
    Workspace,
    open_card,
)
from lumabri.kernels.cuda.exam import uploaded
from tests.support.experts_suite import random_call
from tests.support.models import open_pack
from tests.support.products_suite import random_product

TURNS = 6  # one-row calls that share no weights, so that no cache can hold them
MANY_ROWS = 64
QUANTS = {"mxfp4": ("q8", True), "q4s": ("q4s", False), "q4": ("q4", False), "q8": ("q8", False)}
BALLAST_BYTES = 200_000_000  # more than a card's cache, and milliseconds on its bus


def bandwidth_bytes_s(card):
    """The datasheet's figure: two transfers for each tick of a clock that is given in kHz."""
    return 2e3 * card.properties["memoryClockRate"] * card.properties["memoryBusWidth"] / 8


def stored(pack, extent):
    return np.frombuffer(pack.store.map(extent), np.uint8)


@contextmanager
def random_pack(config, quant, mxfp4=False):
    with tempfile.TemporaryDirectory() as scratch:
        pack = open_pack(write_random_pack(config, quant, Path(scratch, "pack"), mxfp4=mxfp4))
        with closing(pack.store):
            yield pack


class Bench:
    def __init__(self, card, rounds, ballast_bytes):
        self.card, self.rounds = card, rounds
        self._ballast = card.allocate(ballast_bytes), card.pin(ballast_bytes)

    def on_device(self, launches, size_bytes):
        """The columns for the time between two events. Each launch reads so many bytes."""
        from cupy import cuda

        card, first, last, times = self.card, cuda.Event(), cuda.Event(), []
        for _ in range(1 + self.rounds):
            card.download(*self._ballast)  # keeps the card busy until Python has queued the rest
            first.record(card.stream)
            for launch in launches:
                launch()
            last.record(card.stream)
            card.wait()
            times.append(cuda.get_elapsed_time(first, last) / 1e3 / len(launches))
        speed_bytes_s = size_bytes / (time_s := median(times[1:]))
        share = speed_bytes_s / bandwidth_bytes_s(card)
        return f"{time_s * 1e6:>11.1f}{speed_bytes_s / 1e9:>7.0f}{share:>7.0%}"

    def whole(self, workers, calls):
        """The columns for the time through a seam, on the GPU and then on the processor."""
        columns, results = "", set()
        for worker in workers:
            results.add(b"".join(worker.start(call)().tobytes() for call in calls))
            times = []
            for call in calls * self.rounds:
                began = time.perf_counter()
                worker.start(call)()
                times.append(time.perf_counter() - began)
            columns += f"{median(times) * 1e6:>10.0f}"
        if len(results) > 1:
            sys.exit("the GPU's results differ from the processor's")
        return columns

    def experts(self, pack):
        card, layout, call = self.card, pack.experts, random_call(pack, 1)
        turns = np.arange(layout.count, dtype=np.int32).reshape(TURNS, 1, -1)
        calls = [ExpertCall(call.layer, call.rows, experts, call.gates) for experts in turns]
        with ExitStack() as stack:
            weights = [stored(pack, layout.extent(call.layer, n)) for n in range(layout.count)]
            addresses = np.array(stack.enter_context(uploaded(card, weights)), np.uint64)
            launches = []
            for each in calls:
                runner = ExpertRunner(stack.enter_context(closing(Workspace(card))), layout.shape)
                staged = runner.stage(each.rows, addresses[each.experts], each.gates)
                launches.append(partial(runner.launch, staged))
            row = self.on_device(launches, layout.top_k * layout.shape.size_bytes)
        with closing(DeviceExperts(pack, card, card.room_bytes)) as device:
            workers = device, LocalExperts(pack)
            many = random_call(pack, MANY_ROWS)
            return row + self.whole(workers, calls) + self.whole(workers, [many])

    def products(self, pack, names, device):
        """`names` are of matrices that are alike."""
        card, shape = self.card, pack.matrices[names[0]].shape
        calls = [random_product(pack, name, 1)[1] for name in names]
        with ExitStack() as stack:
            formats = {p.format for name in names for p in pack.pieces(name, EVERY_SLICE)}
            launches = []
            for call in calls:
                pieces = pack.pieces(call.matrix, EVERY_SLICE)
                weights = [stored(pack, piece.extent) for piece in pieces]
                addresses = stack.enter_context(uploaded(card, weights))
                places = [
                    VramPiece(address, piece.format, range(piece.first, piece.first + piece.rows))
                    for address, piece in zip(addresses, pieces, strict=True)
                ]
                workspace = stack.enter_context(closing(Workspace(card)))
                runner = DenseRunner(workspace, formats)
                plan = DensePlan(shape, EVERY_SLICE, places)
                launches.append(partial(runner.launch, plan, runner.stage(plan, call.rows)))
            row = self.on_device(launches, sum(each.nbytes for each in weights))
        workers, many = (device, LocalProducts(pack)), random_product(pack, names[0], MANY_ROWS)[1]
        return row + self.whole(workers, calls) + self.whole(workers, [many])

    def passes(self, pack, experts, products):
        """Tokens a second in a prompt and then one at a time, and all the logits."""
        layers, ends = LocalLayers(pack, experts, products=products), pack.ends()
        ids = np.arange(MANY_ROWS + self.rounds, dtype=np.int32)
        for _ in range(2):  # The first uploads the weights.
            state, logits, times = layers.open(), b"", []
            for first, last in pairwise([0, *range(MANY_ROWS, len(ids) + 1)]):
                began = time.perf_counter()
                carry = layers.run(ends.embed(ids[first:last]), [Feed(state, last - first)])
                final = {name: rows[-1:] for name, rows in carry.items()}
                row = layers.run_head(ends.logits, final, [])
                times.append(time.perf_counter() - began)
                logits += row.tobytes()
        return f"{MANY_ROWS / times[0]:>12.0f}{1 / median(times[1:]):>12.1f}", logits


def print_heading(title):
    print(
        f"\n{'':<32}{'one row, on the device':>25}{'one row, whole':>20}{MANY_ROWS:>8} rows, whole"
    )
    print(f"{title:<32}{'µs':>11}{'GB/s':>7}{'share':>7}" + f"{'GPU µs':>10}{'CPU µs':>10}" * 2)


def print_experts(bench, config, quants):
    count = TURNS * config["num_experts_per_tok"]
    config = config | dict(num_hidden_layers=1, n_routed_experts=count, vocab_size=tiny.VOCAB_SIZE)
    print_heading("DeepSeek V4's experts")
    for name in quants:
        with random_pack(config, *QUANTS[name]) as pack:
            print(f"{name:<32}{bench.experts(pack)}", flush=True)


def print_products(bench, pack, device):
    alike = {}
    for name, matrix in pack.matrices.items():
        if vram_budget.suits_a_gpu(matrix.shape):
            alike.setdefault(name.rsplit(".", 1)[-1], []).append(name)
    print_heading(f"Qwen3-30B-A3B's matrices, {pack.quant}")
    for kind, names in alike.items():
        shape = pack.matrices[names[0]].shape
        title = f"{kind}, {shape.rows} by {shape.cols}"
        print(f"{title:<32}{bench.products(pack, names, device)}", flush=True)


def print_passes(bench, pack, products):
    print(f"\n{f'{pack.layer_count} layers, tokens a second':<32}{'prefill':>12}{'decode':>12}")
    with closing(DeviceExperts(pack, bench.card, bench.card.room_bytes)) as experts:
        cases = {
            "all on the processor": (LocalExperts(pack), None),
            "dense matrices on the GPU": (LocalExperts(pack), products),
            "experts too": (experts, products),
        }
        results = set()
        for title, workers in cases.items():
            columns, logits = bench.passes(pack, *workers)
            results.add(logits)
            print(f"{title:<32}{columns}", flush=True)
    if len(results) > 1:
        sys.exit("the GPU's logits differ from the processor's")


class _Stop(logging.Handler):
    """A card that fails would otherwise be timed by the processor's speed."""

    def emit(self, record):
        sys.exit(record.getMessage())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--tiny", action="store_true", help="only check that this runs")
    options = parser.parse_args()
    logging.getLogger("lumabri").addHandler(_Stop(logging.WARNING))
    card, build = open_card(), kernels.describe()
    print(f"GPU: {card.name}, {bandwidth_bytes_s(card) / 1e9:.0f} GB/s")
    print(f"CPU: {processor()}, {build.isa}, {build.threads} threads")
    if options.tiny:
        vram_budget.LEAST_WEIGHTS = 0
        bench, config = Bench(card, options.rounds, 4096), tiny.CONFIGS["qwen3_moe"]
        print_experts(bench, tiny.CONFIGS["deepseek_v4"], ["q4s"])
    else:
        bench = Bench(card, options.rounds, BALLAST_BYTES)
        config = real.config_of("Qwen3-30B-A3B", TURNS)
        print_experts(bench, real.CONFIGS["DeepSeek-V4-Flash"], QUANTS)
    for quant in ["q4s"] if options.tiny else ["q4s", "q4"]:
        with random_pack(config, quant) as pack:
            products = DeviceProducts(pack, card, vram_budget.wanted_vram_bytes(pack))
            with closing(products):
                print_products(bench, pack, products)
                print_passes(bench, pack, products)


if __name__ == "__main__":
    try:
        main()
    except LumabriError as error:
        sys.exit(str(error))
