"""Reading tensors from a Hugging Face checkpoint, a few rows at a time."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lumabri.disk import disk_errors
from lumabri.engine import families
from lumabri.engine.config import unsupported
from lumabri.engine.pack.tensor_file import DTYPES, TensorEntry, read_header
from lumabri.engine.packing import storage
from lumabri.engine.packing.files import keep_tensors
from lumabri.engine.packing.shards import INDEX_FILE, Shards, path_of, read_companions, read_json
from lumabri.engine.packing.storage import FP8_BLOCK, Mxfp4, StoredTensor
from lumabri.engine.weights import Tensor
from lumabri.errors import BadInput
from lumabri.kernels import Floats, Format
from lumabri.kernels.tiles import BLOCK

_ONLY_SHARD = "model.safetensors"
_PLAIN = ("BF16", "F16", "F32", "F64", "I32", "I64")


class Checkpoint:
    """Tensors go by their published names, however the files spell and quantise them."""

    def __init__(self, shards: Shards) -> None:
        self.shards = shards
        self.config = read_json(shards, "config.json")
        self._family = families.from_config(self.config)
        self._headers: dict[str, dict[str, TensorEntry]] = {}
        if INDEX_FILE in shards.sizes:
            places = read_json(shards, INDEX_FILE).get("weight_map")
            if not isinstance(places, dict) or not all(isinstance(f, str) for f in places.values()):
                raise BadInput(f"{INDEX_FILE} in {shards.name} lists no tensors; download it again")
        else:
            places = dict.fromkeys(self._header(_ONLY_SHARD), _ONLY_SHARD)
        self._places = {self._family.respell(name): (name, file) for name, file in places.items()}
        self._check_quantization()

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and bool(self._spelling(name))

    def companions(self) -> dict[str, bytes]:
        return read_companions(self.shards)

    def kept_format(self, tensor: Tensor) -> Format | None:
        """Told from names and config, so that no shard has to be downloaded for it."""
        codes, *scales = self._spelling(tensor.name) or (tensor.name,)
        is_mxfp4 = scales and (codes != tensor.name or self._option("expert_dtype") == "fp4")
        return Format.MXFP4 if is_mxfp4 and ".experts." in tensor.name else None

    def values_by_shard(self, tensors: Mapping[str, Tensor]) -> Counter[str]:
        """The shards that hold these tensors. A tensor's scales count as one value."""
        found = Counter[str]()
        for name, tensor in tensors.items():
            for index, part in enumerate(self._spelling(name)):
                found[self._places[part][1]] += 1 if index else math.prod(tensor.shape)
        return found

    def cut(self, file: str, names: Iterable[str]) -> None:
        """Leave in a shard only those of these tensors that it has, or delete it if none."""
        places = (self._places[part] for name in names for part in self._spelling(name))
        kept = {name: self._entry(name, file) for name, place in places if place == file}
        path = self.shards.get(file)
        self._headers.pop(file, None)
        if kept:
            keep_tensors(path, kept)
        else:
            path.unlink()

    def check_names(self, wanted: Iterable[str]) -> None:
        """Refuse missing tensors and shards, and tensors that would be ignored."""
        unused = dict(self._places)
        for name in wanted:
            if name not in self:
                raise BadInput(
                    f"{self.shards.name} has no tensor {name}, which its config.json calls for; "
                    "download the checkpoint again"
                )
            for part in self._spelling(name):
                unused.pop(part, None)
        for published, (name, file) in unused.items():
            if not self._family.skips(published):
                raise BadInput(
                    f"{file} has a tensor {name} that this family does not use; "
                    "use a checkpoint listed in docs/models.md"
                )

    def check_file(self, file: str) -> None:
        """Refuse a missing shard, or a truncated one if it is here."""
        if file not in self.shards.sizes or self.shards.is_here(file):
            self._header(file)

    def array(self, tensor: Tensor) -> Floats:
        (stored, *_) = self._open(tensor)
        self._expect(tensor.name, stored, _PLAIN, tensor.shape)
        return storage.widen(stored.dtype, tensor.pick(stored.data))

    def rows(self, tensor: Tensor) -> Floats | Mxfp4:
        """The matrix that `tensor` picks. MXFP4 comes undecoded, where its blocks stay whole."""
        stored, *scales = self._open(tensor)
        if scales and stored.dtype in ("U8", "I8"):
            return self._mxfp4(tensor, stored, scales[0])

        self._expect(tensor.name, stored, ("F8_E4M3",) if scales else _PLAIN, tensor.shape)
        values = storage.widen(stored.dtype, tensor.pick(stored.data))
        if not scales:
            return values
        *stack, rows, cols = tensor.shape
        grid = (*stack, -(-rows // FP8_BLOCK), -(-cols // FP8_BLOCK))
        self._expect(tensor.name, scales[0], ("F32", "BF16", "F8_E8M0"), grid, part=1)
        whole = replace(tensor, picked=None, picked_cols=None)
        factors = storage.widen(scales[0].dtype, whole.pick(scales[0].data))
        return storage.scale_fp8(values, factors, tensor.rows, tensor.columns)

    def _mxfp4(self, tensor: Tensor, pairs: StoredTensor, scales: StoredTensor) -> Floats | Mxfp4:
        *stack, rows, cols = tensor.shape
        turned = self._spelling(tensor.name)[0].endswith("_blocks")
        if turned:
            rows, cols = cols, rows
        row_shape = (cols // BLOCK, BLOCK // 2) if turned else (cols // 2,)
        self._expect(tensor.name, pairs, ("U8", "I8"), (*stack, rows, *row_shape))
        self._expect(tensor.name, scales, ("U8", "F8_E8M0"), (*stack, rows, cols / BLOCK), part=1)
        along_blocks = tensor.transposed == turned
        as_stored = tensor if along_blocks else tensor.T
        whole_rows = replace(as_stored, transposed=False, picked_cols=None)
        unpacked = storage.unpack_mxfp4(whole_rows.pick(pairs.data), whole_rows.pick(scales.data))
        if along_blocks and tensor.picked_cols is None:
            return unpacked
        values = unpacked.values()[:, as_stored.columns]
        return values if along_blocks else values.T

    def _spelling(self, name: str) -> tuple[str, ...]:
        found = (s for s in storage.spellings(name) if all(part in self._places for part in s))
        return next(found, ())

    def _open(self, tensor: Tensor) -> list[StoredTensor]:
        """Mapped afresh each time, so that what has been read does not stay in our memory."""
        parts = []
        for name, file in (self._places[part] for part in self._spelling(tensor.name)):
            entry = self._entry(name, file)
            path, kind = self.shards.get(file), DTYPES[entry.dtype]
            with disk_errors(path):
                data: NDArray[Any] = np.memmap(path, kind, "r", entry.offset, entry.shape or (1,))
            parts.append(StoredTensor(entry.dtype, np.asarray(data).reshape(entry.shape)))
        return parts

    def _entry(self, name: str, file: str) -> TensorEntry:
        entry = self._header(file).get(name)
        if entry is None or not entry.size:
            raise BadInput(f"{file} lacks its tensor {name}; download the checkpoint again")
        if entry.dtype not in DTYPES:
            raise self._unreadable(name, file, entry.dtype)
        return entry

    def _expect(
        self, name: str, found: StoredTensor, dtypes: tuple[str, ...], shape: object, part: int = 0
    ) -> None:
        name, file = self._places[self._spelling(name)[part]]
        if found.dtype not in dtypes:
            raise self._unreadable(name, file, found.dtype)
        if found.data.shape != shape:
            raise BadInput(
                f"{name} in {file} has the shape {found.data.shape}, but config.json calls for "
                f"{shape}; use the config.json that came with these weights"
            )

    @staticmethod
    def _unreadable(name: str, file: str, dtype: str) -> BadInput:
        return BadInput(
            f"{name} in {file} is stored as {dtype} in a way that Lumabri does not implement; "
            "use a checkpoint in bf16, f16, f32, block FP8 or MXFP4"
        )

    def _check_quantization(self) -> None:
        options = self._option("quantization_config") or {"quant_method": "fp8"}
        match options:
            case {"quant_method": "fp8"}:
                if (block := options.get("weight_block_size", [FP8_BLOCK] * 2)) != [FP8_BLOCK] * 2:
                    raise unsupported("weight_block_size", block)
            case {"quant_method": "mxfp4"} | {"format": "mxfp4-pack-quantized"}:
                pass
            case _:
                raise unsupported("quantization_config", options)

    def _option(self, key: str) -> Any:
        return self.config.get(key) or (self.config.get("text_config") or {}).get(key)

    def _header(self, file: str) -> dict[str, TensorEntry]:
        if file not in self._headers:
            path = path_of(self.shards, file)
            with disk_errors(path), path.open("rb") as opened:
                self._headers[file] = read_header(
                    str(path), path.stat().st_size, lambda _, size: opened.read(size)
                )
        return self._headers[file]
