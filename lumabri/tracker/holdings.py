"""What a peer holds, as values. tracker.proto says what each field means."""

import enum
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from lumabri.bitset import Bitset
from lumabri.kernels import SLICES
from lumabri.trust.roster import Roster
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
    held: Bitset
    quota_bytes: int = 0
    claimed: Bitset = Bitset()
    is_copy: bool = False
    coming: Bitset = Bitset()

    @property
    def is_donor(self) -> bool:
        return self.quota_bytes > 0

    @property
    def is_origin(self) -> bool:
        return not (self.is_donor or self.is_copy)


@dataclass(frozen=True)
class ExpertHolding:
    """Expert `e` of layer `l` is the member `l * per_layer + e`."""

    version: Version
    layers: Bitset
    per_layer: int
    held: Bitset
    fingerprint: Mapping[str, str] = field(default_factory=dict)
    capacity: int = 0
    claimed: Bitset = Bitset()
    allowed: Bitset = Bitset()
    streamed: bool = False
    whole_layers: Bitset = Bitset()
    wants_spans: bool = False
    resident: int = 0
    ram_bytes: int = 0
    slices: Bitset = Bitset()
    speed_bytes_s: int = 0
    most_slices: int = 0
    claimed_slices: Bitset = Bitset()

    @property
    def takes_stripes(self) -> bool:
        return self.speed_bytes_s > 0 and not self.wants_spans

    @property
    def in_ram(self) -> int:
        """How many of its experts it has RAM for."""
        return min(self.resident, len(self.held)) if self.streamed else len(self.held)

    @property
    def is_donor(self) -> bool:
        return self.capacity > 0

    @property
    def every_expert(self) -> Bitset:
        whole = Bitset.below(self.per_layer)
        return Bitset().union(*(whole.shifted(layer * self.per_layer) for layer in self.layers))

    def by_layer(self, layers: Iterable[int]) -> dict[int, Bitset]:
        """The set of experts held, numbered from 0, in each of `layers` that has any."""
        held = {i: self.held.window(i * self.per_layer, self.per_layer) for i in layers}
        return {layer: experts for layer, experts in held.items() if experts}

    def slices_by_layer(self) -> dict[int, Bitset]:
        """Likewise the slices of dense matrices. The head counts as a layer after the last."""
        layers = range(-(-self.slices.end // SLICES))
        held = {layer: self.slices.window(layer * SLICES, SLICES) for layer in layers}
        return {layer: slices for layer, slices in held.items() if slices}


Holding = FileHolding | ExpertHolding


def beyond(slices: Bitset, layers: Bitset) -> Bitset:
    """Those of a holding's `slices` that are in none of the layers."""
    return slices - Bitset().union(*(Bitset.below(SLICES).shifted(i * SLICES) for i in layers))


@dataclass(frozen=True)
class Offer:
    host: str = ""
    ports: Mapping[Service, int] = field(default_factory=dict)
    files: tuple[FileHolding, ...] = ()
    experts: tuple[ExpertHolding, ...] = ()
    membership: bytes = b""
    roster: Roster | None = None
    machine_name: str = ""

    @property
    def holdings(self) -> tuple[Holding, ...]:
        return (*self.files, *self.experts)
