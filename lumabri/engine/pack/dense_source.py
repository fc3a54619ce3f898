"""One file of dense weights, as its header describes it."""

from collections.abc import Collection
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lumabri.engine.pack.bands import Band, bands_of, matrix_of
from lumabri.engine.pack.description import damaged, label
from lumabri.engine.pack.tensor_file import DTYPES, read_header
from lumabri.engine.weights import Tensor
from lumabri.kernels import Format, Matrix
from lumabri.store.source import Extent, Store


class DenseFile:
    """The `WeightSource` of a pack. Only `matrix` and `array` fetch more than the header."""

    def __init__(self, store: Store, name: str, kept: Collection[Format]) -> None:
        self._store, self._name = store, name
        self._entries = read_header(
            name, store.sizes[name], lambda offset, size: store.read(Extent(name, offset, size))
        )
        self._kept = {label(format): format for format in kept}
        # A matrix in formats of its own is named KEY:FORMAT,FORMAT, with one for each part.
        self._labels = dict(name.split(":", 1) for name in self._entries if ":" in name)

    def locate(
        self, key: str, format: Format, parts: tuple[Tensor, ...]
    ) -> tuple[list[Band], Extent]:
        formats = [format] * len(parts)
        if labels := self._labels.get(key):
            formats = [self._kept[name] for name in labels.split(",") if name in self._kept]
            if len(formats) != len(parts):
                raise damaged(f"{key} in {self._name} has the wrong formats")
            key = f"{key}:{labels}"
        bands = bands_of(formats, parts)
        return bands, self._extent(Tensor(key, (sum(band.size_bytes for band in bands),)), "U8")

    def matrix(self, key: str, format: Format, parts: tuple[Tensor, ...]) -> Matrix:
        bands, extent = self.locate(key, format, parts)
        return matrix_of(bands, self._values(extent, "U8"))

    def array(self, tensor: Tensor, dtype: str) -> NDArray[Any]:
        return self._values(self._extent(tensor, dtype), dtype).reshape(tensor.shape)

    def _extent(self, tensor: Tensor, dtype: str) -> Extent:
        entry = self._entries.get(tensor.name)
        if (
            entry is None
            or entry[:2] != (dtype, tensor.shape)
            or entry.offset % 4
            or not entry.size
        ):
            raise damaged(f"{tensor.name} in {self._name} is missing or misshapen")
        return Extent(self._name, entry.offset, entry.size)

    def _values(self, extent: Extent, dtype: str) -> NDArray[Any]:
        return np.frombuffer(self._view[extent.offset :][: extent.size], DTYPES[dtype])

    @cached_property
    def _view(self) -> memoryview:
        return self._store.map(Extent(self._name, 0, self._store.sizes[self._name]))
