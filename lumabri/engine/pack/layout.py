"""The files of a pack, and where each expert is in them. docs/packs.md describes the format."""

from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import accumulate

import numpy as np

from lumabri.bitset import Bitset
from lumabri.engine.pack.tensor_file import make_header
from lumabri.engine.seams import ExpertCall
from lumabri.errors import BadInput
from lumabri.kernels import ExpertShape, Format
from lumabri.limits import MAX_EXPERTS_PER_ROW, MAX_ROWS_PER_CALL
from lumabri.store.source import Extent

PACK_VERSION = 1
KEPT_PACK_VERSION = 2  # of a pack that names its matrices' formats
DESCRIPTION_FILE = "pack.json"
ENDS_FILE = "ends.safetensors"
HEAD_PREFIX = "head-"  # A draft head's files are named as the trunk's, after this.

# The formats of dense weights and of experts. A dense matrix may name another, as most do in q4s.
QUANTS = {
    "q8": (Format.Q8, Format.Q8),
    "q4": (Format.Q8, Format.Q4),
    "q4s": (Format.Q8, Format.K4),
    "f32": (Format.F32, Format.F32),
}

_CALL_DTYPES = tuple(map(np.dtype, (np.uint8, np.int32, np.float32)))


def dense_file(layer: int) -> str:
    return f"dense-{layer:03}.safetensors"


def expert_file(layer: int) -> str:
    return f"experts-{layer:03}.safetensors"


@cache
def _expert_header(count: int, size_bytes: int) -> bytes:
    return make_header({"experts": ("U8", (count, size_bytes))})


@dataclass(frozen=True)
class ExpertLayout:
    layers: tuple[int, ...]  # those that have experts
    count: int  # in each
    top_k: int
    shape: ExpertShape  # of the largest experts; the others differ in their formats alone
    other_shapes: Mapping[int, ExpertShape] = field(default_factory=dict)  # by layer
    prefix: str = ""  # of the files' names

    def file(self, layer: int) -> str:
        return self.prefix + expert_file(layer)

    def shape_of(self, layer: int) -> ExpertShape:
        return self.other_shapes.get(layer, self.shape)

    @property
    def formats(self) -> set[Format]:
        return {f for shape in (self.shape, *self.other_shapes.values()) for f in shape.formats}

    def header(self, layer: int) -> bytes:
        """An expert file starts with this, so nobody has to fetch it to find an expert."""
        return _expert_header(self.count, self.shape_of(layer).size_bytes)

    def file_bytes(self, layer: int) -> int:
        return len(self.header(layer)) + self.all_of(layer).size

    def extent(self, layer: int, expert: int) -> Extent:
        size = self.shape_of(layer).size_bytes
        return Extent(self.file(layer), len(self.header(layer)) + expert * size, size)

    def all_of(self, layer: int) -> Extent:
        """The extent of every expert of a layer."""
        size = self.count * self.shape_of(layer).size_bytes
        return Extent(self.file(layer), len(self.header(layer)), size)

    @cached_property
    def mean_bytes(self) -> int:
        """Of one expert."""
        return sum(self.shape_of(layer).size_bytes for layer in self.layers) // len(self.layers)

    def most_bytes(self, experts: Bitset) -> list[int]:
        """At index n, the most that any n of these experts take."""
        sizes: list[int] = []
        for layer in self.layers:
            held = experts.window(layer * self.count, self.count)
            sizes += [self.shape_of(layer).size_bytes] * len(held)
        return [0, *accumulate(sorted(sizes, reverse=True))]

    def sponsor(self, layer: int) -> int:
        """The layer that this one is held with: the first from it on with experts, or the last."""
        return self.layers[min(bisect_left(self.layers, layer), len(self.layers) - 1)]

    def check(self, call: ExpertCall) -> None:
        """Refuse a malformed call."""
        self.check_shape(call)
        self.shape.check(self.count, call.rows, call.experts, call.gates)

    def check_shape(self, call: ExpertCall) -> None:
        rows, experts, gates = call.rows, call.experts, call.gates
        if call.layer not in self.layers:
            raise BadInput(
                f"layer {call.layer} has no experts; "
                f"this model has them in layers {self.layers[0]} to {self.layers[-1]}"
            )
        if (
            (rows.dtype, experts.dtype, gates.dtype) != _CALL_DTYPES
            or experts.ndim != 2
            or gates.shape != experts.shape
            or rows.shape != (len(experts), self.shape.row_bytes)
        ):
            raise BadInput(
                f"the call's shape is wrong; send {self.shape.row_bytes} bytes a row, "
                "and the same number of experts and of gates for each row"
            )
        count, slots = experts.shape
        if not (0 < count <= MAX_ROWS_PER_CALL and 0 < slots <= MAX_EXPERTS_PER_ROW):
            raise BadInput(
                f"the call has {count} rows of {slots} experts; "
                f"send 1 to {MAX_ROWS_PER_CALL} rows of 1 to {MAX_EXPERTS_PER_ROW}"
            )
