"""How many experts an executor takes on, which it may take, and how many of them stay in RAM."""

import sys
from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import astuple, dataclass
from itertools import accumulate
from typing import Literal, NamedTuple

import numpy as np

from lumabri.bitset import Bitset
from lumabri.engine.pack import Pack
from lumabri.engine.pack.layout import ExpertLayout
from lumabri.engine.run.device import spare_vram_bytes
from lumabri.errors import BadInput
from lumabri.machine import spare_ram_bytes
from lumabri.peer.donor_disk import DonorDisk
from lumabri.settings import Settings

_DENSE_SHARE = 0.75  # of RAM, at most; the rest keeps experts flowing from disk


@dataclass(frozen=True)
class HoldOptions:
    """What the operator asked for. `hold` and `cache` count experts. False if nothing was."""

    hold: int | Literal["auto"] | None = None
    cache: int | None = None
    layers: tuple[int, ...] | None = None
    stride: tuple[int, int] | None = None  # every Nth expert of the model, from an offset

    def __bool__(self) -> bool:
        return any(value is not None for value in astuple(self))


class Room(NamedTuple):
    """What a machine can spare. `disk_bytes` is `None` if the model is on its disk already."""

    ram_bytes: int
    disk_bytes: int | None
    vram_bytes: int = 0


class Budget(NamedTuple):
    allowed: Bitset  # the set of experts that it may hold
    capacity: int  # how many of those; if fewer than all, the tracker chooses which
    resident: int  # how many fit in RAM; those beyond it and VRAM are read from disk as needed


def budget(
    holding: HoldOptions, layout: ExpertLayout, room: Room, dense: Mapping[int, int]
) -> Budget:
    """`dense` has the bytes that each layer needs beyond its experts, if it is run whole."""
    allowed = _allowed(holding, layout)
    size_bytes, count = layout.shape.size_bytes, layout.count
    costs = (size for i, size in dense.items() if len(allowed.window(i * count, count)) == count)
    worst_bytes = [0, *accumulate(sorted(costs, reverse=True))]

    def dense_bytes(experts: int) -> int:
        """The most that so many experts bring with them, whichever the tracker chooses."""
        total = worst_bytes[min(experts // layout.count, len(worst_bytes) - 1)]
        return min(total, int(_DENSE_SHARE * room.ram_bytes))

    disk_bytes = sys.maxsize if room.disk_bytes is None else room.disk_bytes
    if isinstance(holding.hold, int):
        capacity = holding.hold
    elif holding.cache:
        capacity = disk_bytes // size_bytes
    elif holding.hold == "auto":
        counts = range(1, len(allowed) + 1)
        most_bytes = min(room.ram_bytes + room.vram_bytes, disk_bytes)
        capacity = bisect_right(counts, most_bytes, key=lambda n: n * size_bytes + dense_bytes(n))
    else:
        capacity = len(allowed)
    if not capacity:
        raise BadInput(
            f"there is no room for one expert of {size_bytes / 1e6:.3g} MB; free some RAM and "
            "disk, or set LUMABRI_RAM_GB and LUMABRI_CACHE_GB to what may be used"
        )
    capacity = min(capacity, len(allowed))
    resident = (room.ram_bytes - dense_bytes(capacity)) // size_bytes
    resident = max(min(resident, holding.cache or len(allowed)), 1)
    return Budget(allowed, capacity, resident)


def dense_costs(pack: Pack) -> dict[int, int]:
    """The `dense` of `budget` and `affordable`. A layer without experts is its sponsor's cost."""
    costs = dict.fromkeys(pack.experts.layers, 0)
    for layer in range(pack.layer_count):
        costs[pack.experts.sponsor(layer)] += pack.dense_extent(layer).size
    return costs


def affordable(
    held: Mapping[int, Bitset],
    layout: ExpertLayout,
    room: Room,
    dense: Mapping[int, int],
    limits: Budget,
) -> dict[int, Bitset]:
    """The first whole layers of `held`, as far as their dense weights fit beside the experts."""
    left_bytes = room.ram_bytes - min(limits.capacity, limits.resident) * layout.shape.size_bytes
    whole = [layer for layer in dense if len(held.get(layer, ())) == layout.count]
    totals = list(accumulate(dense[layer] for layer in whole))
    return {layer: held[layer] for layer in whole[: bisect_right(totals, left_bytes)]}


def _allowed(holding: HoldOptions, layout: ExpertLayout) -> Bitset:
    layers = holding.layers or layout.layers
    if strays := set(layers).difference(layout.layers):
        raise BadInput(
            f"layer {min(strays)} has no experts; give --layers from those of "
            f"{layout.layers[0]} to {layout.layers[-1]} that have"
        )
    grid = np.zeros((max(layers) + 1, layout.count), np.bool_)
    grid[list(layers)] = True
    step, offset = holding.stride or (1, 0)
    grid &= np.arange(grid.size).reshape(grid.shape) % step == offset
    if not grid.any():
        raise BadInput(f"--stride {step}:{offset} picks no expert; give a smaller offset")
    return Bitset.from_mask(grid)


def spare_room(settings: Settings, disk: DonorDisk | None) -> Room:
    """A donor takes at most half of the disk that it could use."""
    if disk is None:
        return Room(spare_ram_bytes(settings), None, spare_vram_bytes(settings))
    disk_bytes = disk.usable_bytes() // 2
    if settings.cache_gb is not None:
        disk_bytes = min(disk_bytes, int(settings.cache_gb * 1e9))
    return Room(spare_ram_bytes(settings), disk_bytes, spare_vram_bytes(settings))
