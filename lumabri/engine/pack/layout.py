"""The files of a pack, and where each expert is in them. docs/packs.md describes the format."""

from bisect import bisect_left
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lumabri.engine.pack.tensor_file import make_header
from lumabri.engine.seams import ExpertCall
from lumabri.errors import BadInput
from lumabri.kernels import ExpertShape, Format
from lumabri.limits import MAX_EXPERTS_PER_ROW, MAX_ROWS_PER_CALL
from lumabri.store.source import Extent

PACK_VERSION = 1
DESCRIPTION_FILE = "pack.json"
ENDS_FILE = "ends.safetensors"

# The formats of dense weights and of experts.
QUANTS = {
    "q8": (Format.Q8, Format.Q8),
    "q4": (Format.Q8, Format.Q4),
    "f32": (Format.F32, Format.F32),
}

_CALL_DTYPES = tuple(map(np.dtype, (np.uint8, np.int32, np.float32)))


def dense_file(layer: int) -> str:
    return f"dense-{layer:03}.safetensors"


def expert_file(layer: int) -> str:
    return f"experts-{layer:03}.safetensors"


@dataclass(frozen=True)
class ExpertLayout:
    layers: tuple[int, ...]  # those that have experts
    count: int  # in each
    top_k: int
    shape: ExpertShape

    @cached_property
    def header(self) -> bytes:
        """Every expert file starts with this, so nobody has to fetch it to find an expert."""
        return make_header({"experts": ("U8", (self.count, self.shape.size_bytes))})

    @property
    def file_bytes(self) -> int:
        return len(self.header) + self.count * self.shape.size_bytes

    def extent(self, layer: int, expert: int) -> Extent:
        size = self.shape.size_bytes
        return Extent(expert_file(layer), len(self.header) + expert * size, size)

    def all_of(self, layer: int) -> Extent:
        """The extent of every expert of a layer."""
        return Extent(expert_file(layer), len(self.header), self.count * self.shape.size_bytes)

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
