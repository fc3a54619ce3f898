"""What donors fetch, keep and offer of the dense weights."""

from contextlib import closing
from pathlib import Path

import psutil
import pytest

from lumabri.bitset import Bitset
from lumabri.engine.fixture import write_fixture
from lumabri.engine.packing import ensure_pack
from lumabri.engine.packing.outline import outline_of
from lumabri.limits import MIB
from lumabri.peer.compute.allotment import Allotment, extents_of
from lumabri.peer.compute.budget import HoldOptions, Room
from lumabri.store.blocks import blocks_of
from tests.support.chatter import Chatter
from tests.support.models import open_pack
from tests.support.nodes import version
from tests.support.swarm import wait_until

GB, AUTO, EVERY = 10**9, HoldOptions("auto"), Bitset.below(32)


@pytest.fixture(scope="module")
def glm():
    """It has 409 GB of experts, and 19 GB of dense weights."""
    return outline_of("GLM-5.2", "q4", Path())


def allot(pack, holding, ram_gb, disk_bytes=10**15, *, gb_s=40, is_near=True):
    room = Room(ram_gb * GB, disk_bytes)
    return Allotment(pack, version(), holding, room, gb_s * GB, is_near=is_near)


def test_slices_take_no_experts_place_whatever_the_tracker_assigns(glm):
    near, far = (allot(glm, AUTO, 45, is_near=is_near) for is_near in (True, False))
    assert near.limits.capacity == near.limits.resident == far.limits.capacity
    assert (near.offer.most_slices, far.offer.most_slices) == (13, 0)
    every = near.offer.every_expert
    stripe = Bitset(list(every)[:: -(-len(every) // near.limits.capacity)])
    for held, count in ((stripe, 13), (every.lowest(near.limits.capacity), 0)):
        whole = near.whole_layers(held)
        slices = near.slices(whole, EVERY)
        assert len(slices.window(40 * 32, 32)) == count
        used_bytes = glm.experts.most_bytes(held)[-1] + glm.bytes_of_slices(slices)
        used_bytes += near.limits.call_bytes + bool(whole.offered) * near.limits.conversation_bytes
        assert used_bytes <= 45 * GB
    assert allot(glm, AUTO, 45, disk_bytes=20 * GB).offer.most_slices < 2


def test_a_donor_with_less_ram_than_the_dense_weights_wants_spans(glm):
    assert [allot(glm, AUTO, ram_gb).offer.wants_spans for ram_gb in (10, 22)] == [True, False]


def test_a_donor_far_quicker_than_a_usual_chatter_wants_spans(glm, pack_dir):
    assert [allot(glm, AUTO, 380, gb_s=n).offer.wants_spans for n in (150, 80)] == [True, False]
    assert not allot(open_pack(pack_dir), HoldOptions(2), 380, gb_s=150).offer.wants_spans


@pytest.mark.parametrize(
    ("holding", "ram_gb", "layers"),
    [
        (HoldOptions(), 600, range(79)),
        (HoldOptions(), 45, range(78)),  # Experts that are read from disk come before the head.
        (HoldOptions(layers=(10, 11)), 600, (10, 11)),
        (HoldOptions(stride=(2, 0)), 600, ()),
    ],
)
def test_an_executor_that_is_not_placed_offers_what_it_has_ram_for(glm, holding, ram_gb, layers):
    own = allot(glm, holding, ram_gb, None)
    offered = own.slices(own.whole_layers(own.first_share), own.first_run)
    assert offered == Bitset(32 * layer + n for layer in layers for n in EVERY)


@pytest.mark.system
def test_donors_fetch_and_keep_only_their_slices(swarm, tmp_path):
    sizes = {"hidden_size": 1536, "intermediate_size": 32, "num_hidden_layers": 1}
    write_fixture(tmp_path / "checkpoint", **sizes, num_attention_heads=12, num_key_value_heads=12)
    folder = ensure_pack(str(tmp_path / "checkpoint"), "f32", tmp_path, out=tmp_path / "pack")
    pack, origin = open_pack(folder), swarm.serve("--model", folder, "--no-exec")
    dense, joining = pack.dense_extent(0), ("--join", origin.address, "--hold", 2)
    first, second = swarm.serve(*joining), swarm.serve(*joining)

    def ram_bytes(donor):
        maps = psutil.Process(donor.process.pid).memory_maps()
        return sum(each.rss for each in maps if each.path.endswith(dense.file))

    with closing(Chatter(origin, swarm.new_home(), [first, second])) as chatter:

        def slices(donor):
            return chatter.contact(donor).holding.slices

        wait_until(lambda: slices(first) == Bitset.below(64) - slices(second), "the first to yield")
        for donor, seen in zip((first, second), chatter.swarm.view().peers[1:], strict=True):
            extents = [each for each in extents_of(pack, slices(donor)) if each.file == dense.file]
            own_bytes = sum(extent.size for extent in extents)
            assert 0 < own_bytes <= seen.dense_bytes < 0.9 * dense.size
            # The kernel maps pages in groups, so those around a run's ends may come too.
            assert abs(ram_bytes(donor) - own_bytes) <= 2 * len(extents) * 2 * MIB
        [stored] = second.home.rglob(dense.file)
        blocks = {0, *(block for extent in extents for block in blocks_of(extent))}
        assert own_bytes <= 512 * stored.stat().st_blocks <= len(blocks) * MIB + 65536 < dense.size
        assert "takes stripes" in second.log()

        second.stop()
        wait_until(lambda: slices(first) == Bitset.below(64), "the first to take them back")
