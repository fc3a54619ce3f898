"""The header of a GGUF file: its metadata, and where each tensor's bytes are."""

import math
import struct
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType, GGUFValueType
from numpy.typing import NDArray

from lumabri.disk import disk_errors
from lumabri.engine.packing.shards import Shards
from lumabri.errors import BadInput
from lumabri.limits import MAX_GGUF_ENTRIES, MAX_GGUF_HEADER_BYTES, MAX_GGUF_LIST_ITEMS, MIB

_LENGTH = struct.Struct("<Q")


class Entry(NamedTuple):
    name: str
    kind: GGMLQuantizationType
    shape: tuple[int, ...]  # rows before columns, as numpy has it
    file: str
    offset: int  # from the start of the file
    size: int


class Header(NamedTuple):
    metadata: dict[str, Any]
    entries: list[Entry]


def read_header(shards: Shards, file: str) -> Header:
    """Of a file on the hub, only the start is fetched."""
    size = shards.sizes[file]
    try:
        _check_version(shards.read(file, 0, min(size, 8)))
        if shards.is_here(file):
            with disk_errors(path := shards.get(file)):
                return _Reader(path, file, size).header
        return _from_start(shards, file, size)
    except _Fault as fault:
        raise BadInput(f"{file} {fault}") from None


def _from_start(shards: Shards, file: str, size: int) -> Header:
    """The header's length is written nowhere, so fetch more until it ends."""
    with disk_errors(Path(tempfile.gettempdir())), tempfile.NamedTemporaryFile() as start:
        while True:
            have = start.tell()
            start.write(shards.read(file, have, min(size - have, max(MIB, 3 * have))))
            start.flush()
            try:
                return _Reader(Path(start.name), file, size).header
            except EOFError:
                if start.tell() == have:
                    raise _damaged(f"is truncated to {have:,} bytes") from None


class _Fault(Exception):
    """What is wrong with a file, and the remedy, to follow its name."""


def _damaged(why: str) -> _Fault:
    return _Fault(f"{why}; download it again")


def _absurd(claim: str) -> _Fault:
    return _damaged(f"has a damaged header, which claims {claim}")


def _check_version(start: bytes) -> None:
    if not b"GGUF".startswith(start[:4]):
        raise _damaged("is not a GGUF file")
    if len(start) < 8:
        raise _damaged(f"is truncated to {len(start)} bytes")
    if (version := int.from_bytes(start[4:], "little")) not in (2, 3):
        kind = "big-endian GGUF" if version % 65536 == 0 else f"GGUF version {version}"
        raise _Fault(f"is {kind}; use a little-endian file of version 2 or 3")


class _Reader(gguf.GGUFReader):
    """The package's reader believes every count, and takes many seconds over a vocabulary.

    This one checks each against the file's `size` and our limits, and reads a list in one go.
    `path` may hold only the file's start; `EOFError` then means that the header goes on.
    """

    def __init__(self, path: Path, file: str, size: int) -> None:
        self._file, self._size, self._items = file, size, 0
        self._entries: list[Entry] = []
        try:
            super().__init__(path)
            metadata = {key: _value(field) for key, field in self.fields.items()}
        except (ValueError, KeyError) as error:
            raise _damaged(f"has a damaged header ({error!s:.100})") from None
        self.header = Header(metadata, self._entries)

    def _reach(self, end: int) -> None:
        if end > MAX_GGUF_HEADER_BYTES:
            raise _absurd(f"to be {end:,} bytes long")
        if end > self._size:
            raise _damaged(f"is truncated: it ends within its header, at {self._size:,} bytes")
        if end > len(self.data):
            raise EOFError

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        self._reach(offset + int(count) * np.dtype(dtype).itemsize)
        return np.frombuffer(self.data, dtype, int(count), offset)

    def _build_fields(self, offs: int, count: int) -> int:
        for what, claimed in ("keys", count), ("tensors", self._get(8, np.uint64)[0]):
            if claimed > MAX_GGUF_ENTRIES:
                raise _absurd(f"{claimed:,} {what}")
        return super()._build_fields(offs, count)

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        kind = GGUFValueType(self._get(orig_offs, np.uint32)[0])
        count, start = int(self._get(orig_offs + 4, np.uint64)[0]), orig_offs + 12
        self._items += count
        if self._items > MAX_GGUF_LIST_ITEMS:
            raise _absurd(f"a list of {count:,} items")
        if kind == GGUFValueType.ARRAY:
            raise ValueError("a list holds lists")
        if kind == GGUFValueType.STRING:
            items, end = self._strings(start, count)
        else:
            items = self._get(start, self.gguf_scalar_to_np[kind], count)
            end = start + items.nbytes
        return end - orig_offs, [items], [0], [GGUFValueType.ARRAY, kind]

    def _strings(self, at: int, count: int) -> tuple[NDArray[Any], int]:
        data, texts = self.data.data[:MAX_GGUF_HEADER_BYTES], []
        for _ in range(count):
            start = at + _LENGTH.size
            at = start + (_LENGTH.unpack_from(data, at)[0] if start <= len(data) else 0)
            if at > len(data):
                self._reach(at)
            texts.append(str(data[start:at], "utf-8", "replace"))
        return np.array(texts, object), at

    def _build_tensors(self, start_offs: int, fields: list[gguf.ReaderField]) -> None:
        for field in fields:
            *_, dims, number, offset = field.parts
            name, shape = field.name, tuple(reversed(dims[:5].tolist()))
            if number[0] not in list(GGMLQuantizationType):
                raise _Fault(
                    f"has the tensor {name:.80} in the unknown type {number[0]}; "
                    "use a quant that docs/gguf.md lists"
                )
            kind = GGMLQuantizationType(number[0])
            block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
            if not (0 < len(shape) <= 4 and 0 < math.prod(shape) < 1 << 40) or shape[-1] % block:
                raise _absurd(f"the shape {shape} for the {kind.name} tensor {name:.80}")
            start, size = int(start_offs) + int(offset[0]), math.prod(shape) // block * block_bytes
            self._entries.append(Entry(name, kind, shape, self._file, start, size))
        if (needed := max((e.offset + e.size for e in self._entries), default=0)) > self._size:
            raise _damaged(f"is truncated: it has {self._size:,} of {needed:,} bytes")


def _value(field: gguf.ReaderField) -> Any:
    data = field.parts[-1]
    if field.types == [GGUFValueType.STRING]:
        return data.tobytes().decode(errors="replace")
    return data.tolist() if field.types[0] == GGUFValueType.ARRAY else data[0].item()
