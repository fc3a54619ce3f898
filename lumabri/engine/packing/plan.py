"""What a pack will hold, worked out from the config alone."""

import math
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lumabri.engine import families
from lumabri.engine.family import Ends, Expert
from lumabri.engine.heads.head import Head
from lumabri.engine.pack import PackedHead, is_head_file, lay_out_experts, quant_name
from lumabri.engine.pack.bands import Band, bands_of, matrix_of
from lumabri.engine.pack.description import Description, ExpertFormats, HeadDescription, label
from lumabri.engine.pack.layout import ENDS_FILE, QUANTS, ExpertLayout, dense_file, expert_file
from lumabri.engine.pack.tensor_file import DTYPES, make_header
from lumabri.engine.packing.widths import narrowed_format
from lumabri.engine.weights import Tensor, Weights
from lumabri.kernels import Format, Matrix

KeptFormat = Callable[[Tensor], Format | None]
"""The format that holds a matrix's codes as they were published, if it has any."""


def nothing_kept(tensor: Tensor) -> None:
    return None


class StackedMatrix(NamedTuple):
    parts: tuple[Tensor, ...]
    bands: list[Band]
    size_bytes: int


@dataclass
class DenseFilePlan:
    """A `WeightSource` that hands out blanks, and so learns what belongs in one dense file."""

    own_format: KeptFormat = nothing_kept  # of a matrix that is not in the usual one
    matrices: dict[str, StackedMatrix] = field(default_factory=dict)
    arrays: dict[Tensor, str] = field(default_factory=dict)
    named_formats: set[Format] = field(default_factory=set)

    def matrix(self, key: str, format: Format, parts: tuple[Tensor, ...]) -> Matrix:
        formats = [_format_for(part, format, self.own_format) for part in parts]
        if set(formats) != {format}:
            key = f"{key}:{','.join(map(label, formats))}"
            self.named_formats.update(formats)
        bands = bands_of(formats, parts)
        size_bytes = sum(band.size_bytes for band in bands)
        self.matrices[key] = StackedMatrix(parts, bands, size_bytes)
        return matrix_of(bands, np.broadcast_to(np.uint8(0), size_bytes))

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
    """`names` are the checkpoint's tensors. What is not `kept` gets the formats of `quant`.

    With `mxfp4`, the experts are taken to have been published in that format.
    """

    def __init__(
        self,
        config: Mapping[str, Any],
        quant: str,
        names: Container[str] = (),
        mxfp4: bool = False,
        kept: KeptFormat = nothing_kept,
        head: Head | None = None,
    ) -> None:
        self.config, self.quant, self._names, self._kept = config, quant, names, kept
        self.family = family = families.from_config(config)
        dense_format, expert_format = QUANTS[quant]
        if mxfp4 and expert_format != Format.F32:
            expert_format = Format.MXFP4

        layers = lay_out_experts(family, expert_format).layers
        by_layer = [self._formats_of(family.expert(n, 0, names), expert_format) for n in layers]
        self.experts = lay_out_experts(family, by_layer)
        self.expert_files = {expert_file(layer): layer for layer in self.experts.layers}

        self.dense_files = {ENDS_FILE: DenseFilePlan(self._dense_format)}
        ends = family.ends(Weights(self.dense_files[ENDS_FILE], dense_format))
        for layer in range(family.num_hidden_layers):
            self.dense_files[dense_file(layer)] = recorder = DenseFilePlan(self._dense_format)
            family.layer(Weights(recorder, dense_format), layer)

        self.sizes = {name: file.size_bytes for name, file in self.dense_files.items()}
        self.sizes |= {file: self.experts.file_bytes(n) for file, n in self.expert_files.items()}
        named = set[Format]().union(*(file.named_formats for file in self.dense_files.values()))
        self.description = Description.of(quant, config, by_layer, named)
        self.quant_name = quant_name(quant, self.experts, self.description.kept)
        self.head = self._add_head(head, ends, expert_format) if head else None

    @property
    def tables(self) -> set[str]:
        """The names of the tensors that hold integers."""
        arrays = (item for file in self.dense_files.values() for item in file.arrays.items())
        return {tensor.name for tensor, dtype in arrays if dtype == "I32"}

    def layout_of(self, file: str) -> ExpertLayout:
        head = self.head
        return head.experts if head and head.experts and is_head_file(file) else self.experts

    def experts_of(self, file: str) -> Iterator[Expert]:
        layer = self.expert_files[file]
        owner = self.head.design if self.head and is_head_file(file) else self.family
        return (owner.expert(layer, n, self._names) for n in range(self.experts.count))

    def tensors_of(self, file: str) -> dict[str, Tensor]:
        """The checkpoint's tensors that go into a file."""
        if file in self.expert_files:
            parts = [t for e in self.experts_of(file) for t in (e.gate, e.up, e.down, *e.biases)]
        else:
            dense = self.dense_files[file]
            parts = [*(t for stack in dense.matrices.values() for t in stack.parts), *dense.arrays]
        return {part.name: part for part in parts}

    def _dense_format(self, tensor: Tensor) -> Format | None:
        return self._kept(tensor) or (narrowed_format(tensor) if self.quant == "q4s" else None)

    def _formats_of(self, expert: Expert, usual: Format) -> ExpertFormats:
        gate, up, down = (_format_for(matrix, usual, self._kept) for matrix in expert[:3])
        return gate, up, down

    def _add_head(self, design: Head, ends: Ends, expert_format: Format) -> PackedHead:
        """Nothing else in the pack depends on it."""
        files = [DenseFilePlan(self._dense_format) for _ in range(design.layers)]
        design.build([Weights(file, QUANTS[self.quant][0]) for file in files], ends, None)
        layers = range(design.layers if design.HAS_EXPERTS else 0)
        firsts = (design.expert(layer, 0, self._names) for layer in layers)
        experts = [self._formats_of(first, expert_format) for first in firsts]
        named = set[Format]().union(*experts, *(file.named_formats for file in files))
        described = HeadDescription(design.KIND, design.layers, experts, named)
        self.description = self.description._replace(head=described)

        head = PackedHead.of(design, described)
        for name, file in zip(head.dense_files, files, strict=True):
            self.dense_files[name], self.sizes[name] = file, file.size_bytes
        if layout := head.experts:
            self.expert_files |= head.expert_files
            self.sizes |= {name: layout.file_bytes(n) for name, n in head.expert_files.items()}
        return head


def _format_for(tensor: Tensor, usual: Format, kept: KeptFormat) -> Format:
    """F32 holds any published values exactly, so nothing is kept in its place."""
    return usual if usual == Format.F32 else kept(tensor) or usual
