"""The Experts seam on a GPU. Whatever the GPU cannot take runs on the processor."""

import logging
import threading
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from dataclasses import replace

import numpy as np

from lumabri.engine.pack import Pack
from lumabri.engine.pack.layout import QUANTS, ExpertLayout
from lumabri.engine.run.expert_ram import RamBudget
from lumabri.engine.run.experts import LocalExperts
from lumabri.engine.run.layers import Workers
from lumabri.engine.seams import NO_EXPERT, ExpertCall, Sums
from lumabri.errors import BadInput
from lumabri.kernels import Format
from lumabri.kernels.cuda import Card, DeviceError, Runner, Vram, check_format, examine, open_card
from lumabri.settings import Settings
from lumabri.telemetry import Notice

log = logging.getLogger(__name__)


def spare_vram_bytes(settings: Settings) -> int:
    """The VRAM for experts, which is none on the processor. Raises if the device is unusable."""
    if settings.device == "cpu":
        return 0
    if settings.device != "cuda":
        raise BadInput(f"there is no device {settings.device!r}; use cpu or cuda")
    card = open_card()
    if settings.vram_gb is not None:
        return min(card.room_bytes, int(settings.vram_gb * 1e9))
    if card.shares_ram:  # which would be counted twice
        raise BadInput(
            f"the {card.name}'s memory is this machine's RAM; "
            "divide it with LUMABRI_VRAM_GB and LUMABRI_RAM_GB"
        )
    return card.room_bytes


def check_device(settings: Settings, quant: str | None) -> None:
    """Packing and fetching may take hours, so refuse before them what would fail after."""
    if settings.device == "cuda" and (formats := QUANTS.get((quant or "").lower())):
        _, of_experts = formats
        check_format(of_experts)
    spare_vram_bytes(settings)


def stays_on_processor(layout: ExpertLayout) -> bool:
    """A GPU has kernels for Lumabri's own formats and MXFP4, one at a time."""
    first, *others = layout.formats
    return bool(others) or first not in (Format.F32, Format.Q8, Format.Q4, Format.MXFP4)


class OwnWorkers(Workers):
    """This machine's, which their opener closes."""

    experts: "LocalExperts | DeviceExperts"

    def close(self) -> None:
        if self.products:
            self.products.close()
        self.experts.close()


def open_workers(
    pack: Pack, settings: Settings, ram_bytes: RamBudget, dense_bytes: int | None = None
) -> OwnWorkers:
    """Both seams, on the device that the settings name. `ram_bytes` is the experts' budget.

    A machine that holds only some of the dense weights says how many `dense_bytes` at most.
    """
    return OwnWorkers(open_experts(pack, settings, ram_bytes))


def open_experts(
    pack: Pack, settings: Settings, ram_bytes: RamBudget
) -> "LocalExperts | DeviceExperts":
    """The pack's experts, on the device that the settings name."""
    vram_bytes = spare_vram_bytes(settings)
    if settings.device == "cpu":
        return LocalExperts(pack, ram_bytes)
    if stays_on_processor(pack.experts):
        log.warning("a GPU has no kernels for this model's formats, so the processor runs it")
        return LocalExperts(pack, ram_bytes)
    experts = DeviceExperts(pack, open_card(), vram_bytes, ram_bytes)
    log.warning(
        "--device cuda is experimental; the %s passed the known-answer test, and has room for "
        "%d experts",
        open_card().name,
        vram_bytes // pack.experts.shape.size_bytes,
    )
    return experts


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
        self._runner = Runner(card, shape)
        with ExitStack() as on_failure:
            on_failure.callback(self._runner.close)
            examine(self._runner)
            on_failure.pop_all()
        slots = min(vram_bytes // shape.size_bytes, len(layers) * count)
        self._vram = Vram(card, shape.size_bytes, slots)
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
                    self._vram.remove(int(addresses[expert]))
                    addresses[expert] = 0
        self._processor.unload(layer, experts)

    def close(self) -> None:
        with self._lock, suppress(DeviceError):  # a card that has failed frees nothing
            for addresses in self._addresses.values():
                addresses[:] = 0
            self._vram.close()
            self._runner.close()

    def _run(self, call: ExpertCall) -> Sums:
        if self._vram.has_room:
            absent = call.experts[self._addresses[call.layer][call.experts] == 0]
            self._upload(call.layer, sorted(set(absent.tolist()) - {NO_EXPERT}))
        try:
            with self._lock:
                weights = self._addresses[call.layer][call.experts]
                if weights.any():
                    staged = self._runner.start(call.rows, weights, call.gates)
                    rest = np.where(weights, np.int32(NO_EXPERT), call.experts)
                    if (rest == NO_EXPERT).all():
                        return self._runner.finish(staged)
                    meanwhile = self._processor.start(replace(call, experts=rest))()
                    return meanwhile + self._runner.finish(staged)
        except DeviceError as error:
            self._failing.say(f"calls that fail on the GPU run on the processor: {error}")
        return self._processor.start(call)()

    def _upload(self, layer: int, experts: list[int]) -> None:
        addresses = self._addresses[layer]
        extents = {e: self._layout.extent(layer, e) for e in experts if not addresses[e]}
        if extents:
            self._store.check(*extents.values())
        for expert, extent in extents.items():
            weights = np.frombuffer(self._store.map(extent), np.uint8)
            with self._lock:
                if not self._vram.has_room:
                    return
                try:
                    addresses[expert] = addresses[expert] or self._vram.add(weights)
                except DeviceError as error:
                    log.warning("further experts run on the processor: %s", error)
                    return
            self._store.release(extent)
