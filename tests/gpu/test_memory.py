"""What is planned for a card. Nothing here compiles a kernel."""

import numpy as np
import pytest

from lumabri.engine.run import expert_ram, vram_budget
from lumabri.errors import BadInput
from lumabri.kernels.cuda import Card, DeviceError, Vram
from lumabri.settings import Settings
from tests.support.emulated import cuda as emulated
from tests.support.emulated.cuda import Cuda


@pytest.mark.parametrize("total_gb", [4, 24, 141])
@pytest.mark.parametrize("size_bytes", [1_671_168, 13_369_344, 26_738_688, 33_555_000])
def test_all_that_was_planned_fits_beside_a_large_call(monkeypatch, total_gb, size_bytes):
    def count_only(blocks, size):
        blocks[address := (len(blocks) + 1) << 40] = range(size)
        return address

    monkeypatch.setattr(emulated, "_allocate", count_only)
    card = Card(cuda := Cuda(total_gb * 10**9))
    cuda.runtime.memcpyAsync = lambda *_: None
    card.allocate(290_000_000)
    slots = card.room_bytes // size_bytes
    assert slots * size_bytes > 0.98 * (total_gb - 0.5) * 1e9
    vram, weights = Vram(card, slots * size_bytes), np.empty(size_bytes, np.uint8)
    assert len({vram.add(weights) for _ in range(slots)}) == slots
    assert not vram.fits(size_bytes)


def spare_vram_bytes(monkeypatch, home, cuda, **settings):
    monkeypatch.setattr(vram_budget, "open_card", lambda: Card(cuda))
    return vram_budget.spare_vram_bytes(Settings(home, device="cuda", **settings))


def test_the_setting_lowers_the_room_and_cannot_raise_it(monkeypatch, tmp_path):
    room_bytes = Card(Cuda()).room_bytes
    assert spare_vram_bytes(monkeypatch, tmp_path, Cuda()) == room_bytes
    assert spare_vram_bytes(monkeypatch, tmp_path, Cuda(), vram_gb=99) == room_bytes
    assert spare_vram_bytes(monkeypatch, tmp_path, Cuda(), vram_gb=1) == 10**9


def test_memory_that_is_shared_with_the_processor_is_not_counted_twice(monkeypatch, tmp_path):
    cuda = Cuda()
    cuda.runtime.properties["integrated"] = 1
    with pytest.raises(BadInput, match="divide it with LUMABRI_VRAM_GB and LUMABRI_RAM_GB"):
        spare_vram_bytes(monkeypatch, tmp_path, cuda)
    assert spare_vram_bytes(monkeypatch, tmp_path, cuda, vram_gb=1) == 10**9


@pytest.mark.usefixtures("any_size_suits")
def test_what_is_in_vram_needs_no_ram(monkeypatch, tmp_path, pack):
    monkeypatch.setattr(vram_budget, "open_card", lambda: Card(Cuda()))
    monkeypatch.setattr(expert_ram, "spare_ram_bytes", lambda settings: 10**9)
    half_bytes = sum(pack.store.sizes.values()) // 2
    monkeypatch.setattr(expert_ram, "available_ram_bytes", lambda: half_bytes)
    dense_bytes = vram_budget.wanted_vram_bytes(pack)

    def budget(device, vram_bytes):
        settings = Settings(tmp_path, device=device, vram_gb=vram_bytes / 1e9)
        return expert_ram.divide_ram(pack, settings).budget

    gained_bytes = budget("cuda", dense_bytes // 2)() - budget("cpu", 0)()
    assert gained_bytes == pytest.approx(7 / 8 * dense_bytes / 2, abs=8)  # less the share for work
    assert budget("cuda", half_bytes + 8) is None


def test_a_card_without_dp4a_is_refused():
    cuda = Cuda()
    cuda.runtime.properties |= dict(name=b"Tesla P100", major=6, minor=0)
    with pytest.raises(DeviceError, match="Tesla P100 is too old"):
        Card(cuda)
