"""Reading tensors from a Hugging Face checkpoint, a few rows at a time."""

import logging
import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from lumabri.engine import families
from lumabri.engine.packing import storage
from lumabri.engine.packing.quantization import fp8_block, int4_group
from lumabri.engine.packing.shards import Shards, read_companions
from lumabri.engine.packing.storage import Mxfp4, StoredTensor
from lumabri.engine.packing.tensor_files import TensorFiles
from lumabri.engine.weights import Tensor
from lumabri.errors import BadInput
from lumabri.kernels import Floats, Format
from lumabri.kernels.quantized import Quantized, from_integers, integer_format
from lumabri.kernels.tiles import BLOCK

_FLOATS = ("BF16", "F16", "F32", "F64")
_PLAIN = (*_FLOATS, "I32", "I64")
_KEPT = {"U8": Format.MXFP4, "I8": Format.MXFP4, "I32": integer_format(4)}  # by the codes' type
_COMPARED_VALUES = 1 << 22  # at a time

# A reward trainer's head, and the ranges of activations and caches that we never round to FP8.
_UNUSED = re.compile(r"v_head\..*|.*\.(input|activation|[qkv]|kv)_scale")
_SEPARATE_EXPERT = re.compile(r"(.*\.experts)\.([0-9]+)\.(w[123]|(?:gate|up|down)_proj)\.weight")
# Where transformers keeps each of an expert's matrices in memory, and in which half.
_FUSED = {
    "gate_proj": ("gate_up_proj", 0), "up_proj": ("gate_up_proj", 1), "down_proj": ("down_proj", 0),
    "w1": ("gate_up_proj", 0), "w3": ("gate_up_proj", 1), "w2": ("down_proj", 0),
}  # fmt: skip

log = logging.getLogger(__name__)


class Checkpoint:
    """Tensors go by their published names, however the files spell and quantise them.

    With `hurry`, tied weights are compared only at their start, which is enough for sizes.
    """

    def __init__(
        self, shards: Shards, config: dict[str, Any], files: TensorFiles, hurry: bool = False
    ) -> None:
        self.shards, self.config, self._files = shards, config, files
        self._family = families.from_config(self.config)
        self._fp8_block = fp8_block(self.config)
        self._int4_group = int4_group(self.config)
        self._names = {self._published(name): name for name in self._files.places}
        self.is_tied_by_mistake = False
        if self._family.tie_word_embeddings:
            self._settle_tie(hurry)

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and bool(self._parts(name))

    def companions(self) -> dict[str, bytes]:
        return read_companions(self.shards)

    def kept_format(self, tensor: Tensor) -> Format | None:
        codes, *scales = self._spelling(self._locate(tensor).name) or [""]
        is_coded_expert = scales and ".experts." in tensor.name
        return _KEPT.get(self._files.entry(codes).dtype) if is_coded_expert else None

    def values_by_shard(self, tensors: Mapping[str, Tensor]) -> Counter[str]:
        """The shards that hold these tensors. A tensor's scales count as one value."""
        found = Counter[str]()
        for name, tensor in tensors.items():
            for index, part in enumerate(self._parts(name)):
                found[self._files.places[part]] += 1 if index else math.prod(tensor.shape)
        return found

    def cut(self, file: str, names: Iterable[str]) -> None:
        self._files.cut(file, (part for name in names for part in self._parts(name)))

    def check_names(self, wanted: Iterable[str]) -> None:
        used = set[str]()
        for name in wanted:
            if not (parts := self._parts(name)):
                raise BadInput(
                    f"{self.shards.name} has no tensor {name}, which its config.json calls for; "
                    "download the checkpoint again"
                )
            used.update(parts)
        for published, name in self._names.items():
            if not (name in used or self._family.skips(published) or _UNUSED.fullmatch(name)):
                raise BadInput(
                    f"{self._files.places[name]} has a tensor {name} that this family does not "
                    "use; use a checkpoint listed in docs/models.md"
                )

    def check_file(self, file: str) -> None:
        self._files.check_file(file)

    def array(self, tensor: Tensor) -> Floats:
        tensor = self._locate(tensor)
        stored = self._open(self._spelling(tensor.name)[0], _PLAIN, tensor.shape)
        return storage.widen(stored.dtype, tensor.pick(stored.data))

    def rows(self, tensor: Tensor) -> Floats | Mxfp4 | Quantized:
        """The matrix that `tensor` picks. Four-bit codes in whole blocks come undecoded."""
        tensor = self._locate(tensor)
        codes, *scales = self._spelling(tensor.name)
        if not scales:
            return self.array(tensor)
        if self._files.entry(codes).dtype in ("U8", "I8"):
            return self._mxfp4(tensor, codes, scales[0])
        if self._int4_group:
            return self._int4(tensor, codes, scales[0], self._int4_group)
        return self._fp8(tensor, codes, scales[0])

    def _published(self, name: str) -> str:
        """A model that was saved without its head lacks the prefix that sets the two apart."""
        is_headless = "embed_tokens.weight" in self._files.places and name != "lm_head.weight"
        return self._family.respell(f"model.{name}" if is_headless else name)

    def _settle_tie(self, hurry: bool) -> None:
        """As in transformers: either tensor stands for both, and two that differ are both used."""
        embedding, head = f"{self._family.ROOT}.embed_tokens.weight", f"{self._family.HEAD}.weight"
        if head in self._names and embedding not in self:
            self._names[embedding] = self._names.pop(head)
        elif head in self and embedding in self and not self._are_equal(embedding, head, hurry):
            log.warning("%s has a head of its own, though its config ties it", self.shards.name)
            self.is_tied_by_mistake = True
            self.config = self.config | {"tie_word_embeddings": False}
            self._family = families.from_config(self.config)

    def _are_equal(self, one: str, other: str, hurry: bool) -> bool:
        names = [*self._spelling(one), *self._spelling(other)]
        first, *_, last = entries = [self._files.entry(name) for name in names]
        if first.shape != last.shape or any(entry.dtype not in _FLOATS for entry in entries):
            return False

        def values(name: str, start: int) -> Floats:
            data = self._files.peek(name, start, _COMPARED_VALUES)
            return storage.widen(self._files.entry(name).dtype, data)

        starts = range(0, 1 if hurry else math.prod(first.shape), _COMPARED_VALUES)
        return all(np.array_equal(values(names[0], at), values(names[1], at)) for at in starts)

    def _spelling(self, name: str) -> list[str]:
        """The stored names of a tensor's values, and of any scales."""
        found = (s for s in storage.spellings(name) if all(part in self._names for part in s))
        return [self._names[part] for part in next(found, ())]

    def _parts(self, name: str) -> list[str]:
        """The stored names of all that a published tensor is read from."""
        if (parts := self._spelling(name)) or not (expert := _SEPARATE_EXPERT.fullmatch(name)):
            return parts
        return self._spelling(f"{expert[1]}.{_FUSED[expert[3]][0]}")

    def _locate(self, tensor: Tensor) -> Tensor:
        """The same values, in the tensor that holds them. Trainers save a layer's experts fused."""
        if parts := self._spelling(tensor.name):
            return self._as_turned(tensor, parts[0])
        if not (expert := _SEPARATE_EXPERT.fullmatch(tensor.name)):
            return tensor
        (name, half), (rows, cols) = _FUSED[expert[3]], tensor.shape
        shape = self._family.mixture().experts, rows * (2 if name == "gate_up_proj" else 1), cols
        own = Tensor(f"{expert[1]}.{name}", shape)[int(expert[2])][half * rows :]
        return own[tensor.rows.start : tensor.rows.stop]

    def _as_turned(self, tensor: Tensor, stored: str) -> Tensor:
        """Qwen3-VL's experts are published transposed, and transformers saves them turned back."""
        if tensor.transposed and len(tensor.shape) == 3:
            count, rows, cols = tensor.shape
            if rows != cols and self._files.entry(stored).shape == (count, cols, rows):
                return replace(tensor, shape=(count, cols, rows), transposed=False)
        return tensor

    def _int4(
        self, tensor: Tensor, words_name: str, scales_name: str, group_cols: int
    ) -> Floats | Quantized:
        *stack, rows, cols = tensor.shape
        words = self._open(words_name, ("I32",), (*stack, rows, -(-cols // 8)))
        scales = self._open(scales_name, _FLOATS, (*stack, rows, -(-cols // group_cols)))
        as_stored = tensor.T if tensor.transposed else tensor
        whole_rows = replace(as_stored, picked_cols=None)
        codes = storage.unpack_int4(whole_rows.pick(words.data))[:, :cols]
        factors = storage.widen(scales.dtype, whole_rows.pick(scales.data))
        coded = from_integers(4, codes, factors, group_cols)
        if tensor == whole_rows and cols % BLOCK == 0:
            return coded
        values = coded.values()[:, as_stored.columns]
        return values.T if tensor.transposed else values

    def _fp8(self, tensor: Tensor, codes_name: str, scales_name: str) -> Floats:
        """There is a scale for each block, for each row, or for the whole matrix."""
        *stack, rows, cols = tensor.shape
        codes = self._open(codes_name, ("F8_E4M3",), tensor.shape)
        blocks = {(*stack, *grid): (rows, cols) for grid in ((), (1,), (1, 1))}
        blocks |= {(*stack, *grid): (1, cols) for grid in ((rows,), (rows, 1))}
        height, width = self._fp8_block
        blocks[usual := (*stack, -(-rows // height), -(-cols // width))] = self._fp8_block
        shape = found if (found := self._files.entry(scales_name).shape) in blocks else usual
        scales = self._open(scales_name, (*_FLOATS, "F8_E8M0"), shape)

        block = blocks[shape]
        grid = scales.data.reshape(*stack, -(-rows // block[0]), -1)
        whole = replace(tensor, picked=None, picked_cols=None)
        return storage.scale_fp8(
            storage.widen(codes.dtype, tensor.pick(codes.data)),
            storage.widen(scales.dtype, whole.pick(grid)),
            block[::-1] if tensor.transposed else block,
            tensor.rows,
            tensor.columns,
        )

    def _mxfp4(self, tensor: Tensor, pairs_name: str, scales_name: str) -> Floats | Mxfp4:
        *stack, rows, cols = tensor.shape
        turned = pairs_name.endswith("_blocks")
        if turned:
            rows, cols = cols, rows
        row_shape = (cols // BLOCK, BLOCK // 2) if turned else (cols // 2,)
        pairs = self._open(pairs_name, ("U8", "I8"), (*stack, rows, *row_shape))
        scales = self._open(scales_name, ("U8", "F8_E8M0"), (*stack, rows, cols / BLOCK))
        along_blocks = tensor.transposed == turned
        as_stored = tensor if along_blocks else tensor.T
        whole_rows = replace(as_stored, transposed=False, picked_cols=None)
        unpacked = storage.unpack_mxfp4(whole_rows.pick(pairs.data), whole_rows.pick(scales.data))
        if along_blocks and tensor.picked_cols is None:
            return unpacked
        values = unpacked.values()[:, as_stored.columns]
        return values if along_blocks else values.T

    def _open(self, name: str, dtypes: tuple[str, ...], shape: object) -> StoredTensor:
        entry, file = self._files.entry(name), self._files.places[name]
        if entry.dtype not in dtypes:
            raise BadInput(
                f"{name} in {file} is stored as {entry.dtype} in a way that Lumabri does not "
                "implement; use a checkpoint in a format listed in docs/models.md"
            )
        if entry.shape != shape:
            raise BadInput(
                f"{name} in {file} has the shape {entry.shape}, but config.json calls for "
                f"{shape}; use the config.json that came with these weights"
            )
        return StoredTensor(entry.dtype, self._files.data(name))
