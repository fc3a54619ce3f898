"""What a peer holds, as values. tracker.proto says what each field means.

A set of pieces, experts or layers is an `int` whose bit `i` says whether `i` is a member, so
union is `|`, and size is `bit_count()`.
"""

import enum
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from lumabri.trust.version import Version


class Service(enum.IntEnum):
    """The value is also the offset of the service's port from the origin's."""

    MAINTAINER = 1
    EXECUTOR = 2


@dataclass(frozen=True)
class FileHolding:
    version: Version
    piece_count: int
    piece_bytes: int
    held: int
    quota_bytes: int = 0
    claimed: int = 0

    @property
    def is_donor(self) -> bool:
        return self.quota_bytes > 0


@dataclass(frozen=True)
class ExpertHolding:
    """Expert `e` of layer `l` is the member `l * per_layer + e`."""

    version: Version
    layers: int
    per_layer: int
    held: int
    fingerprint: Mapping[str, str] = field(default_factory=dict)
    capacity: int = 0
    claimed: int = 0
    allowed: int = 0
    streamed: bool = False
    whole_layers: int = 0

    @property
    def is_donor(self) -> bool:
        return self.capacity > 0

    @property
    def every_expert(self) -> int:
        whole = (1 << self.per_layer) - 1
        layers = range(self.layers.bit_length())
        return sum(whole << layer * self.per_layer for layer in layers if self.layers >> layer & 1)

    def by_layer(self, layers: Iterable[int]) -> dict[int, int]:
        """The set of experts held, numbered from 0, in each of `layers` that has any."""
        whole = (1 << self.per_layer) - 1
        return {i: held for i in layers if (held := self.held >> i * self.per_layer & whole)}


Holding = FileHolding | ExpertHolding


@dataclass(frozen=True)
class Offer:
    host: str = ""
    ports: Mapping[Service, int] = field(default_factory=dict)
    files: tuple[FileHolding, ...] = ()
    experts: tuple[ExpertHolding, ...] = ()

    @property
    def holdings(self) -> tuple[Holding, ...]:
        return (*self.files, *self.experts)
