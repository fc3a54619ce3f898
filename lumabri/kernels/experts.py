"""Routed experts: their shape, their bytes, and running a layer of them."""

import math
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lumabri.kernels.formats import BLOCK, Format
from lumabri.kernels.library import Floats, check, ffi, floats, native, pointer, require
from lumabri.kernels.rows import encode_rows, encoded_bytes
from lumabri.kernels.tiles import Bytes, blocks_of, matrix_bytes, pad


class ActivationKind(IntEnum):
    """In the order of `lk_activation_kind`; c/expert_math.h has the formulas."""

    SWIGLU = 0
    GPT_OSS = 1
    SITU = 2
    GELU = 3


@dataclass(frozen=True)
class Activation:
    kind: ActivationKind = ActivationKind.SWIGLU
    gate_limit: float = math.inf
    up_limit: float = math.inf

    def __call__(self, gate_up: Floats) -> Floats:
        """Combine the two halves of each row of a dense MLP."""
        rows, both = gate_up.shape
        require(both % 2 == 0)
        out = np.empty((rows, both // 2), np.float32)
        native.lib.lk_activate(self.struct, floats(gate_up), rows, both // 2, floats(out))
        return out

    @cached_property
    def struct(self) -> Any:
        return ffi.new("lk_activation *", (self.kind, self.gate_limit, self.up_limit))


@dataclass(frozen=True)
class ExpertShape:
    """All that a machine must know to run a layer's experts."""

    width: int
    inner: int
    activation: Activation = Activation()
    biased: bool = False
    format: Format = Format.Q8
    up_format: Format | None = None  # where these differ from `format`, which is then the gate's
    down_format: Format | None = None

    @property
    def formats(self) -> tuple[Format, Format, Format]:
        return self.format, self.up_format or self.format, self.down_format or self.format

    def stored_as(self, gate: Format, up: Format, down: Format) -> "ExpertShape":
        """Rows travel as floats to F32 and as codes to any other, so F32 does not mix."""
        require(len({format == Format.F32 for format in (gate, up, down)}) == 1)
        up_format, down_format = (None if other == gate else other for other in (up, down))
        return replace(self, format=gate, up_format=up_format, down_format=down_format)

    @cached_property
    def size_bytes(self) -> int:
        inner, width = BLOCK * blocks_of(self.inner), BLOCK * blocks_of(self.width)
        biases = 4 * (2 * inner + width) if self.biased else 0
        gate, up, down = self.formats
        into_inner = matrix_bytes(gate, inner, width) + matrix_bytes(up, inner, width)
        return into_inner + matrix_bytes(down, width, inner) + biases

    @cached_property
    def row_bytes(self) -> int:
        return encoded_bytes(self.width, is_f32=self.format == Format.F32)

    def encode(self, x: Floats) -> Bytes:
        require(x.shape[1:] == (self.width,))
        return encode_rows(x, is_f32=self.format == Format.F32)

    def decode(self, rows: Bytes) -> Floats:
        """The values that encoded rows stand for."""
        if self.format == Format.F32:
            return np.ascontiguousarray(rows).view(np.float32)
        blocks = rows.reshape(len(rows), -1, 4 + BLOCK)
        values = blocks[..., :4].copy().view(np.float32) * blocks[..., 4:].view(np.int8)
        return np.ascontiguousarray(values.reshape(len(rows), -1)[:, : self.width])

    def check(self, count: int, rows: Bytes, experts: NDArray[np.int32], gates: Floats) -> None:
        """Refuse values that no honest caller sends, for a layer of `count` experts."""
        check(native.lib.lk_check_call(self.struct, count, *_call(self, rows, experts, gates)))

    def assemble(self, gate: Bytes, up: Bytes, down: Bytes, *biases: Floats) -> Bytes:
        """One expert's bytes, from its tiled matrices and then its biases in the same order."""
        strips = blocks_of(self.inner)
        parts = [np.hstack([gate.reshape(strips, -1), up.reshape(strips, -1)]), down]
        if biases:
            gate_bias, up_bias, down_bias = (pad(b, BLOCK).reshape(-1, BLOCK) for b in biases)
            parts += [np.hstack([gate_bias, up_bias]).view(np.uint8), down_bias.view(np.uint8)]
        expert = np.concatenate([part.reshape(-1) for part in parts])
        require(expert.nbytes == self.size_bytes)
        return expert

    @cached_property
    def struct(self) -> Any:
        codings = (format.struct for format in self.formats)
        fields = (self.width, self.inner, *codings, self.activation.struct[0], self.biased)
        return ffi.new("lk_expert_shape *", fields)


class ExpertTable:
    """The weights of one layer's experts, as far as they have been put here."""

    def __init__(self, shape: ExpertShape, count: int) -> None:
        self.shape, self.count = shape, count
        self.shape_struct = shape.struct  # threads that race for that property may replace it
        self.pointers = ffi.new("const uint8_t *[]", count)
        self._alive: dict[int, Any] = {}

    def put(self, expert: int, weights: Bytes | memoryview) -> None:
        """The first weights given for an expert stay, since a run may be reading them."""
        require(weights.nbytes == self.shape.size_bytes)
        # Through an array: the cycle collector crashes on a memoryview that cffi holds directly.
        address = pointer(np.frombuffer(weights, np.uint8))
        self.pointers[expert] = self._alive.setdefault(expert, address)

    def run(
        self,
        rows: Bytes,
        experts: NDArray[np.int32],
        gates: Floats,
        sums: NDArray[np.int64] | None = None,
    ) -> NDArray[np.int64]:
        """Fixed-point sums over the routes whose expert is here, added to any that are given."""
        call = _call(self.shape, rows, experts, gates)
        if sums is None:
            sums = np.zeros((len(experts), self.shape.width), np.int64)
        require(sums.shape == (len(experts), self.shape.width) and sums.dtype == np.int64)
        out = pointer(sums, "int64_t[]")
        check(native.lib.lk_experts(self.shape_struct, self.pointers, self.count, *call, out))
        return sums


def _call(
    shape: ExpertShape, rows: Bytes, experts: NDArray[np.int32], gates: Floats
) -> tuple[Any, ...]:
    count, slots = experts.shape
    require(rows.nbytes == count * shape.row_bytes and gates.shape == experts.shape)
    chosen = pointer(np.ascontiguousarray(experts, np.int32), "int32_t[]")
    return pointer(np.ascontiguousarray(rows)), count, chosen, floats(gates), slots


def from_fixed(sums: NDArray[np.int64]) -> Floats:
    """The nearest floats to multiples of 2^-24."""
    out = np.empty(sums.shape, np.float32)
    source = pointer(np.ascontiguousarray(sums, np.int64), "int64_t[]")
    native.lib.lk_from_fixed(source, sums.size, floats(out))
    return out
