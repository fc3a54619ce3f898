"""Cutting down a shard that may be larger than memory."""

from collections.abc import Iterator, Mapping
from pathlib import Path

from lumabri.disk import write_whole
from lumabri.engine.pack.tensor_file import TensorEntry, make_header

_CHUNK_BYTES = 1 << 24


def keep_tensors(path: Path, kept: Mapping[str, TensorEntry]) -> None:
    """Rewrite a safetensors file with only some of its tensors."""

    def chunks() -> Iterator[bytes]:
        yield make_header({name: (entry.dtype, entry.shape) for name, entry in kept.items()})
        with path.open("rb") as opened:
            for entry in kept.values():
                opened.seek(entry.offset)
                for done in range(0, entry.size, _CHUNK_BYTES):
                    yield opened.read(min(_CHUNK_BYTES, entry.size - done))

    write_whole(path, chunks(), draft=path.with_name("draft"))
