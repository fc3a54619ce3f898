"""A folder that was converted for Colibri, read as the checkpoint that it was made from."""

import logging
import math
import re
from typing import Any

import numpy as np

from lumabri.engine.packing.checkpoint import Checkpoint
from lumabri.engine.packing.colibri import inkling
from lumabri.engine.packing.colibri.codes import CodedMatrix, find_matrix, find_merged
from lumabri.engine.packing.colibri.conversation import missing_files
from lumabri.engine.packing.shards import Shards
from lumabri.engine.packing.storage import Mxfp4
from lumabri.engine.packing.tensor_files import TensorFiles
from lumabri.engine.weights import Tensor
from lumabri.errors import BadInput
from lumabri.kernels import Floats, Format
from lumabri.kernels.quantized import Quantized, integer_format

_EXPERT_PART = re.compile(r"(.*\.experts\.[0-9]+)\.(gate|up|down)_proj\.weight")
_ORDER_OF_PARTS = ("gate", "up", "down")

log = logging.getLogger(__name__)


class Container(Checkpoint):
    """A matrix `X` is integers if there are scales `X.qs`. Any other is as in a checkpoint."""

    def __init__(
        self, shards: Shards, config: dict[str, Any], files: TensorFiles, hurry: bool = False
    ) -> None:
        has_indexer = any(".indexer." in name for name in files.places)
        if config.get("model_type") == "glm_moe_dsa" and not has_indexer:
            log.warning("%s lacks GLM's indexer, so it attends to every position", shards.name)
            config = config | {"use_indexer": False}
        super().__init__(shards, config, files, hurry)

    def companions(self) -> dict[str, bytes]:
        found = super().companions()
        return found | missing_files(self.config["model_type"], found)

    def kept_format(self, tensor: Tensor) -> Format | None:
        if not (found := self._find_codes(stored := self._locate(tensor))):
            return super().kept_format(tensor)
        return integer_format(found.bits) if _keeps_groups(stored) else None

    def rows(self, tensor: Tensor) -> Floats | Mxfp4 | Quantized:
        if not (matrix := self._find_codes(stored := self._locate(tensor))):
            return super().rows(tensor)
        codes, scales = map(self._files.data, self._parts(stored.name))
        picked = stored.columns if stored.transposed else stored.rows
        first = (stored.item or 0) * stored.shape[-2]
        rows = slice(first + picked.start, first + picked.stop, picked.step)
        try:
            quantized = matrix.read(codes, scales, rows)
        except BadInput as error:
            raise BadInput(f"in {tensor.name}, {error}") from None
        if _keeps_groups(stored):
            return quantized
        values = quantized.values()
        return values.T[stored.rows] if stored.transposed else values[:, stored.columns]

    def array(self, tensor: Tensor) -> Floats:
        """GLM's converter makes integers of any tensor with two axes, even a small one."""
        if not self._find_codes(self._locate(tensor)):
            return super().array(tensor)
        rows = self.rows(tensor)
        return rows if isinstance(rows, np.ndarray) else rows.values()

    def _published(self, name: str) -> str:
        if self.config["model_type"] == "inkling_mm_model":
            return inkling.published_name(name)
        if name.startswith(("model.layers.", "model.embed_tokens.", "model.norm.")):
            name = self._family.ROOT + name.removeprefix("model")
        return self._family.respell(name)

    def _parts(self, name: str) -> list[str]:
        spellings = [
            (name, f"{name}.qs"),
            (name + inkling.GATES_THEN_UPS, f"{name}{inkling.GATES_THEN_UPS}.qs"),
            (name + inkling.GATES_THEN_UPS,),
            (name + inkling.GATES, name + inkling.UPS),
        ]
        if expert := _EXPERT_PART.fullmatch(name):
            spellings.append((f"{expert[1]}.merged_weight", f"{expert[1]}.qs"))
        for parts in spellings:
            if all(part in self._names for part in parts):
                return [self._names[part] for part in parts]
        return super()._parts(name)

    def _locate(self, tensor: Tensor) -> Tensor:
        is_one_tensor = tensor.name + inkling.GATES_THEN_UPS in self._names
        if is_one_tensor or tensor.name + inkling.GATES in self._names:
            return inkling.separated(tensor, is_one_tensor)
        return tensor if self._has_codes(tensor.name) else super()._locate(tensor)

    def _has_codes(self, name: str) -> bool:
        return any(part.endswith(".qs") for part in self._parts(name))

    def _find_codes(self, tensor: Tensor) -> CodedMatrix | None:
        """A stack of matrices counts as one. This reads only headers."""
        if not self._has_codes(tensor.name):
            return None
        codes, scales = map(self._files.entry, names := self._parts(tensor.name))
        sizes = codes.size, math.prod(scales.shape)
        if names[0].endswith(".merged_weight") and (part := _EXPERT_PART.fullmatch(tensor.name)):
            shape = self._family.mixture().shape
            expert = find_merged(shape.width, shape.inner, *sizes)
            matrix = expert[_ORDER_OF_PARTS.index(part[2])] if expert else None
        else:
            matrix = find_matrix(math.prod(tensor.shape[:-1]), tensor.shape[-1], *sizes)
        if not matrix or codes.dtype not in ("U8", "I8") or scales.dtype != "F32":
            raise BadInput(
                f"{names[0]} has {sizes[0]:,} bytes and {sizes[1]:,} scales, which is none of "
                f"Colibri's integer formats for the shape {tensor.shape}; its E8 and FP8 are not "
                "read, so use a container in int2, int3, int4 or int8, with its own config.json"
            )
        return matrix


def _keeps_groups(tensor: Tensor) -> bool:
    """Whether the columns that share a scale stay side by side."""
    return not tensor.transposed and tensor.picked_cols is None
