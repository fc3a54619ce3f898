"""Opening a pack: a model in the kernels' own layout, so that loading it is mapping it."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lumabri.engine import families
from lumabri.engine.family import Ends, Family, Layer
from lumabri.engine.pack.layout import (
    DESCRIPTION_FILE,
    ENDS_FILE,
    PACK_VERSION,
    QUANTS,
    ExpertLayout,
    dense_file,
    expert_file,
)
from lumabri.engine.pack.tensor_file import DTYPES, read_header
from lumabri.engine.weights import Tensor, Weights, stacked_shape
from lumabri.errors import BadInput
from lumabri.kernels import Format, Matrix
from lumabri.kernels.tiles import matrix_bytes
from lumabri.limits import MAX_EXPERTS_PER_LAYER, MAX_EXPERTS_PER_ROW, MAX_HEADER_BYTES, MAX_LAYERS
from lumabri.store.source import Extent, Store


def is_pack(sizes: Mapping[str, int]) -> bool:
    return DESCRIPTION_FILE in sizes


def is_expert_file(name: str) -> bool:
    return name.startswith("experts-") and name.endswith(".safetensors")


def lay_out_experts(family: Family, format: Format) -> ExpertLayout:
    """Also refuses a config whose numbers make no mixture."""
    layers, count, top_k, shape = family.mixture()
    if not (
        layers
        and family.num_hidden_layers <= MAX_LAYERS
        and 0 < top_k <= min(count, MAX_EXPERTS_PER_ROW)
        and count <= MAX_EXPERTS_PER_LAYER
        and min(shape.width, shape.inner, family.vocab_size) > 0
    ):
        raise BadInput(
            f"config.json asks for {top_k} of {count} experts of size {shape.width} by "
            f"{shape.inner} in {len(layers)} layers, which cannot run; see docs/limits.md"
        )
    return ExpertLayout(tuple(layers), count, top_k, replace(shape, format=format))


class Pack:
    """Reads only the description when made. Weights are fetched as they are asked for."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.quant, expert_format, self.config = _read_description(store)
        self.family = families.from_config(self.config)
        self.family_name: str = self.config["model_type"]
        self.layer_count = self.family.num_hidden_layers
        self.vocab_size = self.family.logit_count
        self.max_context = self.family.max_position_embeddings
        self.experts = lay_out_experts(self.family, expert_format)
        for file in (ENDS_FILE, *map(dense_file, range(self.layer_count))):
            if file not in store.sizes:
                raise _damaged(f"{file} is missing")
        for file in map(expert_file, self.experts.layers):
            if store.sizes.get(file) != self.experts.file_bytes:
                raise _damaged(f"{file} is missing or truncated")

    def dense_extent(self, layer: int) -> Extent:
        return self._whole(dense_file(layer))

    def ends(self) -> Ends:
        return self.family.ends(self._weights(ENDS_FILE))

    def layer(self, index: int) -> Layer:
        return self.family.layer(self._weights(dense_file(index)), index)

    def _whole(self, file: str) -> Extent:
        return Extent(file, 0, self.store.sizes[file])

    def _weights(self, file: str) -> Weights:
        return Weights(_MappedFile(file, self.store.map(self._whole(file))), QUANTS[self.quant][0])


class _MappedFile:
    """The `WeightSource` of a pack."""

    def __init__(self, name: str, view: memoryview) -> None:
        self._name, self._view = name, view
        self._entries = read_header(name, len(view), lambda at, size: bytes(view[at : at + size]))

    def matrix(self, key: str, format: Format, parts: tuple[Tensor, ...]) -> Matrix:
        rows, cols = stacked_shape(parts)
        panels = self.array(Tensor(key, (matrix_bytes(format, rows, cols),)), "U8")
        return Matrix(format, rows, cols, panels)

    def array(self, tensor: Tensor, dtype: str) -> NDArray[Any]:
        entry = self._entries.get(tensor.name)
        if (
            entry is None
            or entry[:2] != (dtype, tensor.shape)
            or entry.offset % 4
            or not entry.size
        ):
            raise _damaged(f"{tensor.name} in {self._name} is missing or misshapen")
        data = self._view[entry.offset : entry.offset + entry.size]
        return np.frombuffer(data, DTYPES[dtype]).reshape(entry.shape)


def _read_description(store: Store) -> tuple[str, Format, dict[str, Any]]:
    if not is_pack(store.sizes):
        raise BadInput(
            "this model is plain files and not a pack, so Lumabri's engine cannot run it; "
            "serve a Hugging Face checkpoint, or use `lumabri run`"
        )
    size = min(store.sizes[DESCRIPTION_FILE], MAX_HEADER_BYTES)
    try:
        description = json.loads(store.read(Extent(DESCRIPTION_FILE, 0, size)))
        if description["version"] > PACK_VERSION:
            raise BadInput("this pack was made by a newer Lumabri; upgrade to use it")
        quant, experts = description["quant"], Format[description["experts"].upper()]
        if (QUANTS[quant][0] == Format.F32) != (experts == Format.F32):
            raise ValueError
        return quant, experts, dict(description["config"])
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise _damaged(f"{DESCRIPTION_FILE} cannot be read") from None


def _damaged(why: str) -> BadInput:
    return BadInput(f"the pack is damaged: {why}; delete it, and pack the model again")
