from types import SimpleNamespace

import pytest

from lumabri.bitset import Bitset
from lumabri.engine.pack.layout import ExpertLayout
from lumabri.errors import BadInput
from lumabri.peer.compute.budget import HoldOptions, Room, affordable, budget, dense_costs

GB = 10**9
LAYOUT = ExpertLayout(layers=(1, 2, 3), count=8, top_k=2, shape=SimpleNamespace(size_bytes=GB))
DONOR, ORIGIN = Room(6 * GB, 20 * GB), Room(6 * GB, None)


@pytest.mark.parametrize(
    ("holding", "room", "capacity", "resident"),
    [
        (HoldOptions(), ORIGIN, 24, 6),
        (HoldOptions(cache=2), ORIGIN, 24, 2),
        (HoldOptions(hold="auto"), DONOR, 6, 6),
        (HoldOptions(hold="auto"), Room(6 * GB, 3 * GB), 3, 6),
        (HoldOptions(hold="auto", cache=4), DONOR, 20, 4),
        (HoldOptions(hold=10, cache=4), DONOR, 10, 4),
        (HoldOptions(hold=10, cache=9), DONOR, 10, 6),
        (HoldOptions(hold=10), DONOR, 10, 6),
        (HoldOptions(hold=999, layers=(2,)), DONOR, 8, 6),
        (HoldOptions(), Room(0, None), 24, 1),
    ],
)
def test_capacity_follows_the_flags_and_ram_is_never_overdrawn(holding, room, capacity, resident):
    assert budget(holding, LAYOUT, room, {})[1:] == (capacity, resident)


def test_layers_and_strides_narrow_what_may_be_held():
    assert budget(HoldOptions(layers=(1, 3)), LAYOUT, DONOR, {}).allowed.bits == 0xFF00FF00
    assert (
        budget(HoldOptions(layers=(2,), stride=(4, 1)), LAYOUT, DONOR, {}).allowed.bits == 0x220000
    )
    thirds = [budget(HoldOptions(stride=(3, n)), LAYOUT, DONOR, {}).allowed for n in range(3)]
    assert Bitset().union(*thirds) == Bitset(range(8, 32))
    assert {len(third) for third in thirds} == {8}


@pytest.mark.parametrize(
    ("holding", "cause"),
    [
        (HoldOptions(layers=(0, 1)), "layer 0 has no experts"),
        (HoldOptions(stride=(100, 99)), "picks no expert"),
        (HoldOptions(hold="auto"), "no room for one expert"),
    ],
)
def test_an_impossible_holding_is_refused(holding, cause):
    with pytest.raises(BadInput, match=cause):
        budget(holding, LAYOUT, Room(GB - 1, None), {})


@pytest.mark.parametrize(
    ("holding", "ram_gb", "capacity", "resident"),
    [
        (HoldOptions(hold="auto"), 10, 7, 10),  # too few for a whole layer
        (HoldOptions(hold="auto"), 12, 9, 9),
        (HoldOptions(hold="auto"), 21, 16, 16),
        (HoldOptions(hold="auto", stride=(2, 0)), 12, 12, 12),  # no layer is whole
        (HoldOptions(), 12, 24, 6),
        (HoldOptions(), 4, 24, 1),
        (HoldOptions(hold=16), 16, 16, 11),
        (HoldOptions(layers=(2,)), 8, 8, 7),
    ],
)
def test_ram_is_kept_for_the_dense_part_of_whole_layers(holding, ram_gb, capacity, resident):
    dense = {1: 3 * GB, 2: GB, 3: 2 * GB}
    assert budget(holding, LAYOUT, Room(ram_gb * GB, None), dense)[1:] == (capacity, resident)


@pytest.mark.parametrize(("ram_gb", "layers"), [(8, []), (12, [1]), (14, [1, 2]), (99, [1, 2, 3])])
def test_only_the_layers_whose_dense_part_fits_are_run_whole(ram_gb, layers):
    sizes = [7 * GB, 2 * GB, 2 * GB, 2 * GB]  # the first layer has no experts
    pack = SimpleNamespace(
        experts=LAYOUT, layer_count=4, dense_extent=lambda i: SimpleNamespace(size=sizes[i])
    )
    room, dense = Room(ram_gb * GB, None), dense_costs(pack)
    held, limits = (
        dict.fromkeys(LAYOUT.layers, Bitset.below(8)),
        budget(HoldOptions(), LAYOUT, room, dense),
    )
    assert list(affordable(held, LAYOUT, room, dense, limits)) == layers
