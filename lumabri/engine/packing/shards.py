"""Where a checkpoint's files come from: a folder, or the Hugging Face hub."""

import fnmatch
import hashlib
import json
from collections.abc import Callable, Collection, Iterable, Mapping
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any, Protocol, TypeVar

from lumabri.disk import disk_errors
from lumabri.engine.packing.gguf.parts import choose, is_gguf, parts_of
from lumabri.engine.packing.provenance import Provenance
from lumabri.errors import BadInput, LumabriError

T = TypeVar("T")

_WAKE_S = 0.1

# What a conversation needs, and the licence that the weights travel under.
_LICENCES = ("LICENSE*", "NOTICE*")
COMPANIONS = (
    "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "tiktoken.model",
    "chat_template.*", "generation_config.json", *_LICENCES,
)  # fmt: skip
INDEX_FILE = "model.safetensors.index.json"
_PACKED = ("config.json", INDEX_FILE, "*.safetensors", *COMPANIONS)


class Shards(Protocol):
    @property
    def name(self) -> str:
        """For messages."""

    @property
    def version(self) -> str:
        """Changes whenever a file that goes into the pack does."""

    @property
    def provenance(self) -> Provenance | None:
        """Of files that are the hub's."""

    @property
    def sizes(self) -> Mapping[str, int]:
        """The hub's include files in subfolders."""

    def prepare(self, files: list[str], scratch: Path, pack_bytes: int) -> None:
        """Get ready to provide `files`: in `scratch`, if they are not to be kept."""

    def is_here(self, file: str) -> bool:
        """Whether `get` needs no download."""

    def get(self, file: str) -> Path:
        """Any thread may call this. Those that ask for one file share its download."""

    def read(self, file: str, offset: int, size_bytes: int) -> bytes:
        """Part of a file, which is short if that ends within it. The rest is not downloaded."""

    def is_temporary(self, file: str) -> bool:
        """Whether the file goes to `scratch`, where the packer may cut it down or delete it."""

    def stop(self) -> None:
        """Make any `get` in progress end soon."""


class FolderShards:
    """`path` is a model's folder, or any part of a GGUF model."""

    provenance = None

    def __init__(self, path: Path) -> None:
        folder = path.parent if path.is_file() else path
        self.name, self._folder = str(folder), folder
        with disk_errors(folder):
            stats = {p.name: p.stat() for p in sorted(folder.iterdir()) if p.is_file()}
        parts = (
            gguf_parts(stats, None, self.name)
            if path == folder
            else parts_of(path.name, stats, self.name)
        )
        self.sizes = {name: stats[name].st_size for name in parts or stats}
        # Stored packs are named after this digest, so any change to it loses them.
        stamped = parts or filter(is_packed, stats)
        stamps = [(name, stats[name].st_size, stats[name].st_mtime_ns) for name in stamped]
        self.version = hashlib.sha256(ascii((str(folder.resolve()), stamps)).encode()).hexdigest()

    def prepare(self, files: list[str], scratch: Path, pack_bytes: int) -> None:
        """The files are here already."""

    def is_here(self, file: str) -> bool:
        return True

    def get(self, file: str) -> Path:
        return self._folder / file

    def read(self, file: str, offset: int, size_bytes: int) -> bytes:
        return read_part(self.get(file), offset, size_bytes)

    def is_temporary(self, file: str) -> bool:
        return False

    def stop(self) -> None:
        """Nothing is downloading."""


def gguf_parts(files: Collection[str], wish: str | None, place: str) -> list[str]:
    """The GGUF model that a folder stands for. Without a `wish`, a checkpoint comes first."""
    is_checkpoint = "config.json" in files and any(matches(f, ["*.safetensors"]) for f in files)
    if wish or (any(map(is_gguf, files)) and not is_checkpoint):
        return choose(files, wish, place)
    return []


def is_licence(file: str) -> bool:
    return matches(file, _LICENCES)


def matches(file: str, patterns: Iterable[str]) -> bool:
    """A file in a subfolder never does."""
    return "/" not in file and any(fnmatch.fnmatchcase(file, pattern) for pattern in patterns)


def is_packed(file: str) -> bool:
    """Whether packing a checkpoint may read the file."""
    return matches(file, _PACKED)


def has_colibri_names(files: Collection[str]) -> bool:
    """Colibri's converters number their files without a total, and most write no index."""
    if any(matches(file, ["out-*.safetensors"]) for file in files):
        return True
    is_numbered = any(matches(file, ["model-?????.safetensors"]) for file in files)
    return is_numbered and INDEX_FILE not in files and "model.safetensors" not in files


def is_weights(file: str) -> bool:
    return file.endswith(".safetensors") or is_gguf(file)


def path_of(shards: Shards, file: str) -> Path:
    if file not in shards.sizes:
        raise BadInput(
            f"{file} is missing from {shards.name}; "
            "give a whole Hugging Face checkpoint with safetensors weights"
        )
    return shards.get(file)


def wait_for(future: Future[T], is_stopped: Callable[[], bool] = lambda: False) -> T:
    """Wakes often, as Python sees a Ctrl-C that lands on another thread only when this one runs."""
    while not wait([future], _WAKE_S).done:
        if is_stopped():
            raise stopped()
    return future.result()


def stopped() -> LumabriError:
    return LumabriError("the download was stopped; start again to resume it")


def read_part(path: Path, offset: int, size_bytes: int) -> bytes:
    with disk_errors(path), path.open("rb") as opened:
        opened.seek(offset)
        return opened.read(size_bytes)


def read_companions(shards: Shards) -> dict[str, bytes]:
    paths = {file: shards.get(file) for file in shards.sizes if matches(file, COMPANIONS)}
    with disk_errors(Path(shards.name)):
        return {file: path.read_bytes() for file, path in paths.items()}


def read_json(shards: Shards, file: str) -> dict[str, Any]:
    path = path_of(shards, file)
    try:
        with disk_errors(path):
            return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError, RecursionError) as error:
        raise BadInput(f"{path} is not a JSON object ({error}); repair or replace it") from None
