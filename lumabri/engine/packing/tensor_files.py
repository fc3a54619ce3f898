"""The safetensors files of a model, as one set of tensors under the names that they have there."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lumabri.disk import disk_errors, write_whole
from lumabri.engine.pack.tensor_file import DTYPES, TensorEntry, make_header, read_header
from lumabri.engine.packing.shards import INDEX_FILE, Shards, matches, path_of, read_json, wait_for
from lumabri.errors import BadInput

_ONLY_SHARD = "model.safetensors"
_LFS_POINTER = b"version https://git-lfs"
_FIRST_READ_BYTES = 1 << 16  # Most headers then take one request.
_CHUNK_BYTES = 1 << 24


class TensorFiles:
    """Making one reads every file's header, and downloads nothing else.

    A header says what its file has, as it does to transformers. `index` is believed only about a
    file that is missing or damaged, which matters only if one of its tensors is needed.
    """

    def __init__(self, shards: Shards, files: Collection[str], index: Mapping[str, str]) -> None:
        self._shards = shards
        self._listed: dict[str, dict[str, TensorEntry]] = {}
        self._on_disk: dict[str, dict[str, TensorEntry]] = {}  # A shard there may have been cut.
        self._faults: dict[str, BadInput] = {}
        with ThreadPoolExecutor(8) as threads:
            try:
                listings = [threads.submit(self._list, file) for file in files]
                for listing in listings:
                    wait_for(listing)
            except BaseException:
                shards.stop()
                threads.shutdown(cancel_futures=True)
                raise
        if self._faults and not index:
            raise self._faults[min(self._faults)]
        self.places = {name: file for name, file in index.items() if file in self._faults}
        for file in sorted(self._listed):
            self.places |= dict.fromkeys(self._listed[file], file)

    def check_file(self, file: str) -> None:
        if file in self._faults:
            raise self._faults[file]

    def entry(self, name: str) -> TensorEntry:
        """For a tensor's type and size, which need no download."""
        self.check_file(file := self.places[name])
        return self._listed[file][name]

    def data(self, name: str) -> NDArray[Any]:
        """Mapped afresh each time, so that what has been read does not stay in our memory."""
        entry, path = self._entry_on_disk(name), self._shards.get(self.places[name])
        with disk_errors(path):
            data = np.memmap(path, DTYPES[entry.dtype], "r", entry.offset, entry.shape or (1,))
        return np.asarray(data).reshape(entry.shape)

    def peek(self, name: str, start: int, count: int) -> NDArray[Any]:
        """Some of a tensor's values, counted as if it were flat. The shard is not downloaded."""
        entry = self.entry(name)
        size = DTYPES[entry.dtype].itemsize
        size_bytes = min(count * size, entry.size - start * size)
        data = self._shards.read(self.places[name], entry.offset + start * size, size_bytes)
        return np.frombuffer(data, DTYPES[entry.dtype])

    def cut(self, file: str, names: Iterable[str]) -> None:
        """Leave in a shard only those of these tensors that it has, or delete it if none."""
        kept = {name: self._entry_on_disk(name) for name in names if self.places[name] == file}
        path = self._shards.get(file)
        self._on_disk.pop(file, None)

        def chunks() -> Iterator[bytes]:
            yield make_header({name: (entry.dtype, entry.shape) for name, entry in kept.items()})
            with path.open("rb") as opened:
                for entry in kept.values():
                    opened.seek(entry.offset)
                    for done in range(0, entry.size, _CHUNK_BYTES):
                        yield opened.read(min(_CHUNK_BYTES, entry.size - done))

        if kept:
            write_whole(path, chunks(), draft=path.with_name("draft"))
        else:
            path.unlink()

    def _list(self, file: str) -> None:
        try:
            if file not in self._shards.sizes:
                path_of(self._shards, file)
            self._listed[file] = self._header(file, self._shards.sizes[file])
        except BadInput as fault:
            self._faults[file] = fault

    def _entry_on_disk(self, name: str) -> TensorEntry:
        if (file := self.places[name]) not in self._on_disk:
            with disk_errors(path := self._shards.get(file)):
                size = path.stat().st_size
            is_whole = size == self._shards.sizes[file]
            self._on_disk[file] = self._listed[file] if is_whole else self._header(file, size)
        entry = self._on_disk[file].get(name)
        if entry is None or not entry.size:
            raise BadInput(f"{file} lacks its tensor {name}; download the checkpoint again")
        return entry

    def _header(self, file: str, size: int) -> dict[str, TensorEntry]:
        start, name = self._shards.read(file, 0, _FIRST_READ_BYTES), f"{self._shards.name}/{file}"
        if start.startswith(_LFS_POINTER):
            raise BadInput(f"{name} is only a Git LFS pointer; run `git lfs pull` in its folder")

        def read(offset: int, size_bytes: int) -> bytes:
            if offset + size_bytes <= len(start):
                return start[offset : offset + size_bytes]
            return self._shards.read(file, offset, size_bytes)

        return read_header(name, size, read)


def checkpoint_files(shards: Shards, config: Mapping[str, Any]) -> TensorFiles:
    """Those that transformers would load. Saving again as one file may leave an old index."""
    named = config.get("transformers_weights")
    choices = [named] if isinstance(named, str) else [_ONLY_SHARD, INDEX_FILE]
    file = next((file for file in choices if file in shards.sizes), choices[0])
    if file not in shards.sizes and any(matches(f, ["pytorch_model*.bin"]) for f in shards.sizes):
        raise BadInput(
            f"{shards.name} has its weights only as PyTorch pickles, which Lumabri does not read; "
            "load it with transformers, and write it as safetensors with save_pretrained"
        )
    if not file.endswith(".json"):
        return TensorFiles(shards, [file], {})
    index = read_json(shards, file).get("weight_map")
    if not isinstance(index, dict) or not all(isinstance(f, str) for f in index.values()):
        raise BadInput(f"{file} in {shards.name} lists no tensors; download it again")
    return TensorFiles(shards, sorted(set(index.values())), index)
