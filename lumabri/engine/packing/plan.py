"""What a pack will hold, worked out from the config alone."""

import math
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lumabri.engine import families
from lumabri.engine.family import Expert
from lumabri.engine.pack import lay_out_experts
from lumabri.engine.pack.layout import ENDS_FILE, QUANTS, dense_file, expert_file
from lumabri.engine.pack.tensor_file import DTYPES, make_header
from lumabri.engine.weights import Tensor, Weights, stacked_shape
from lumabri.kernels import Format, Matrix
from lumabri.kernels.tiles import matrix_bytes


class StackedMatrix(NamedTuple):
    format: Format
    parts: tuple[Tensor, ...]
    size_bytes: int


@dataclass
class DenseFilePlan:
    """A `WeightSource` that hands out blanks, and so learns what belongs in one dense file."""

    matrices: dict[str, StackedMatrix] = field(default_factory=dict)
    arrays: dict[Tensor, str] = field(default_factory=dict)

    def matrix(self, key: str, format: Format, parts: tuple[Tensor, ...]) -> Matrix:
        rows, cols = stacked_shape(parts)
        self.matrices[key] = StackedMatrix(format, parts, size := matrix_bytes(format, rows, cols))
        return Matrix(format, rows, cols, np.broadcast_to(np.uint8(0), size))

    def array(self, tensor: Tensor, dtype: str) -> NDArray[Any]:
        self.arrays[tensor] = dtype
        return np.zeros(tensor.shape, DTYPES[dtype])

    @property
    def header(self) -> bytes:
        """Matrices go first: their sizes keep every one of them on a cache line."""
        matrices = {key: ("U8", (stack.size_bytes,)) for key, stack in self.matrices.items()}
        arrays = {tensor.name: (dtype, tensor.shape) for tensor, dtype in self.arrays.items()}
        return make_header({**matrices, **arrays})

    @property
    def size_bytes(self) -> int:
        arrays = sum(4 * math.prod(tensor.shape) for tensor in self.arrays)
        return len(self.header) + sum(stack.size_bytes for stack in self.matrices.values()) + arrays


class Plan:
    """`names` are the checkpoint's tensors. With `mxfp4`, its experts stay as they are."""

    def __init__(
        self, config: Mapping[str, Any], quant: str, names: Container[str] = (), mxfp4: bool = False
    ) -> None:
        self.config, self.quant, self._names = config, quant, names
        self.family = family = families.from_config(config)
        dense_format, expert_format = QUANTS[quant]
        keep = mxfp4 and expert_format != Format.F32
        self.experts = lay_out_experts(family, Format.MXFP4 if keep else expert_format)
        self.expert_files = {expert_file(layer): layer for layer in self.experts.layers}

        self.dense_files = {ENDS_FILE: DenseFilePlan()}
        family.ends(Weights(self.dense_files[ENDS_FILE], dense_format))
        for layer in range(family.num_hidden_layers):
            self.dense_files[dense_file(layer)] = recorder = DenseFilePlan()
            family.layer(Weights(recorder, dense_format), layer)

        self.sizes = {name: file.size_bytes for name, file in self.dense_files.items()}
        self.sizes |= dict.fromkeys(self.expert_files, self.experts.file_bytes)

    @property
    def tables(self) -> set[str]:
        """The names of the tensors that hold integers."""
        arrays = (item for file in self.dense_files.values() for item in file.arrays.items())
        return {tensor.name for tensor, dtype in arrays if dtype == "I32"}

    def experts_of(self, file: str) -> Iterator[Expert]:
        layer = self.expert_files[file]
        return (self.family.expert(layer, n, self._names) for n in range(self.experts.count))

    def tensors_of(self, file: str) -> dict[str, Tensor]:
        """The checkpoint's tensors that go into a file."""
        if file in self.expert_files:
            parts = [t for e in self.experts_of(file) for t in (e.gate, e.up, e.down, *e.biases)]
        else:
            dense = self.dense_files[file]
            parts = [*(t for stack in dense.matrices.values() for t in stack.parts), *dense.arrays]
        return {part.name: part for part in parts}
