"""Reading a GGUF model under its published names, a few rows at a time."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Kind

from lumabri.disk import disk_errors
from lumabri.engine import families
from lumabri.engine.pack.gguf_blocks import format_of, from_blocks
from lumabri.engine.packing.gguf import names, rearranging
from lumabri.engine.packing.gguf.architectures import Description, check_architecture, config_of
from lumabri.engine.packing.gguf.header import Entry, Header, read_header
from lumabri.engine.packing.gguf.metadata import Metadata
from lumabri.engine.packing.gguf.parts import is_gguf
from lumabri.engine.packing.gguf.rearranging import Place
from lumabri.engine.packing.gguf.tokenizer import conversation_files
from lumabri.engine.packing.shards import Shards, read_companions
from lumabri.engine.weights import Tensor
from lumabri.errors import BadInput
from lumabri.kernels import Floats, Format
from lumabri.kernels.quantized import Quantized
from lumabri.kernels.tiles import Bytes

_PLAIN = (Kind.F32, Kind.F16, Kind.BF16, Kind.I32)
_ROPE_DIVISORS = "rope_freqs.weight"
# The first goes into the config. The second routes images. Early files of GLM-5.2 repeat the third
# in the layers that share another's.
_SKIPPED = re.compile(r"rope_freqs\.weight|blk\.[0-9]+\.(exp_probs_b_vl|indexer)\..*")


class GgufSource:
    """The `Source` of a GGUF file, or of the parts of a split one."""

    def __init__(self, shards: Shards) -> None:
        self.shards = shards
        files = sorted(filter(is_gguf, shards.sizes))
        headers = [read_header(shards, file) for file in files]
        self._metadata = metadata = Metadata(files[0], headers[0].metadata)
        self._entries = _entries_of(dict(zip(files, headers, strict=True)))
        self._architecture = architecture = metadata.text("general.architecture")
        check_architecture(files[0], architecture)
        if "prism.hadamard.version" in metadata:  # Its inputs would have to be rotated too.
            raise metadata.unsupported("prism.hadamard.version")
        for entry in self._entries.values():
            if entry.kind not in _PLAIN and not format_of(entry.kind):
                raise BadInput(
                    f"{entry.file} has the tensor {entry.name:.80} in the type {entry.kind.name}, "
                    "which Lumabri does not implement; use a quant that docs/gguf.md lists"
                )
        if "token_embd.weight" not in self._entries:
            raise self._missing("token_embd.weight")

        description = Description(
            metadata / architecture,
            self._entries,
            self._entries["token_embd.weight"].shape[0],
            metadata.text("tokenizer.ggml.pre", ""),
            self._rope_divisors(),
        )
        self.config = config_of(architecture, description)
        self._layers: int = self.config["num_hidden_layers"]
        try:
            families.from_config(self.config)
        except BadInput as error:
            raise BadInput(str(error).replace("config.json", files[0])) from None

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and bool(names.find(name, self._layers, self._entries))

    def companions(self) -> dict[str, bytes]:
        return read_companions(self.shards) | conversation_files(self._metadata)

    def kept_format(self, tensor: Tensor) -> Format | None:
        """Blocks cannot be transposed or cut, so such a matrix keeps its values as floats."""
        stored = self._place(tensor).tensor
        format = format_of(self._entries[stored.name].kind)
        return Format.F32 if format and not _is_whole_rows(stored) else format

    def rows(self, tensor: Tensor) -> Floats | Quantized:
        stored, order, _ = self._place(tensor)
        entry, upright = self._entries[stored.name], stored.T if stored.transposed else stored
        picked = order()[upright.rows] if order else np.array(upright.rows)
        raw = self._bytes(entry).reshape(*stored.shape[:-1], -1)
        raw = (raw if stored.item is None else raw[stored.item])[picked]
        if format_of(entry.kind) and _is_whole_rows(stored):
            try:
                return from_blocks(entry.kind, raw)
            except BadInput as error:
                raise BadInput(f"{entry.name} in {entry.file} is damaged: {error}") from None
        values = _decode(entry, raw)
        values = values if upright.picked_cols is None else values[:, upright.columns]
        return values.T if stored.transposed else values

    def array(self, tensor: Tensor) -> Floats:
        stored, order, undo = self._place(tensor)
        entry = self._entries[stored.name]
        values = _decode(entry, self._bytes(entry)).reshape(stored.shape)
        values = stored.pick(values[order()] if order else values)
        return undo(values) if undo else values

    def check_names(self, wanted: Iterable[str]) -> None:
        unused = dict(self._entries)
        for name in wanted:
            for stored in self._spelling(name).stored:
                unused.pop(stored, None)
        for name, entry in unused.items():
            if not _SKIPPED.fullmatch(name) and not self._is_in_draft_head(name):
                raise BadInput(
                    f"{entry.file} has a tensor {name:.80} that this family does not use; "
                    "use a model that docs/gguf.md lists"
                )

    def check_file(self, file: str) -> None:
        """Every part was checked when its header was read."""

    def values_by_shard(self, tensors: Mapping[str, Tensor]) -> Counter[str]:
        """The first part may have only metadata. It is fetched too, to open offline later."""
        found = Counter[str]()
        for name, tensor in tensors.items():
            self._place(tensor)  # It refuses a wrong shape before any work is done.
            for stored in (parts := self._spelling(name).stored):
                found[self._entries[stored].file] += math.prod(tensor.shape) // len(parts)
            if "token_embd.weight" in parts:
                found[self._metadata.file] += 1
        return found

    def cut(self, file: str, names: Iterable[str]) -> None:
        """Parts are filled layer by layer, so one is kept whole until nothing in it is needed."""
        stored = (part for name in names for part in self._spelling(name).stored)
        if not any(self._entries[part].file == file for part in stored):
            self.shards.get(file).unlink()

    def _spelling(self, name: str) -> names.Spelling:
        if found := names.find(name, self._layers, self._entries):
            return found
        usual = names.spellings(name, self._layers)
        raise self._missing(" and ".join(usual[0].stored) if usual else name)

    def _place(self, tensor: Tensor) -> Place:
        spelling = self._spelling(tensor.name)
        height = self._entries[spelling.stored[0]].shape[0]
        place = rearranging.place(tensor, spelling, height, self._architecture, self.config)
        entry, shape = self._entries[place.tensor.name], place.tensor.shape
        if _squeezed(entry.shape) != _squeezed(shape):
            raise BadInput(
                f"{entry.name} in {entry.file} has the shape {entry.shape}, but the file's "
                f"metadata calls for {shape}; download it again"
            )
        return place

    def _bytes(self, entry: Entry) -> Bytes:
        """Mapped afresh each time, so that what has been read does not stay in our memory."""
        with disk_errors(path := self.shards.get(entry.file)):
            if path.stat().st_size < entry.offset + entry.size:
                raise BadInput(f"{path} has been truncated; download it again")
            return np.asarray(np.memmap(path, np.uint8, "r", entry.offset, entry.size))

    def _rope_divisors(self) -> Floats | None:
        """The one tensor that the config depends on. It is fetched alone from the hub."""
        if not (entry := self._entries.get(_ROPE_DIVISORS)):
            return None
        if entry.kind != Kind.F32 or entry.size > 1 << 16:
            raise BadInput(f"{entry.name} in {entry.file} is damaged; download it again")
        return np.frombuffer(self.shards.read(entry.file, entry.offset, entry.size), np.float32)

    def _is_in_draft_head(self, name: str) -> bool:
        layer = re.match(r"blk\.([0-9]{1,4})\.", name)
        heads = self.config["num_nextn_predict_layers"]
        return layer is not None and 0 <= int(layer[1]) - self._layers < heads

    def _missing(self, name: str) -> BadInput:
        return BadInput(
            f"{self._metadata.file} has no tensor {name}, which a {self._architecture} model "
            "needs here; use a whole model that docs/gguf.md lists"
        )


def _entries_of(headers: Mapping[str, Header]) -> dict[str, Entry]:
    """Also refuses parts that have been renamed, or that belong to different models."""
    entries = [entry for header in headers.values() for entry in header.entries]
    by_name = {entry.name: entry for entry in entries}
    for index, (file, header) in enumerate(headers.items()):
        split = Metadata(file, header.metadata) / "split"
        number, count = split.integer("no", 0), split.integer("count", 0) or 1
        if (number, count) != (index, len(headers)):
            raise BadInput(
                f"{file} is part {number + 1} of {count}; keep all the parts in one folder, "
                f"under their own names, such as NAME-{number + 1:05}-of-{count:05}.gguf"
            )
        if not split.integer("tensors.count", len(entries)) == len(entries) == len(by_name):
            raise BadInput(f"{file} has missing or repeated tensors; download every part again")
    return by_name


def _decode(entry: Entry, raw: Bytes) -> Floats:
    if entry.kind == Kind.I32:
        return raw.view(np.int32).astype(np.float32)
    with np.errstate(invalid="ignore", over="ignore"):  # The packer refuses what is not finite.
        return np.asarray(gguf.dequantize(raw, entry.kind), np.float32)


def _is_whole_rows(stored: Tensor) -> bool:
    return not stored.transposed and stored.cols == stored.shape[-1]


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]
