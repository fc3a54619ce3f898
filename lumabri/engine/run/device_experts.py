"""The Experts seam on a GPU. Whatever the GPU cannot take runs on the processor."""

import logging
import threading
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from dataclasses import replace

import numpy as np

from lumabri.engine.pack import Pack
from lumabri.engine.run.expert_ram import RamBudget
from lumabri.engine.run.experts import LocalExperts
from lumabri.engine.seams import NO_EXPERT, ExpertCall, Sums
from lumabri.kernels.cuda import Card, DeviceError, ExpertRunner, Vram, Workspace, examine_experts
from lumabri.telemetry import Notice

log = logging.getLogger(__name__)


class DeviceExperts:
    """An expert goes to VRAM when it is loaded or first used, while there is room.

    None is evicted for another: the processor runs an expert sooner than the bus can carry it.
    """

    def __init__(
        self, pack: Pack, card: Card, vram_bytes: int, ram_bytes: RamBudget = None
    ) -> None:
        self._store, self._layout = pack.store, pack.experts
        shape, layers, count = pack.experts.shape, pack.experts.layers, pack.experts.count
        if vram_bytes < shape.size_bytes:
            raise DeviceError(
                f"the {card.name} has no room for one expert of {shape.size_bytes / 1e6:.3g} MB; "
                "close other programs that use it, raise LUMABRI_VRAM_GB, or use --device cpu"
            )
        self._workspace = Workspace(card)
        shapes = {layer: pack.experts.shape_of(layer) for layer in layers}
        runners = {each: ExpertRunner(self._workspace, each) for each in set(shapes.values())}
        with ExitStack() as on_failure:
            on_failure.callback(self._workspace.close)
            for runner in runners.values():
                examine_experts(runner)
            on_failure.pop_all()
        self._runners = {layer: runners[shapes[layer]] for layer in layers}
        self._vram = Vram(card, min(vram_bytes, len(layers) * count * shape.size_bytes))
        self._processor = LocalExperts(pack, ram_bytes)
        # 0 for an expert that is not in VRAM. The extra entry is the one that NO_EXPERT indexes.
        self._addresses = {layer: np.zeros(count + 1, np.uint64) for layer in layers}
        self._lock = threading.Lock()  # over all that is on the card
        self._failing = Notice(log)

    def start(self, call: ExpertCall) -> Callable[[], Sums]:
        self._layout.check(call)
        return lambda: self._run(call)

    def load(self, layer: int, experts: Iterable[int]) -> None:
        """Bring experts to this disk, and into VRAM and then RAM as far as each goes."""
        experts = list(experts)
        self._upload(layer, experts)
        self._processor.load(layer, [e for e in experts if not self._addresses[layer][e]])

    def unload(self, layer: int, experts: Iterable[int]) -> None:
        """Give back their VRAM or RAM. They still run if asked to."""
        experts, addresses = list(experts), self._addresses[layer]
        with self._lock:
            for expert in experts:
                if addresses[expert]:
                    self._vram.remove(int(addresses[expert]), self._size_bytes(layer))
                    addresses[expert] = 0
        self._processor.unload(layer, experts)

    def close(self) -> None:
        with self._lock, suppress(DeviceError):  # a card that has failed frees nothing
            for addresses in self._addresses.values():
                addresses[:] = 0
            self._vram.close()
            self._workspace.close()
        self._processor.close()

    def _run(self, call: ExpertCall) -> Sums:
        runner = self._runners[call.layer]
        if self._vram.fits(self._size_bytes(call.layer)):
            absent = call.experts[self._addresses[call.layer][call.experts] == 0]
            self._upload(call.layer, sorted(set(absent.tolist()) - {NO_EXPERT}))
        try:
            with self._lock:
                weights = self._addresses[call.layer][call.experts]
                if weights.any():
                    staged = runner.start(call.rows, weights, call.gates)
                    rest = np.where(weights, np.int32(NO_EXPERT), call.experts)
                    if (rest == NO_EXPERT).all():
                        return runner.finish(staged)
                    meanwhile = self._processor.start(replace(call, experts=rest))()
                    return meanwhile + runner.finish(staged)
        except DeviceError as error:
            self._failing.say(f"calls that fail on the GPU run on the processor: {error}")
        return self._processor.start(call)()

    def _size_bytes(self, layer: int) -> int:
        return self._runners[layer].shape.size_bytes

    def _upload(self, layer: int, experts: list[int]) -> None:
        addresses = self._addresses[layer]
        extents = {e: self._layout.extent(layer, e) for e in experts if not addresses[e]}
        if extents:
            self._store.check(*extents.values())
        for expert, extent in extents.items():
            weights = np.frombuffer(self._store.map(extent), np.uint8)
            with self._lock:
                if not self._vram.fits(extent.size):
                    return
                try:
                    addresses[expert] = addresses[expert] or self._vram.add(weights)
                except DeviceError as error:
                    log.warning("further experts run on the processor: %s", error)
                    return
            self._store.release(extent)
