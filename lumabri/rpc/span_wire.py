"""To and from the messages of span.proto. Whatever is read here came from a stranger."""

import math
from bisect import bisect_left
from collections.abc import Mapping

import numpy as np

from lumabri.engine.family import Family
from lumabri.engine.run.state import LocalState
from lumabri.engine.seams import EXACT_REWIND, Carry
from lumabri.errors import BadInput
from lumabri.limits import KIB, MAX_MESSAGE_BYTES, MAX_SPAN_ROWS
from lumabri.v1.span_pb2 import SpanReach

_ENVELOPE_BYTES = 64 * KIB  # for all of a message but its carry
_STRETCHES = 16
_WIDEST_SLACK = 256  # a cache that can go back further than this is taken to forget nothing


class Boundary:
    """The carries that enter `layer`, or that leave the last if it is one past the end."""

    def __init__(self, family: Family, layer: int) -> None:
        self._layer = layer
        self._arrays = {
            name: (np.dtype(kind), shape) for name, (kind, shape) in family.carry(layer).items()
        }
        self._row_bytes = {
            name: dtype.itemsize * math.prod(shape) for name, (dtype, shape) in self._arrays.items()
        }
        self.row_bytes = sum(self._row_bytes.values())
        self.max_rows = min(MAX_SPAN_ROWS, (MAX_MESSAGE_BYTES - _ENVELOPE_BYTES) // self.row_bytes)

    def encode(self, carry: Carry) -> dict[str, bytes]:
        return {name: array.tobytes() for name, array in carry.items()}

    def decode(self, message: Mapping[str, bytes], rows: int) -> Carry:
        data = dict(message) if len(message) == len(self._arrays) else {}
        sizes = {name: rows * size for name, size in self._row_bytes.items()}
        if {name: len(value) for name, value in data.items()} != sizes:
            wanted = ", ".join(f"{size} of {name}" for name, size in self._row_bytes.items())
            raise BadInput(
                f"the carry at layer {self._layer} is misshapen; send these bytes a row: {wanted}"
            )
        carry = {
            name: np.frombuffer(data[name], dtype).reshape(rows, *shape)
            for name, (dtype, shape) in self._arrays.items()
        }
        if not all(np.isfinite(array).all() for array in carry.values()):
            raise BadInput(f"the carry at layer {self._layer} is not finite; check the checkpoint")
        return carry


def encode_reach(state: LocalState) -> SpanReach:
    """Found in strides, which may miss a narrow gap. A rewind into that is merely sent back."""
    caches, reach, last = state.caches.values(), SpanReach(), state.length

    def is_exact(length: int) -> bool:
        return all(cache.reach(length) == length for cache in caches)

    while last and len(reach.last) < _STRETCHES:
        if not is_exact(last):
            last = min(cache.reach(last) for cache in caches)
            continue
        first, step = last, EXACT_REWIND
        while first > step and is_exact(first - step):
            first -= step
            step = last - first if last - first > _WIDEST_SLACK else step
        first = bisect_left(range(first), True, lo=max(first - step + 1, 1), key=is_exact)
        reach.first.append(first)
        reach.last.append(last)
        last = first - 1
    return reach


def read_reach(reach: SpanReach) -> SpanReach:
    """A copy of bounded size, since a reference would keep the whole reply."""
    return SpanReach(first=reach.first[:_STRETCHES], last=reach.last[:_STRETCHES])


def landing(reach: SpanReach, length: int) -> int:
    """Where a rewind to `length` ends."""
    stretches = zip(reach.first, reach.last, strict=False)
    return max((min(last, length) for first, last in stretches if first <= length), default=0)
