"""How a family names its weights.

A family builds its blocks from a `Weights`, and that one description serves every purpose. Over a
pack, the blocks get mapped matrices and can run. Over a `packing.plan.DenseFilePlan` they get
blanks, and what they asked for becomes the plan for packing, sizing and random checkpoints.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from numpy.typing import NDArray

from lumabri.engine.config import LARGEST_SIZE, inconsistent
from lumabri.engine.dense import Dense, DenseGroups
from lumabri.engine.seams import Products
from lumabri.errors import BadInput
from lumabri.kernels import CacheSize, Floats, Format, Matrix, MatrixShape


@dataclass(frozen=True)
class Tensor:
    """A tensor of the checkpoint, or a matrix within one. Nothing is read until it is packed."""

    name: str
    shape: tuple[int, ...]  # of the whole tensor, as if it were not quantised
    item: int | None = None  # first pick this index of the leading axis,
    transposed: bool = False  # then transpose,
    picked: range | None = None  # then keep these rows,
    picked_cols: range | None = None  # and these columns

    @property
    def rows(self) -> range:
        if self.picked is not None:
            return self.picked
        return range(self.shape[-1 if self.transposed else int(self.item is not None)])

    @property
    def columns(self) -> range:
        if self.picked_cols is not None:
            return self.picked_cols
        return range(self.shape[-2 if self.transposed else -1])

    @property
    def cols(self) -> int:
        return len(self.columns)

    @property
    def T(self) -> "Tensor":  # noqa: N802
        return replace(
            self, transposed=not self.transposed, picked=self.picked_cols, picked_cols=self.picked
        )

    def __getitem__(self, index: int | slice) -> "Tensor":
        """An integer picks from a stack, and a slice picks rows."""
        if isinstance(index, slice):
            return replace(self, picked=self.rows[index])
        return replace(self, item=index)

    def pick(self, whole: NDArray[Any]) -> NDArray[Any]:
        """A view of the part that this describes, in an array of the whole tensor."""
        part = whole if self.item is None else whole[self.item]
        part = part.T if self.transposed else part
        if (cols := self.picked_cols) is not None:
            part = part[:, cols.start : cols.stop : cols.step]
        rows = self.picked
        return part if rows is None else part[rows.start : rows.stop : rows.step]


def stacked_shape(parts: Sequence[Tensor]) -> tuple[int, int]:
    """The rows and columns of the matrix that has all the parts' rows."""
    return sum(len(part.rows) for part in parts), parts[0].cols


class WeightSource(Protocol):
    """Where the weights of one file of a pack come from."""

    def matrix(self, key: str, format: Format, parts: tuple[Tensor, ...]) -> Matrix: ...

    def array(self, tensor: Tensor, dtype: str) -> NDArray[Any]: ...


@dataclass(frozen=True)
class Weights:
    """The weights under a prefix of the checkpoint's names. Keys are part of the pack's format."""

    source: WeightSource
    format: Format  # of dense matrices
    prefix: str = ""
    # Each block adds the sizes of what it remembers of a conversation. Prefixes share the list.
    caches: list[CacheSize] = field(default_factory=list)
    # Likewise each matrix that is multiplied by: its shape, and the keys of its groups.
    matrices: dict[str, tuple[MatrixShape, list[str]]] = field(default_factory=dict)
    products: Products | None = None  # as `Dense` takes it

    @property
    def half_cache(self) -> bool:
        """Whether keys and values are kept as f16."""
        return self.format != Format.F32

    def __truediv__(self, name: str | int) -> "Weights":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def tensor(self, name: str, *shape: int) -> Tensor:
        if not (0 < min(shape) <= max(shape) <= LARGEST_SIZE):
            raise self._absurd(name, shape)
        return Tensor(self.prefix + name, shape)

    def matrix(self, key: str, *parts: Tensor, exact: bool = False) -> Dense:
        """The parts' rows, stacked. An `exact` matrix is never quantised."""
        key, format = self.prefix + key, Format.F32 if exact else self.format
        dense = Dense(key, self.source.matrix(key, format, parts), self.products)
        self.matrices[key] = dense.shape, [key]
        return dense

    def linear(self, name: str, rows: int, cols: int, exact: bool = False) -> Dense:
        return self.matrix(name, self.tensor(f"{name}.weight", rows, cols), exact=exact)

    def embedding(self, name: str, rows: int, cols: int) -> Matrix:
        """Its rows are only looked up, so no peer or GPU needs it."""
        tensor = self.tensor(f"{name}.weight", rows, cols)
        return self.source.matrix(self.prefix + name, self.format, (tensor,))

    def groups(self, key: str, parts: Iterable[Tensor]) -> DenseGroups:
        """A matrix of each part."""
        key = self.prefix + key
        named = {f"{key}.{i}": (part,) for i, part in enumerate(parts)}
        dense = DenseGroups(key, [self.source.matrix(k, self.format, named[k]) for k in named])
        self.matrices[key] = dense.shape, list(named)
        return dense

    def stacked(self, key: str, cols: int, **rows: int) -> Dense:
        """Several linear layers that read the same input, as one product."""
        return self.matrix(key, *(self.tensor(f"{n}.weight", r, cols) for n, r in rows.items()))

    def array(self, name: str, *shape: int) -> Floats:
        return self._small(name, shape, "F32")

    def integers(self, name: str, *shape: int) -> NDArray[Any]:
        return self._small(name, shape, "I32")

    def _small(self, name: str, shape: tuple[int, ...], dtype: str) -> NDArray[Any]:
        if math.prod(shape) > LARGEST_SIZE:
            raise self._absurd(name, shape)
        return self.source.array(self.tensor(name, *shape), dtype)

    def _absurd(self, name: str, shape: tuple[int, ...]) -> BadInput:
        return inconsistent(f"the sizes give {self.prefix}{name} the impossible shape {shape}")
