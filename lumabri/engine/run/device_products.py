"""The Products seam on a GPU. Whatever the GPU cannot take runs on the processor."""

import logging
import threading
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from typing import NamedTuple

import numpy as np

from lumabri.bitset import Bitset
from lumabri.engine.pack import Pack
from lumabri.engine.pack.matrices import Piece
from lumabri.engine.run.products import LocalProducts
from lumabri.engine.run.vram_budget import suits_a_gpu
from lumabri.engine.seams import ProductCall
from lumabri.kernels import EVERY_SLICE, SLICES, Floats, Format
from lumabri.kernels.cuda import (
    Card,
    DensePlan,
    DenseRunner,
    DeviceError,
    PendingProduct,
    Vram,
    VramPiece,
    Workspace,
    examine_dense,
)

log = logging.getLogger(__name__)

_KEPT_DIVISIONS = 4096  # Callers choose the ranges, and there are 528 for each matrix.


@dataclass
class _InVram:
    """What the card has of one matrix."""

    slices: set[int] = field(default_factory=set)
    pieces: list[VramPiece] = field(default_factory=list)


class _Division(NamedTuple):
    """Who makes the outputs of some slices."""

    on_card: DensePlan
    on_processor: list[range]


def _runs(slices: range, is_chosen: Callable[[int], bool]) -> Iterator[range]:
    for chosen, run in groupby(slices, is_chosen):
        if chosen:
            numbers = list(run)
            yield range(numbers[0], numbers[-1] + 1)


class DeviceProducts:
    """A slice goes to VRAM when loaded or first used, if there is room, and frees its RAM."""

    def __init__(self, pack: Pack, card: Card, vram_bytes: int) -> None:
        self._pack, self._processor = pack, LocalProducts(pack)
        suited = {name: each for name, each in pack.matrices.items() if suits_a_gpu(each.shape)}
        formats = {format for each in suited.values() for _, format, _ in each.requests}
        formats = formats.union(pack.kept_formats) - {Format.F32}
        self._runner = DenseRunner(Workspace(card), formats)
        with ExitStack() as on_failure:
            on_failure.callback(self._runner.close)
            for format in formats:
                examine_dense(self._runner, format)
            on_failure.pop_all()
        self._vram = Vram(card, vram_bytes, slab_bytes=vram_bytes)
        self._in_vram = {name: _InVram() for name in suited}
        self._divisions: dict[tuple[str, range], _Division] = {}
        self._lock = threading.Lock()  # over all that is on the card
        self._has_failed = False

    def start(self, call: ProductCall) -> Callable[[], Floats]:
        if call.matrix not in self._in_vram:
            return self._processor.start(call)
        self._pack.matrices.check(call)
        key = call.matrix, call.slices
        if key not in self._divisions:
            self._fetch(*key)
        try:
            with self._lock:
                on_card, on_processor = self._divisions.get(key) or self._divide(*key)
                if on_card.launches:
                    pending = self._runner.start(on_card, call.rows)
                    return partial(self._finish, call, pending, on_processor)
        except DeviceError as error:
            self._report(error)
        return self._processor.start(call)

    def load(self, held: Bitset) -> None:
        """Upload now, as far as there is room. Slice `s` of layer `l` is `l * SLICES + s`."""
        for name in self._in_vram:
            of_layer = held.window(self._pack.matrices[name].layer * SLICES, SLICES)
            for slices in _runs(EVERY_SLICE, of_layer.__contains__):
                self._fetch(name, slices)
                with self._lock:
                    self._divide(name, slices)

    def unload(self) -> None:
        """Empty the VRAM, so that it fills again with the slices that are used from now on."""
        with self._lock, suppress(DeviceError):  # a card that has failed frees nothing
            self._forget()
            self._runner.card.wait()  # A pending product may be reading it.
            self._vram.clear()

    def close(self) -> None:
        with self._lock, suppress(DeviceError):
            self._forget()
            self._vram.close()
            self._runner.close()
        self._processor.close()

    def _finish(self, call: ProductCall, pending: PendingProduct, rest: list[range]) -> Floats:
        shape = self._pack.matrices[call.matrix].shape
        meanwhile = [self._processor.start(call.share(shape, slices))() for slices in rest]
        try:
            with self._lock:
                outputs = self._runner.finish(pending)
        except DeviceError as error:
            self._report(error)
            return self._processor.start(call)()
        for slices, part in zip(rest, meanwhile, strict=True):
            first = shape.outputs(slices).start - shape.outputs(call.slices).start
            outputs[:, first : first + part.shape[1]] = part
        shape.check(call.rows, outputs)
        return outputs

    def _fetch(self, name: str, slices: range) -> None:
        """This may take long, so the lock is not held for it."""
        self._pack.store.check(*(piece.extent for piece in self._pack.pieces(name, slices)))

    def _divide(self, name: str, slices: range) -> _Division:
        for absent in self._absent(name, slices):
            self._upload(name, absent)
        plan = DensePlan(self._pack.matrices[name].shape, slices, self._in_vram[name].pieces)
        if len(self._divisions) >= _KEPT_DIVISIONS:
            del self._divisions[next(iter(self._divisions))]
        self._divisions[name, slices] = _Division(plan, self._absent(name, slices))
        return self._divisions[name, slices]

    def _absent(self, name: str, slices: range) -> list[range]:
        """The runs of these slices that have outputs, and are not in VRAM."""
        shape, present = self._pack.matrices[name].shape, self._in_vram[name].slices
        return [run for run in _runs(slices, lambda n: n not in present) if shape.outputs(run)]

    def _upload(self, name: str, slices: range) -> None:
        """As many of them as fit."""

        def overflows(last: int) -> bool:
            pieces = self._pack.pieces(name, range(slices.start, last + 1))
            return not self._vram.fits(sum(piece.extent.size for piece in pieces))

        slices = slices[: bisect_left(slices, True, key=overflows)]
        try:
            pieces = [self._add(piece) for piece in self._pack.pieces(name, slices)]
        except DeviceError as error:
            log.warning("further dense weights are multiplied on the processor: %s", error)
            return
        self._in_vram[name].slices.update(slices)
        self._in_vram[name].pieces += pieces

    def _add(self, piece: Piece) -> VramPiece:
        address = self._vram.add(np.frombuffer(self._pack.store.map(piece.extent), np.uint8))
        self._pack.store.release(piece.extent)
        return VramPiece(address, piece.format, range(piece.first, piece.first + piece.rows))

    def _forget(self) -> None:
        self._in_vram = {name: _InVram() for name in self._in_vram}
        self._divisions = {}

    def _report(self, error: DeviceError) -> None:
        """Only the first, since a card that has died fails in a different way at each step."""
        if not self._has_failed:
            self._has_failed = True
            log.warning("products that fail on the GPU run on the processor: %s", error)
