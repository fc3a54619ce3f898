from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lumabri.bitset import Bitset
from lumabri.engine.pack.layout import ExpertLayout
from lumabri.errors import BadInput
from lumabri.peer.compute.budget import HoldOptions, Room, budget, dense_costs, whole_layers

GB = 10**9
LAYOUT = ExpertLayout(layers=(1, 2, 3), count=8, top_k=2, shape=SimpleNamespace(size_bytes=GB))
DONOR, ORIGIN = Room(7 * GB, 20 * GB), Room(7 * GB, None)  # with 6.56 GB for weights


@pytest.mark.parametrize(
    ("holding", "room", "capacity", "resident"),
    [
        (HoldOptions(), ORIGIN, 24, 6),
        (HoldOptions(cache=2), ORIGIN, 24, 2),
        (HoldOptions(hold="auto"), DONOR, 6, 6),
        (HoldOptions(hold="auto"), Room(7 * GB, 3 * GB), 3, 3),
        (HoldOptions(hold="auto", cache=4), DONOR, 20, 4),
        (HoldOptions(hold=10, cache=4), DONOR, 10, 4),
        (HoldOptions(hold=10, cache=9), DONOR, 10, 6),
        (HoldOptions(hold=10), DONOR, 10, 6),
        (HoldOptions(hold=999, layers=(2,)), DONOR, 8, 6),
        (HoldOptions(), Room(0, None), 24, 1),
    ],
)
def test_capacity_follows_the_flags_and_ram_is_never_overdrawn(holding, room, capacity, resident):
    assert budget(holding, LAYOUT, room, {})[1:3] == (capacity, resident)


def test_layers_and_strides_narrow_what_may_be_held():
    layers = budget(HoldOptions(layers=(1, 3)), LAYOUT, DONOR, {}).allowed
    assert layers == Bitset([*range(8, 16), *range(24, 32)])
    strided = budget(HoldOptions(layers=(2,), stride=(4, 1)), LAYOUT, DONOR, {}).allowed
    assert strided == Bitset([17, 21])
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


DENSE = {1: 3 * GB, 2: GB, 3: 2 * GB}


@pytest.mark.parametrize(
    ("holding", "ram_gb", "span_gb", "expected"),
    [
        # capacity, resident experts, and the GB for dense weights, calls and conversations
        (HoldOptions(hold="auto"), 16, None, (10, 10, 3, 1, 2)),
        (HoldOptions(hold="auto"), 16, 4, (8, 8, 3, 1, 4)),
        (HoldOptions(hold="auto"), 16, 0, (15, 15, 0, 1, 0)),
        (HoldOptions(hold="auto"), 8, None, (7, 7, 0, 0.625, 0)),  # too few for a whole layer
        (HoldOptions(hold="auto", stride=(2, 0)), 16, None, (12, 12, 0, 1.75, 0)),
        (HoldOptions(), 16, None, (24, 7, 6, 1, 2)),
        (HoldOptions(), 4, None, (24, 1, 2.25, 0.25, 0.5)),
        (HoldOptions(hold=16), 16, None, (16, 8, 5, 1, 2)),
        (HoldOptions(layers=(2,)), 16, None, (8, 8, 1, 2, 5)),  # The rest is shared out.
        (HoldOptions(layers=(2,)), 16, 99, (8, 2, 1, 1.1875, 11.25)),
    ],
)
def test_ram_is_divided(holding, ram_gb, span_gb, expected):
    room = Room(ram_gb * GB, None, span_bytes=span_gb and span_gb * GB)
    _, capacity, resident, *sizes = budget(holding, LAYOUT, room, DENSE)
    assert (capacity, resident, *(size / GB for size in sizes)) == expected


@given(
    ram_bytes=st.integers(5 * GB, 100 * GB),
    span_bytes=st.none() | st.integers(0, 100 * GB),
    hold=st.sampled_from([None, "auto", 1, 9, 24]),
    cache=st.sampled_from([None, 1, 9]),
)
def test_the_parts_never_exceed_the_whole(ram_bytes, span_bytes, hold, cache):
    room = Room(ram_bytes, None, span_bytes=span_bytes)
    _, _, resident, *sizes = budget(HoldOptions(hold, cache), LAYOUT, room, DENSE)
    assert min(sizes) >= 0
    assert resident * GB + sum(sizes) <= ram_bytes


def pack_of(layout, dense_gb):
    def dense_extent(layer):
        return SimpleNamespace(size=dense_gb[layer] * GB)

    return SimpleNamespace(experts=layout, layer_count=len(dense_gb), dense_extent=dense_extent)


@pytest.mark.parametrize(
    ("ram_gb", "disk_bytes", "offered", "resident"),
    [
        (8, 99 * GB, 0, 0),
        (16, 99 * GB, 2, 2),
        (99, 99 * GB, 4, 4),
        (8, None, 0, 0),  # The largest layer does not fit.
        (16, None, 4, 0),
        (99, None, 4, 4),
    ],
)
def test_a_donor_runs_the_layers_that_fit_and_an_origin_streams_the_rest(
    ram_gb, disk_bytes, offered, resident
):
    pack, room = pack_of(LAYOUT, [7, 2, 2, 2]), Room(ram_gb * GB, disk_bytes)
    held = dict.fromkeys(LAYOUT.layers, Bitset.below(8))
    limits = budget(HoldOptions(), LAYOUT, room, dense_costs(pack))
    assert whole_layers(pack, held, room, limits) == (Bitset.below(offered), Bitset.below(resident))


def test_layers_without_experts_go_with_their_neighbours():
    layout, room = ExpertLayout((2, 4), 2, 1, LAYOUT.shape), Room(99 * GB, None)
    pack = pack_of(layout, [1] * 6)
    limits = budget(HoldOptions(), layout, room, dense_costs(pack))
    first = whole_layers(pack, {2: Bitset([0, 1]), 4: Bitset([0])}, room, limits)
    assert first.offered == Bitset([0, 1, 2])
    assert whole_layers(pack, {4: Bitset([0, 1])}, room, limits).offered == Bitset([3, 4, 5])


@pytest.mark.parametrize(
    ("holding", "capacity", "resident"),
    [
        (HoldOptions(), 24, 6),  # any six, since eight take a GB each
        (HoldOptions(hold="auto", layers=(2, 3)), 16, 16),
        (HoldOptions(hold="auto", stride=(2, 0)), 10, 10),  # 4 * 1 + 4 * 0.5 + 2 * 0.25 GB
    ],
)
def test_experts_that_differ_in_size_fit_whichever_are_chosen(holding, capacity, resident):
    smaller = {2: SimpleNamespace(size_bytes=GB // 2), 3: SimpleNamespace(size_bytes=GB // 4)}
    layout = ExpertLayout((1, 2, 3), 8, 2, LAYOUT.shape, smaller)
    assert budget(holding, layout, DONOR, {})[1:3] == (capacity, resident)
