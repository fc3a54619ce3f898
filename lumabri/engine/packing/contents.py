"""The bytes of each file of a pack, in chunks of bounded size."""

from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from lumabri.engine.pack.tensor_file import DTYPES
from lumabri.engine.packing.plan import Plan
from lumabri.engine.packing.source import Source
from lumabri.engine.packing.storage import Mxfp4
from lumabri.engine.weights import Tensor
from lumabri.errors import BadInput
from lumabri.kernels import Floats, Format
from lumabri.kernels.quantized import ROUNDED_FORMATS, Quantized, quantize, stack
from lumabri.kernels.tiles import BLOCK, Bytes, lay_out, tile

_CHUNK_VALUES = 1 << 20


class Values(Protocol):
    """Where a pack's weights come from."""

    def panels(self, format: Format, parts: Sequence[Tensor]) -> Iterator[Bytes]:
        """The stacked rows of `parts`, in the kernels' layout."""

    def array(self, tensor: Tensor) -> NDArray[Any]:
        """A small tensor, or the part of it that `tensor` picks."""


def contents(plan: Plan, file: str, values: Values) -> Iterator[bytes | memoryview]:
    if file in plan.expert_files:
        layer, layout = plan.expert_files[file], plan.layout_of(file)
        shape = layout.shape_of(layer)
        yield layout.header(layer)
        for expert in plan.experts_of(file):
            matrices = zip(shape.formats, expert[:3], strict=True)
            gate, up, down = (np.vstack([*values.panels(format, [m])]) for format, m in matrices)
            yield shape.assemble(gate, up, down, *map(values.array, expert.biases)).data
    else:
        dense = plan.dense_files[file]
        yield dense.header
        for band in (band for matrix in dense.matrices.values() for band in matrix.bands):
            yield from (chunk.reshape(-1).data for chunk in values.panels(*band))
        for tensor, dtype in dense.arrays.items():
            yield values.array(tensor).astype(DTYPES[dtype]).tobytes()


class Quantizer:
    """The `Values` of a source."""

    def __init__(self, source: Source) -> None:
        self._source = source

    def panels(self, format: Format, parts: Sequence[Tensor]) -> Iterator[Bytes]:
        for chunk in _chunks(parts):
            if format == Format.F32:
                yield tile(format, np.vstack([_floats(p, self._source.rows(p)) for p in chunk]))
            else:
                yield lay_out(stack([self._codes(format, part) for part in chunk]))

    def array(self, tensor: Tensor) -> Floats:
        return _finite(tensor.name, self._source.array(tensor))

    def _codes(self, format: Format, part: Tensor) -> Quantized:
        """The source's own, if it has them in this format."""
        rows = self._source.rows(part)
        if isinstance(rows, Quantized) and rows.format == format:
            return rows
        if format in ROUNDED_FORMATS:
            return quantize(format, _floats(part, rows))
        if format == Format.MXFP4 and isinstance(rows, Mxfp4) and rows.exponents.max() < 255:
            return Quantized(format, *rows)  # 255 is E8M0's NaN
        raise BadInput(
            f"{part.name} is not sound {format.name}, as the other experts are; pack it as f32"
        )


def _floats(part: Tensor, rows: Floats | Mxfp4 | Quantized) -> Floats:
    return _finite(part.name, rows if isinstance(rows, np.ndarray) else rows.values())


def _chunks(parts: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """Cut a stack of matrices into runs of whole strips."""
    size = max(1, _CHUNK_VALUES // parts[0].cols // BLOCK) * BLOCK
    chunk, room = [], size
    for part in parts:
        while part.rows:
            chunk.append(part[:room])
            part, room = part[room:], room - len(chunk[-1].rows)
            if not room:
                yield chunk
                chunk, room = [], size
    if chunk:
        yield chunk


def _finite(name: str, values: Floats) -> Floats:
    if not np.isfinite(values).all():
        raise BadInput(f"{name} holds a non-finite value; download the checkpoint again")
    return values
