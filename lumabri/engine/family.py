"""What a model family must provide."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from lumabri.engine import config
from lumabri.engine.config import Count, Few
from lumabri.engine.run.batch import Batch
from lumabri.engine.seams import Carry
from lumabri.engine.weights import Tensor, Weights
from lumabri.kernels import ExpertShape, Floats

Layer = Callable[[Carry, Batch], Carry]
"""Returns a new carry, and leaves the given arrays unchanged."""

CarryShapes = dict[str, tuple[type, tuple[int, ...]]]


class Ends(Protocol):
    """The parts before the first layer and after the last."""

    def embed(self, ids: NDArray[np.int32]) -> Carry: ...

    def logits(self, carry: Carry) -> Floats: ...


class Mixture(NamedTuple):
    """A model's routed experts. The pack decides the format of `shape`."""

    layers: Sequence[int]
    experts: int  # in each of those layers
    top_k: int
    shape: ExpertShape


class Expert(NamedTuple):
    """Where one expert is in the checkpoint."""

    gate: Tensor
    up: Tensor
    down: Tensor
    biases: tuple[Tensor, ...] = ()  # none, or one vector for each matrix


@dataclass(frozen=True, kw_only=True)
class Family(ABC):
    """A subclass's fields are the keys of its config.json, and its methods build the model."""

    # Where the checkpoint keeps the decoder, and the head.
    ROOT: ClassVar[str] = "model"
    HEAD: ClassVar[str] = "lm_head"
    # Tensors that it may hold beyond those that the model asks for.
    SKIPPED: ClassVar[str] = r".*rotary_emb\.inv_freq"
    # Patterns in the names that other tools save tensors under, and the published spellings.
    RESPELLINGS: ClassVar[dict[str, str]] = {}
    # Config keys that change nothing for text, and other names for the fields. A class has those
    # of its bases too.
    HARMLESS: ClassVar[set[str]] = {"vision_config", "audio_config"}
    ALIASES: ClassVar[dict[str, str]] = {"model_max_length": "max_position_embeddings"}
    # The kernels that its blocks call beyond those that every model does, by the names of their
    # known answers. A class has those of its bases too.
    KERNELS: ClassVar[set[str]] = set()
    # Raised when a released family's arithmetic is corrected, so that older peers are refused.
    REVISION: ClassVar[int] = 0

    vocab_size: int
    hidden_size: int
    num_hidden_layers: Few
    max_position_embeddings: int
    rms_norm_eps: float
    tie_word_embeddings: bool = False
    num_nextn_predict_layers: Count = 0  # a draft head, stored as further layers

    def __post_init__(self) -> None:
        for key, kinds in vars(self).items():
            if key.endswith("_types") and kinds is not None and len(kinds) < self.num_hidden_layers:
                raise config.inconsistent(f"{key} must have an entry for each layer")

    @classmethod
    def from_config(cls, raw: Mapping[str, Any]) -> Self:
        """A multimodal checkpoint nests the keys that matter here under `text_config`."""
        keys, bases = dict(raw), [vars(base) for base in cls.__mro__]
        keys = config.section(keys, "text_config") | keys
        for base in bases:
            for old, new in base.get("ALIASES", {}).items():
                config.rename(keys, old, new)
        cls.respell_config(keys)
        harmless = {key for base in bases for key in base.get("HARMLESS", ())}
        return config.parse(cls, keys, lambda key: key in harmless or config.is_label(key))

    @classmethod
    def kernels(cls) -> set[str]:
        return {name for base in cls.__mro__ for name in vars(base).get("KERNELS", ())}

    @classmethod  # noqa: B027
    def respell_config(cls, keys: dict[str, Any]) -> None:
        """Move keys to where the fields expect them. Their values are not checked yet."""

    @property
    def logit_count(self) -> int:
        """How many tokens the model can produce."""
        return self.vocab_size

    def carry(self, layer: int) -> CarryShapes:
        """The type and shape of one row of each array that enters `layer`, or leaves the last."""
        return {"hidden": (np.float32, (self.hidden_size,))}

    def respell(self, name: str) -> str:
        """The published name of a tensor that another tool may have saved under its own."""
        for pattern, published in self.RESPELLINGS.items():
            name = re.sub(pattern, published, name)
        return name

    def skips(self, name: str) -> bool:
        if re.fullmatch(self.SKIPPED, name):
            return True
        if layer := re.match(rf"{self.ROOT}\.layers\.([0-9]{{1,4}})\.", name):
            return 0 <= int(layer[1]) - self.num_hidden_layers < self.num_nextn_predict_layers
        return self.tie_word_embeddings and name == f"{self.HEAD}.weight"

    @abstractmethod
    def mixture(self) -> Mixture: ...

    @abstractmethod
    def expert(self, layer: int, number: int, names: Container[str]) -> Expert:
        """`names` are the checkpoint's tensors, for families that come in two layouts."""

    @abstractmethod
    def ends(self, w: Weights) -> Ends: ...

    @abstractmethod
    def layer(self, w: Weights, index: int) -> Layer: ...
