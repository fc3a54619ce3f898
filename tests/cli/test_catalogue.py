"""Which models a new swarm is offered."""

import pytest

from lumabri.cli.guide.catalogue import PUBLISHED, candidates, missing_ram_bytes
from lumabri.engine.packing import ensure_pack
from lumabri.engine.packing.needs import needs_of
from lumabri.engine.packing.outline import outline_of
from lumabri.engine.packing.stored import stored_packs

GB = 10**9
GRANITE = "granite-3.1-1b-a400m-instruct"


@pytest.mark.parametrize(
    ("ram_gb", "disk_gb", "fitting", "wanting_ram"),
    [
        (0.5, 500, [], [GRANITE]),
        (10, 1, [], []),
        (10, 20, [GRANITE], ["gpt-oss-20b", "Qwen3-30B-A3B"]),
        (20, 100, [GRANITE, "gpt-oss-20b"], ["Qwen3-30B-A3B", "gpt-oss-120b"]),
    ],
)
def test_only_what_this_machine_can_serve_is_offered(ram_gb, disk_gb, fitting, wanting_ram):
    offered = candidates([], ram_gb * GB, disk_gb * GB)
    assert [c.name for c in offered if not missing_ram_bytes(c, ram_gb * GB)] == fitting
    assert [c.name for c in offered if missing_ram_bytes(c, ram_gb * GB)] == wanting_ram


def test_packs_that_are_here_come_first_and_open_without_the_hub(checkpoint, tmp_path):
    q4, q8 = (ensure_pack(str(checkpoint), quant, tmp_path) for quant in ("q4", "q8"))
    granite = q4.rename(q4.with_name(f"ibm-granite--{GRANITE}-q4"))
    (q8.with_name(".other-q8.unfinished") / "pack").mkdir(parents=True)
    offered = candidates(stored_packs(tmp_path), 4 * GB, 2 * GB)
    assert [candidate.name for candidate in offered] == [GRANITE, "tiny"]
    assert [ensure_pack(c.source, c.quant, tmp_path) for c in offered] == [granite, q8]


def test_a_pack_is_offered_whatever_its_folder_says_of_its_format(checkpoint, tmp_path):
    pack = ensure_pack(str(checkpoint), "q8", tmp_path)
    pack = pack.rename(pack.with_name("my-model"))
    [offered] = candidates(stored_packs(tmp_path), 0, 0)
    assert ensure_pack(offered.source, offered.quant, tmp_path) == pack


@pytest.mark.granite
def test_the_stated_sizes_are_those_of_needs(tmp_path):
    granite = PUBLISHED[0]
    needs = needs_of(outline_of(granite.source, granite.quant, tmp_path))
    assert round(needs.pack_bytes, -8) == granite.pack_bytes
    assert round(needs.chatter_ram_bytes, -8) == granite.dense_bytes
