"""The Products seam on this machine's processor."""

import threading
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from lumabri.engine.pack import Pack
from lumabri.engine.pack.matrices import Piece
from lumabri.engine.seams import ProductCall
from lumabri.kernels import Floats, Matrix, Multiplier

# Callers choose the ranges, of which a matrix has 528, and each takes an object for each group.
_KEPT_GROUPS = 16_384


class _Mapped(NamedTuple):
    multiplier: Multiplier
    surplus: int  # This many of its outputs come before the wanted ones.
    groups: int


class LocalProducts:
    """Fetches and checks each slice on first use, and no other part of its file."""

    def __init__(self, pack: Pack) -> None:
        self._pack = pack
        self._mapped: dict[tuple[str, range], _Mapped] = {}
        self._kept_groups = 0
        self._lock = threading.Lock()

    def start(self, call: ProductCall) -> Callable[[], Floats]:
        self._pack.matrices.check(call)
        return partial(self._run, call)

    def close(self) -> None:
        self._mapped, self._kept_groups = {}, 0

    def _run(self, call: ProductCall) -> Floats:
        key = call.matrix, call.slices
        if not (mapped := self._mapped.get(key)):
            mapped = self._map(*key)
            with self._lock:
                if self._mapped.setdefault(key, mapped) is mapped:
                    self._kept_groups += mapped.groups
                while self._kept_groups > _KEPT_GROUPS:
                    self._kept_groups -= self._mapped.pop(next(iter(self._mapped))).groups
        outputs = mapped.multiplier(call.rows)
        return outputs[:, mapped.surplus :].copy() if mapped.surplus else outputs

    def _map(self, name: str, slices: range) -> _Mapped:
        shape, pieces = self._pack.matrices[name].shape, self._pack.pieces(name, slices)
        self._pack.store.check(*(piece.extent for piece in pieces))
        groups: dict[int, Matrix] = {}
        for piece in reversed(pieces):
            group = piece.first // shape.rows
            groups[group] = self._matrix(piece, shape.cols, groups.get(group))
        surplus = shape.outputs(slices).start - pieces[0].first
        multiplier = Multiplier([groups[n] for n in sorted(groups)])
        return _Mapped(multiplier, surplus, len(groups))

    def _matrix(self, piece: Piece, cols: int, below: Matrix | None) -> Matrix:
        panels = np.frombuffer(self._pack.store.map(piece.extent), np.uint8)
        return Matrix(piece.format, piece.rows, cols, panels, below)
