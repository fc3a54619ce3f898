"""Which experts an executor may take on, how many, and how it divides its RAM."""

import logging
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
from lumabri.engine.run.vram_budget import spare_vram_bytes
from lumabri.errors import BadInput
from lumabri.machine import spare_ram_bytes
from lumabri.peer.donor_disk import DonorDisk
from lumabri.peer.role import FILE_RAM_SHARE
from lumabri.settings import Settings

log = logging.getLogger(__name__)

# These shares of RAM are set aside before the weights get any.
_CALL_SHARE, _CONVERSATION_SHARE = 1 / 16, 1 / 8
_LEAST_CALL_BYTES, _MOST_CALL_BYTES = 24_000_000, 2_000_000_000
_MOST_CONVERSATION_SHARE = 3 / 4  # of the RAM that calls leave, whatever LUMABRI_SPAN_GB asks
_DENSE_SHARE = 3 / 4  # of the RAM for weights, at most; the rest keeps experts flowing from disk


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
    span_bytes: int | None = None  # the part of the RAM that conversations get, if that is set


class Budget(NamedTuple):
    """The resident experts and the three sizes together fit in the RAM of a `Room`."""

    allowed: Bitset  # the set of experts that it may hold
    capacity: int  # how many of those; if fewer than all, the tracker chooses which
    resident: int  # how many fit in RAM; those beyond it and VRAM are read from disk as needed
    dense_bytes: int
    call_bytes: int
    conversation_bytes: int


class WholeLayers(NamedTuple):
    """The layers that an executor runs for spans, and those whose dense weights stay in RAM."""

    offered: Bitset
    resident: Bitset


def budget(
    holding: HoldOptions,
    layout: ExpertLayout,
    room: Room,
    dense: Mapping[int, int],
    sliced_bytes: int = 0,
    *,
    wants_spans: bool = False,
) -> Budget:
    """`dense` has the bytes that each layer needs beyond its experts, if it is run whole.

    Dense weights get up to `sliced_bytes` for slices, if the experts leave that much. A donor that
    `wants_spans` has a use for those only if it holds every expert.
    """
    allowed = _allowed(holding, layout)
    expert_bytes, count = layout.most_bytes(allowed), layout.count
    costs = [size for i, size in dense.items() if len(allowed.window(i * count, count)) == count]
    if room.span_bytes == 0 or (isinstance(holding.hold, int) and holding.hold < count):
        costs = []
    worst_bytes = [0, *accumulate(sorted(costs, reverse=True))]
    call_bytes = min(max(int(_CALL_SHARE * room.ram_bytes), _LEAST_CALL_BYTES), _MOST_CALL_BYTES)
    free_bytes = max(room.ram_bytes - call_bytes, 0)
    conversation_bytes = _conversation_bytes(room, free_bytes) if costs else 0
    weight_bytes = free_bytes - conversation_bytes

    def dense_bytes(experts: int) -> int:
        """The most that so many experts bring with them, whichever the tracker chooses."""
        return worst_bytes[min(experts // count, len(costs))]

    def set_aside_bytes(experts: int) -> int:
        return min(dense_bytes(experts), int(_DENSE_SHARE * weight_bytes))

    def needed_bytes(experts: int) -> int:
        return expert_bytes[experts] + set_aside_bytes(experts)

    def fitting(size_bytes: int) -> int:
        """How many experts fit, whichever they are."""
        return max(bisect_right(expert_bytes, size_bytes) - 1, 0)

    disk_bytes = sys.maxsize if room.disk_bytes is None else room.disk_bytes
    if isinstance(holding.hold, int):
        capacity = holding.hold
    elif holding.cache:
        capacity = fitting(disk_bytes)
    elif holding.hold == "auto":
        most_bytes = min(weight_bytes + room.vram_bytes, disk_bytes)
        capacity = bisect_right(range(1, len(allowed) + 1), most_bytes, key=needed_bytes)
        if costs and capacity < count:  # No layer will be whole, so conversations need no RAM.
            return budget(holding, layout, room, {}, sliced_bytes, wants_spans=wants_spans)
    else:
        capacity = len(allowed)
    if not capacity:
        raise BadInput(
            f"there is no room for one expert of {expert_bytes[1] / 1e6:.3g} MB beside "
            f"{call_bytes / 1e6:.3g} MB for calls; free some RAM and disk, or set LUMABRI_RAM_GB "
            "and LUMABRI_CACHE_GB to what may be used"
        )
    capacity = min(capacity, len(allowed))
    resident = fitting(weight_bytes - set_aside_bytes(capacity))
    resident = max(min(resident, capacity, holding.cache or capacity), 1)

    # What the experts leave goes to dense weights, and what those leave to calls and conversations.
    left_bytes = max(weight_bytes - expert_bytes[resident], 0)
    sliced_bytes = min(sliced_bytes, disk_bytes - expert_bytes[capacity])
    sliced_bytes = 0 if wants_spans and capacity < len(allowed) else sliced_bytes
    held_bytes = min(max(dense_bytes(capacity), sliced_bytes), left_bytes)
    left_bytes -= held_bytes
    more_call_bytes = min(left_bytes // 4, _MOST_CALL_BYTES - call_bytes)
    if conversation_bytes and room.span_bytes is None:
        conversation_bytes += left_bytes - more_call_bytes
    call_bytes += more_call_bytes
    return Budget(allowed, capacity, resident, held_bytes, call_bytes, conversation_bytes)


def dense_costs(pack: Pack) -> dict[int, int]:
    """The `dense` of `budget`. A layer without experts is its sponsor's cost."""
    costs = dict.fromkeys(pack.experts.layers, 0)
    for layer in range(pack.layer_count):
        costs[pack.experts.sponsor(layer)] += pack.dense_extent(layer).size
    return costs


def whole_layers(pack: Pack, held: Mapping[int, Bitset], room: Room, limits: Budget) -> WholeLayers:
    """What an executor can run for spans, given its set of experts in each layer.

    It takes the first layers, as far as their dense weights fit in RAM. If the whole model is on
    its disk it offers the rest too, and keeps room to read one of those at a time.
    """
    layout = pack.experts
    layers = range(pack.layer_count if limits.conversation_bytes else 0)
    whole = [i for i in layers if len(held.get(layout.sponsor(i), ())) == layout.count]
    sizes = [pack.dense_extent(layer).size for layer in whole]

    def first_within(size_bytes: int) -> Bitset:
        return Bitset(whole[: bisect_right(list(accumulate(sizes)), size_bytes)])

    if room.disk_bytes is None and max(sizes, default=0) <= limits.dense_bytes < sum(sizes):
        return WholeLayers(Bitset(whole), first_within(limits.dense_bytes - max(sizes)))
    return WholeLayers(*[first_within(limits.dense_bytes)] * 2)


def spare_room(settings: Settings, disk: DonorDisk | None) -> Room:
    """A donor takes at most half of the disk that it could use."""
    disk_bytes = disk.usable_bytes() // 2 if disk else None
    if disk_bytes is not None and settings.cache_gb is not None:
        disk_bytes = min(disk_bytes, int(settings.cache_gb * 1e9))
    span_bytes = None if settings.span_gb is None else int(settings.span_gb * 1e9)
    ram_bytes = int((1 - FILE_RAM_SHARE) * spare_ram_bytes(settings))
    return Room(ram_bytes, disk_bytes, spare_vram_bytes(settings), span_bytes)


def _conversation_bytes(room: Room, free_bytes: int) -> int:
    most_bytes = int(_MOST_CONVERSATION_SHARE * free_bytes)
    if room.span_bytes is None:
        return min(int(_CONVERSATION_SHARE * room.ram_bytes), most_bytes)
    if room.span_bytes > most_bytes:
        log.warning(
            "conversations get %.3g GB, since LUMABRI_SPAN_GB is a part of the %.3g GB of RAM "
            "that is lent; raise LUMABRI_RAM_GB to give them more",
            most_bytes / 1e9,
            room.ram_bytes / 1e9,
        )
    return min(room.span_bytes, most_bytes)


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
