"""The figures that the simulation is told of this machine, with a pinned core for each machine.

None comes from a reply of the model that is predicted. They are a core's speed on that model's
weights, alone and beside another core; the time of a layer whose products are left out; and a
call's cost.
"""

import multiprocessing
import os
import statistics
import subprocess
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from lumabri import kernels
from lumabri.engine.fixture import real
from lumabri.engine.fixture.random_pack import write_random_pack
from lumabri.engine.pack import Pack
from lumabri.engine.run.experts import LocalExperts
from lumabri.engine.run.layers import LocalLayers
from lumabri.engine.run.products import LocalProducts
from lumabri.engine.seams import Feed, ProductCall
from lumabri.sizing.hardware import CallCost, Kernel, Machine
from lumabri.store.folder import Folder
from lumabri.swarm.peers.work import expert_work
from tests.support.chatter import Chatter
from tests.support.experts_suite import random_call
from tests.support.models import LASTING_HOME
from tests.support.swarm import Swarm

CALLED = real.config_of("Granite-3.1-1B-A400M", 1) | {"vocab_size": 1024}
READ_BYTES = 400e6  # This is more than the caches hold.
EXPERT_ROWS, DENSE_ROWS, PROMPT_ROWS, CALL_ROWS, CALLS = 16, 64, 128, 64, 30


@contextmanager
def pinned(cores):
    """The processes that are started meanwhile stay on these cores."""
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


def wired_port(stack, folder, port, rtt_s, bits_s):
    """One that leads to `port` over such a link, for as long as the `stack` lasts."""
    program, source = folder / "link", Path(__file__).with_name("link.c")
    if not program.exists():
        subprocess.run(["cc", "-O2", source, "-lm", "-o", program], check=True)
    command = [program, *map(str, (port, rtt_s, bits_s))]
    link = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    return int(stack.enter_context(link).stdout.readline())


def timed(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


class Hollow:
    """Experts and products that answer at once, with zeros."""

    def __init__(self, pack):
        self._pack = pack

    def start(self, call):
        if isinstance(call, ProductCall):
            outputs = self._pack.matrices.cut(call.matrix, call.slices).outputs
            return partial(np.zeros, (call.row_count, outputs), np.float32)
        return partial(np.zeros, (call.row_count, self._pack.experts.shape.width), np.int64)


class Core:
    """One thread's kernels on a pack's weights. Each method gives seconds for a byte and a row."""

    def __init__(self, pack_dir, seed):
        kernels.configure(None, 1)
        self._pack = pack = Pack(Folder(pack_dir, LASTING_HOME))
        self._experts, self._products = LocalExperts(pack), LocalProducts(pack)
        calls = int(-(-READ_BYTES // pack.active_bytes(pack.experts.layers[-1:])))
        self._calls = [random_call(pack, 1, seed * calls + n) for n in range(calls)]
        # The two cores take layers from opposite ends, so that neither reads for the other.
        self._layers = list(range(pack.layer_count + 1))[:: 1 if seed else -1]
        hollow = Hollow(pack)
        self._hollow = LocalLayers(pack, hollow, products=hollow)

    def experts(self):
        time_s = timed(lambda: [self._experts.start(call)() for call in self._calls])
        return time_s / self._pack.active_bytes(call.layer for call in self._calls)

    def experts_in_bulk(self):
        call = random_call(self._pack, EXPERT_ROWS)
        call = replace(call, experts=call.experts[:1].repeat(EXPERT_ROWS, axis=0))
        time_s = timed(self._experts.start(call))
        return time_s / self._pack.active_bytes([call.layer]) / EXPERT_ROWS

    def dense(self):
        sizes = np.cumsum(self._pack.slice_bytes.sum(axis=1)[self._layers])
        return self._multiply(self._layers[: np.searchsorted(sizes, READ_BYTES) + 1], 1)

    def dense_in_bulk(self):
        return self._multiply([self._pack.layer_count - 1], DENSE_ROWS)

    def layer(self):
        """Seconds for all in a layer that reads no weights."""
        return min(self._run_hollow(1) for _ in range(3))

    def row(self):
        """What each further row adds to that."""
        return (self._run_hollow(PROMPT_ROWS) - self.layer()) / (PROMPT_ROWS - 1)

    def _run_hollow(self, rows):
        carry = self._pack.ends().embed(np.arange(rows, dtype=np.int32))
        feeds = [Feed(self._hollow.open(), rows)]
        return timed(lambda: self._hollow.run(carry, feeds)) / self._pack.layer_count

    def _multiply(self, layers, rows):
        calls = [
            ProductCall(name, shape.encode(np.ones((rows, shape.groups, shape.cols), np.float32)))
            for name, (layer, shape, *_) in self._pack.matrices.items()
            if layer in layers
        ]
        time_s = timed(lambda: [self._products.start(call)() for call in calls])
        return time_s / self._pack.slice_bytes[layers].sum() / rows


class Caller:
    """Calls a peer on the other core. Both ends' caches are cold, as they are between layers."""

    def __init__(self, origin, home):
        self._chatter = Chatter(origin, home, wait=False, split="never")
        self._experts, self._thread = self._chatter.swarm.experts, ThreadPoolExecutor(1)
        self._weights = np.ones(4_000_000)

    def cost(self):
        """Replies do not run on the main thread, from which calls take a slower way."""
        return self._thread.submit(self._cost).result()

    def _cost(self):
        small, large = (random_call(self._chatter.pack, rows) for rows in (1, CALL_ROWS))
        send_s, receive_s = np.median([self._ends_s(small) for _ in range(CALLS)], axis=0)
        small_s = statistics.median(self._overhead_s(small) for _ in range(CALLS))
        large_s = statistics.median(self._overhead_s(large) for _ in range(3))
        wire_bytes = expert_work(self._chatter.layout, 0, CALL_ROWS - 1, 1, 1).wire_bytes
        serve_s = max(small_s - send_s - receive_s, 0)
        return CallCost(send_s, serve_s, receive_s, (large_s - small_s) / wire_bytes / 2)

    def _ends_s(self, call):
        """The reply arrives while this machine reads weights of its own."""
        self._weights.sum()
        began, finish = time.perf_counter(), self._experts.start(call)
        send_s = time.perf_counter() - began
        self._weights.sum()
        return send_s, timed(finish)

    def _overhead_s(self, call):
        self._weights.sum()
        began, finish = time.perf_counter(), self._experts.start(call)
        finish()
        elapsed_s, [answer] = time.perf_counter() - began, finish.args[0].answers
        return elapsed_s - answer.timing.compute_s


def _serve(pipe, kind, *arguments):
    worker = kind(*arguments)
    with suppress(EOFError):
        while method := pipe.recv():
            pipe.send(getattr(worker, method)())


class Gauge(ExitStack):
    """A machine's speed drifts, so `sample` it between the runs that it is to explain."""

    def __init__(self, pack_dir):
        super().__init__()
        with ExitStack() as on_failure:
            on_failure.callback(self.close)
            self._open(pack_dir)
            on_failure.pop_all()

    def _open(self, pack_dir):
        folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        first, second = sorted(os.sched_getaffinity(0))[:2]
        self._samples, swarm = defaultdict(list), self.enter_context(Swarm(folder))
        self._cores = [
            self._start(core, Core, pack_dir, seed) for seed, core in enumerate((first, second))
        ]
        write_random_pack(CALLED, "q4", folder / "called")
        with pinned([second]):
            origin = swarm.serve("--model", folder / "called", env={"LUMABRI_THREADS": 1})
        address = SimpleNamespace(address=origin.address)
        self._caller = self._start(first, Caller, address, swarm.new_home())
        self.sample()  # This reads and checks the weights.
        self.figures()

    def sample(self):
        for kind in "experts", "dense":
            [alone] = self._ask(self._cores[:1], kind)
            together = statistics.mean(self._ask(self._cores, kind))
            self._samples[kind].append(alone)
            self._samples[f"{kind}_crowding"].append(together / alone)
        for figure in "experts_in_bulk", "dense_in_bulk", "layer", "row":
            self._samples[figure] += self._ask(self._cores[:1], figure)
        self._samples["call"] += self._ask([self._caller], "cost")

    def figures(self):
        """The medians since it was last asked, as plain values for `simulated`."""
        samples, self._samples = self._samples, defaultdict(list)
        return {name: np.median(each, axis=0).tolist() for name, each in samples.items()}

    def _start(self, core, *arguments):
        spawn = multiprocessing.get_context("spawn")
        ours, theirs = spawn.Pipe()
        with pinned([core]):
            process = spawn.Process(target=_serve, args=(theirs, *arguments), daemon=True)
            process.start()
        theirs.close()
        self.callback(process.join)
        self.callback(process.kill)
        return ours

    def _ask(self, pipes, method):
        for pipe in pipes:
            pipe.send(method)
        return [pipe.recv() for pipe in pipes]


def simulated(figures):
    """The machine, with RAM to spare, and the cost of its calls."""
    experts, dense = (
        Kernel(
            1 / figures[kind],
            figures[kind] / figures[f"{kind}_in_bulk"],
            figures[f"{kind}_crowding"],
        )
        for kind in ("experts", "dense")
    )
    machine = Machine(1e12, experts, dense, layer_s=figures["layer"], row_s=figures["row"])
    return machine, CallCost(*figures["call"])
