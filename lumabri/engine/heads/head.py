"""What a kind of draft head must provide."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Protocol, runtime_checkable

from numpy.typing import NDArray

from lumabri.engine.family import Ends, Expert, Family
from lumabri.engine.seams import Carry, Experts, State
from lumabri.engine.weights import Tensor, Weights, WeightSource
from lumabri.kernels import Floats, Format, Matrix


@runtime_checkable
class HeadState(State, Protocol):
    """What a head remembers of one conversation. `length` counts the positions it was shown."""

    def observe(self, ids: Sequence[int], first: int, rows: Carry) -> None:
        """Take what left the last layer from position `first` on. After a gap it begins afresh."""

    def steps_due(self, guesses: Sequence[int]) -> int | None:
        """How often `logits` would have to run the head. None if it cannot guess so far."""

    def logits(self, ids: Sequence[int], guesses: Sequence[int]) -> Floats | None:
        """For the token after these. It must have been shown all positions but the last id's.

        None means that it spent the call catching up.
        """


class Head(ABC):
    """A head's layers are mostly of its trunk's design, so they are built as a model of their own.

    That is `body`. It names tensors as the trunk does, and `published` gives their real names.
    """

    KIND: ClassVar[str]  # Its name in pack.json.
    HAS_EXPERTS: ClassVar[bool] = True

    body: Family

    def __init__(self, trunk: Family, layers: int) -> None:
        self.layers = layers
        self.trunk = trunk
        self.widens_carry = False  # If it does, it puts a trunk here that passes more on.

    @classmethod
    @abstractmethod
    def landmarks(cls, trunk: Family) -> Sequence[str]:
        """For each layer that it may have, a tensor that shows so. Empty for another family."""

    @abstractmethod
    def published(self, name: str) -> str: ...

    @abstractmethod
    def build(
        self, weights: Sequence[Weights], ends: Ends, experts: Experts | None
    ) -> Callable[[], HeadState]:
        """Returns what begins a conversation. There are `weights` for each layer."""

    def expert(self, layer: int, number: int, names: Container[str]) -> Expert:
        expert = self.body.expert(layer, number, _RenamedNames(names, self.published))
        gate, up, down = (replace(it, name=self.published(it.name)) for it in expert[:3])
        return Expert(gate, up, down)

    def for_body(self, w: Weights) -> Weights:
        return replace(w, source=_RenamedWeights(w.source, self.published))


@dataclass(frozen=True)
class _RenamedNames:
    names: Container[str]
    rename: Callable[[str], str]

    def __contains__(self, name: object) -> bool:
        return self.rename(str(name)) in self.names


@dataclass(frozen=True)
class _RenamedWeights:
    source: WeightSource
    rename: Callable[[str], str]

    def matrix(self, key: str, format: Format, parts: tuple[Tensor, ...]) -> Matrix:
        return self.source.matrix(self.rename(key), format, tuple(map(self._renamed, parts)))

    def array(self, tensor: Tensor, dtype: str) -> NDArray[Any]:
        return self.source.array(self._renamed(tensor), dtype)

    def _renamed(self, tensor: Tensor) -> Tensor:
        return replace(tensor, name=self.rename(tensor.name))
