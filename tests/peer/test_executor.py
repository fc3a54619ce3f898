"""Sizes that matter, on a model wide enough that an expert is about a block and a row 9 KB."""

from contextlib import closing
from types import SimpleNamespace

import pytest

from lumabri.engine.fixture import write_fixture
from lumabri.engine.generate.job import CHUNK_ROWS
from lumabri.engine.packing import ensure_pack
from lumabri.engine.run.experts import LocalExperts
from lumabri.limits import MAX_MESSAGE_BYTES, MAX_ROWS_PER_CALL, MIB
from lumabri.swarm.peers import waiting
from tests.support.chatter import Chatter
from tests.support.experts_suite import random_call
from tests.support.footprint import weights_bytes
from tests.support.models import local_generator, open_pack
from tests.support.swarm import Swarm, wait_until

CACHED = 3


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """`cached` holds layer 0 with few experts in RAM, and `resident` holds all of layer 1."""
    folder = tmp_path_factory.mktemp("wide")
    sizes = {"hidden_size": 2304, "intermediate_size": 32, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 18, "num_key_value_heads": 1}
    write_fixture(folder / "checkpoint", **sizes, **heads)
    pack = ensure_pack(str(folder / "checkpoint"), "f32", folder, out=folder / "pack")
    with Swarm(folder / "swarm") as swarm:
        origin = swarm.serve("--model", pack, "--no-exec")
        cached = swarm.start("--join", origin.address, "--layers", 0, "--cache", CACHED)
        resident = swarm.serve("--join", origin.address, "--layers", 1)
        donors = [cached.wait_until_ready(), resident]
        with closing(Chatter(origin, swarm.new_home(), donors)) as chatter:
            yield SimpleNamespace(
                swarm=swarm,
                origin=origin,
                pack=open_pack(pack),
                chatter=chatter,
                cached=cached,
                resident=resident,
            )


def experts_in_ram(donor, layout):
    return weights_bytes(donor.process.pid, "experts-") / layout.shape.size_bytes


def test_a_prefill_of_more_than_4_mib_goes_to_one_peer_in_one_call(wide):
    ids = [n % 250 for n in range(CHUNK_ROWS)]
    assert len(ids) * wide.pack.experts.shape.row_bytes > 4 * MIB
    before = wide.chatter.calls(wide.resident)
    assert (
        wide.chatter.model.logits(ids).tobytes() == local_generator(wide.pack).logits(ids).tobytes()
    )
    assert wide.chatter.calls(wide.resident) == before + 1


def test_a_call_too_large_for_one_message_goes_in_pieces(wide):
    call = random_call(wide.pack, MAX_ROWS_PER_CALL)
    assert call.rows.nbytes > MAX_MESSAGE_BYTES
    assert (wide.chatter.swarm.experts.start(call)() == LocalExperts(wide.pack).start(call)()).all()


def test_a_donor_that_freezes_under_a_large_call_is_found_by_its_link(wide, monkeypatch):
    monkeypatch.setattr(waiting, "CALL_PATIENCE_S", 3600)
    chatter = Chatter(wide.origin, wide.swarm.new_home(), [wide.resident], experts="auto")
    call = random_call(wide.pack, CHUNK_ROWS, seed=1)  # for layer 1
    with closing(chatter):
        wide.resident.freeze()
        try:
            sums = chatter.swarm.experts.start(call)()
        finally:
            wide.resident.thaw()
        assert (sums == LocalExperts(wide.pack).start(call)()).all()
        assert chatter.swarm.tally.read().failovers == 1
    wide.chatter.wait_for(wide.resident)


def test_a_donor_fetches_only_its_own_experts(wide):
    files = (path for path in wide.resident.home.rglob("*") if path.is_file())
    stored_bytes = sum(512 * path.stat().st_blocks for path in files)
    dense_bytes = wide.pack.dense_extent(1).size  # so that it can run its layer whole
    assert 0 <= stored_bytes - wide.pack.experts.file_bytes(0) < dense_bytes + MIB


def test_a_donor_stays_within_its_cache(wide):
    layout = wide.pack.experts
    call = random_call(wide.pack, rows=64)
    assert len(set(call.experts.flat)) == layout.count
    wide.chatter.swarm.experts.start(call)()
    assert experts_in_ram(wide.resident, layout) >= layout.count
    checking = 8 * MIB / layout.shape.size_bytes  # Four readers have two blocks each.
    assert CACHED - 1 <= experts_in_ram(wide.cached, layout) <= CACHED + checking < layout.count


def test_a_donor_is_not_offered_until_it_has_loaded(wide):
    """With the only maintainer frozen, the donor can register but not fetch."""
    tracker = wide.swarm.serve("--tracker-only")
    folder = wide.swarm.folder.parent / "pack"
    publisher = wide.swarm.serve("--model", folder, "--no-exec", "--join", tracker.address)
    first = wide.swarm.serve("--join", tracker.address, "--layers", 0)
    with closing(Chatter(tracker, wide.swarm.new_home(), experts="auto")) as chatter:
        first.stop()
        publisher.freeze()
        # It has the manifest and layer 0 from its first run.
        donor = wide.swarm.start("--join", tracker.address, "--layers", "0,1", home=first.home)

        def loading():
            return [p for p in chatter.swarm.view().peers if p.status == "loading"]

        assert wait_until(loading)[0].experts == 0
        assert "ready" not in donor.log()
        publisher.thaw()
        chatter.wait_for(donor.wait_until_ready())
        assert len(chatter.contact(donor).held) == 2 * chatter.layout.count
