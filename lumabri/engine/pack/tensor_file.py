"""The header of a safetensors file, which says where each tensor's bytes are.

The safetensors library copies tensors out of whole local files. We need their offsets, to map
them from a mirror, and to write files larger than memory.
"""

import json
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from lumabri.errors import BadInput
from lumabri.limits import MAX_HEADER_BYTES

_PAGE_BYTES = 4096

# Types that numpy lacks are read as their bits.
DTYPES: dict[str, np.dtype[Any]] = {
    name: np.dtype(code)
    for name, code in {
        "F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2", "F8_E4M3": "u1", "F8_E8M0": "u1",
        "I64": "<i8", "I32": "<i4", "I8": "i1", "U8": "u1",
    }.items()
}  # fmt: skip


class TensorEntry(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    offset: int  # from the start of the file
    size: int


def read_header(name: str, size: int, read: Callable[[int, int], bytes]) -> dict[str, TensorEntry]:
    """List the tensors of the file `name`, given its size and a way to read (offset, size)."""

    def damaged(why: str) -> BadInput:
        return BadInput(f"{name} {why}; delete it, and download or pack it again")

    length = int.from_bytes(read(0, min(8, size)), "little")
    if length > MAX_HEADER_BYTES:
        raise damaged("is not a safetensors file")
    if 8 + length > size:
        raise damaged(f"is truncated to {size:,} bytes")
    try:
        header = json.loads(read(8, length))
        header.pop("__metadata__", None)
        entries = {key: _entry(8 + length, **value) for key, value in header.items()}
    except (ValueError, TypeError, AttributeError, RecursionError):
        raise damaged("has a damaged header") from None
    if (needed := max((entry.offset + entry.size for entry in entries.values()), default=0)) > size:
        raise damaged(f"is truncated: it has {size:,} of {needed:,} bytes")
    return entries


def _entry(start: int, dtype: str, shape: list[int], data_offsets: list[int]) -> TensorEntry:
    begin, end = data_offsets
    if not all(type(n) is int and 0 <= n < 1 << 62 for n in (*shape, begin, end, end - begin)):
        raise ValueError
    if len(shape) > 8:
        raise ValueError
    if dtype in DTYPES and math.prod(shape) * DTYPES[dtype].itemsize != end - begin:
        raise ValueError
    return TensorEntry(dtype, tuple(shape), start + begin, end - begin)


def make_header(tensors: Mapping[str, tuple[str, tuple[int, ...]]]) -> bytes:
    """What precedes the bytes of tensors with these types and shapes, padded to whole pages."""
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for key, (dtype, shape) in tensors.items():
        end = offset + math.prod(shape) * DTYPES[dtype].itemsize
        header[key] = {"dtype": dtype, "shape": shape, "data_offsets": (offset, end)}
        offset = end
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % _PAGE_BYTES)
    return len(text).to_bytes(8, "little") + text
