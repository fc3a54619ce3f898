"""What the packer needs of a model, however its files store it."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, Protocol

from lumabri.engine.packing.shards import Shards
from lumabri.engine.packing.storage import Mxfp4
from lumabri.engine.weights import Tensor
from lumabri.kernels import Floats, Format
from lumabri.kernels.quantized import Quantized


class Source(Protocol):
    """Tensors go by their published names, which are those that the family asks for."""

    shards: Shards
    config: dict[str, Any]  # as config.json has it

    def __contains__(self, name: object) -> bool: ...

    def companions(self) -> dict[str, bytes]:
        """The files that go into the pack beside the weights, such as the tokenizer."""

    def kept_format(self, tensor: Tensor) -> Format | None:
        """The format that holds a matrix's codes as they are, if it has any. Reads no weights."""

    def rows(self, tensor: Tensor) -> Floats | Mxfp4 | Quantized:
        """The matrix that `tensor` picks, undecoded if it has a kept format."""

    def array(self, tensor: Tensor) -> Floats:
        """A small tensor, or the part of it that `tensor` picks."""

    def check_names(self, wanted: Iterable[str]) -> None:
        """Refuse missing tensors, and tensors that would be ignored."""

    def check_file(self, file: str) -> None:
        """Refuse a missing shard, or a truncated one if it is here."""

    def values_by_shard(self, tensors: Mapping[str, Tensor]) -> Counter[str]:
        """The shards that hold these tensors, and how many of their values each has."""

    def cut(self, file: str, names: Iterable[str]) -> None:
        """Free what room can be freed in a temporary shard, of which only `names` are needed."""
