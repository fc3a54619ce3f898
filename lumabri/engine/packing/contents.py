"""The bytes of each file of a pack, in chunks of bounded size."""

import json
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from lumabri.engine.pack.layout import PACK_VERSION
from lumabri.engine.pack.tensor_file import DTYPES
from lumabri.engine.packing.plan import Plan
from lumabri.engine.packing.source import Source
from lumabri.engine.packing.storage import Mxfp4
from lumabri.engine.weights import Tensor
from lumabri.errors import BadInput
from lumabri.kernels import Floats, Format
from lumabri.kernels.tiles import BLOCK, Bytes, tile, tile_codes

_CHUNK_VALUES = 1 << 20


class Values(Protocol):
    """Where a pack's weights come from."""

    def panels(self, format: Format, parts: Sequence[Tensor]) -> Iterator[Bytes]:
        """The stacked rows of `parts`, in the kernels' layout."""

    def array(self, tensor: Tensor) -> NDArray[Any]:
        """A small tensor, or the part of it that `tensor` picks."""


def description(plan: Plan) -> bytes:
    fields = {
        "version": PACK_VERSION,
        "quant": plan.quant,
        "experts": plan.experts.shape.format.name.lower(),
        "config": plan.config,
    }
    return json.dumps(fields, indent=1, sort_keys=True).encode()


def contents(plan: Plan, file: str, values: Values) -> Iterator[bytes | memoryview]:
    if file in plan.expert_files:
        shape = plan.experts.shape
        yield plan.experts.header
        for expert in plan.experts_of(file):
            gate, up, down = (np.vstack([*values.panels(shape.format, [m])]) for m in expert[:3])
            yield shape.assemble(gate, up, down, *map(values.array, expert.biases)).data
    else:
        dense = plan.dense_files[file]
        yield dense.header
        for format, parts, _ in dense.matrices.values():
            yield from (chunk.reshape(-1).data for chunk in values.panels(format, parts))
        for tensor, dtype in dense.arrays.items():
            yield values.array(tensor).astype(DTYPES[dtype]).tobytes()


class Quantizer:
    """The `Values` of a source."""

    def __init__(self, source: Source) -> None:
        self._source = source

    def panels(self, format: Format, parts: Sequence[Tensor]) -> Iterator[Bytes]:
        for chunk in _chunks(parts):
            read = [self._source.rows(part) for part in chunk]
            if format == Format.MXFP4:
                yield self._as_published(chunk[0].name, read)
                continue
            values = np.vstack([r.values() if isinstance(r, Mxfp4) else r for r in read])
            yield tile(format, _finite(chunk[0].name, values))

    def array(self, tensor: Tensor) -> Floats:
        return _finite(tensor.name, self._source.array(tensor))

    @staticmethod
    def _as_published(name: str, read: list[Floats | Mxfp4]) -> Bytes:
        (rows,) = read
        if not isinstance(rows, Mxfp4) or rows.exponents.max() == 255:  # 255 is E8M0's NaN
            raise BadInput(f"{name} is not sound MXFP4, as the other experts are; pack it as f32")
        return tile_codes(Format.MXFP4, *rows)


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
