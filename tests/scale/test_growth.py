"""Sizes and memory as a model grows. Times are for benchmarks/growth.py."""

import pytest

from lumabri.engine.fixture.tiny import CONFIGS
from lumabri.engine.packing.plan import Plan
from lumabri.store.folder import Folder
from tests.support import growth
from tests.support.hollow import HollowFolder, write_hollow_pack


def test_a_hollow_pack_is_given_its_true_hashes(tmp_path):
    plan = Plan(CONFIGS["granitemoe"] | {"intermediate_size": 1024}, "q8")
    pack = write_hollow_pack(plan, tmp_path / "pack")
    HollowFolder(pack, tmp_path / "told").remember_hashes()
    told = Folder(pack, tmp_path / "told", progress=lambda *_: pytest.fail("it hashed again"))
    assert told.manifest.files["experts-000.safetensors"].block_count > 2
    assert told.root == Folder(pack, tmp_path / "hashed").root


@pytest.mark.system
def test_a_model_of_kimi_k3s_size_is_signed_served_placed_and_read(tmp_path):
    figures = growth.hollow(tmp_path, growth.KIMI)
    assert figures["Pack, GB"] > 1500
    assert figures["Experts"] == 82_432
    assert figures["Manifest, KB"] < 25
    assert figures["Locate, KB"] < 100
    assert figures["Fetched for that, MB"] < 20
    assert max(figures["Sign, MB"], figures["Origin's peak by then, MB"]) < 250


@pytest.mark.system
def test_ten_times_the_weights_take_no_more_memory_to_pack_sign_or_serve(tmp_path):
    small, large = (
        growth.with_weights(tmp_path / str(count), growth.WIDTHS | {"num_experts": count})
        for count in (8, 96)
    )
    assert large["Pack, GB"] - small["Pack, GB"] > 0.2
    for name in ("Pack, MB", "Sign, MB", "Origin's start, MB"):
        assert large[name] < small[name] + 40, name
