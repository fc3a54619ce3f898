import numpy as np
import pytest

from lumabri.engine.run.device_experts import DeviceExperts
from lumabri.errors import BadInput
from lumabri.kernels.cuda import Card, DeviceError
from tests.support.emulated.cuda import Cuda, CudaError
from tests.support.experts_suite import kernel_sums, random_call

pytestmark = pytest.mark.system

PLENTY = 10**9
ONE_CALL = ["in", "expand", "contract", "out"]


class Bench:
    """Experts on an emulated card, whose traffic can be watched."""

    def __init__(self, pack, slots=1000):
        cuda = Cuda()
        self.pack, self.runtime = pack, cuda.runtime
        self.experts = DeviceExperts(pack, Card(cuda), slots * pack.experts.shape.size_bytes)

    def traffic(self, rows=3, chosen=None):
        """Make a call in the first layer, check its sums, and return what the card did."""
        call = random_call(self.pack, rows)
        if chosen is not None:
            call.experts[:] = np.resize(chosen, call.experts.shape)
        self.runtime.log.clear()
        assert np.array_equal(self.experts.start(call)(), kernel_sums(self.pack, call))
        return self.runtime.log


def test_an_expert_is_uploaded_once_and_a_call_is_then_two_launches_and_two_copies(pack):
    bench = Bench(pack)
    assert bench.traffic(chosen=[1, 2, 5]) == ["in"] * 3 + ONE_CALL
    assert bench.traffic(chosen=[1, 2, 5]) == ONE_CALL
    assert bench.traffic(chosen=[-1]) == []


def test_experts_beyond_vram_run_on_the_processor_until_a_place_is_given_back(pack):
    bench, layer = Bench(pack, slots=2), pack.experts.layers[0]
    bench.experts.load(layer, [0, 1, 2])
    assert bench.traffic(chosen=[2, 3]) == []
    assert bench.traffic(chosen=[1, 2, 3]) == ONE_CALL
    bench.experts.unload(layer, [0, 2])
    assert bench.traffic(chosen=[3]) == ["in", *ONE_CALL]
    assert bench.traffic(chosen=[0]) == []
    assert bench.traffic(chosen=[0, 1, 3]) == ONE_CALL


def test_the_workspace_grows_and_closing_frees_everything(pack):
    bench = Bench(pack)
    bench.traffic(rows=1, chosen=[0])
    before = sum(map(len, bench.runtime.pinned.values()))
    assert bench.traffic(rows=1100, chosen=[0, *[-1] * 99]) == ONE_CALL
    assert sum(map(len, bench.runtime.pinned.values())) > before
    bench.experts.close()
    assert not bench.runtime.device
    assert not bench.runtime.pinned
    assert bench.traffic() == []


def test_when_another_program_fills_the_card_the_processor_takes_the_experts(pack, caplog):
    bench = Bench(pack)
    bench.runtime.total_bytes = 100_000_000
    assert bench.traffic() == bench.traffic() == []
    (warning,) = caplog.messages
    assert "memory is full; close other programs" in warning


def test_a_call_too_large_for_what_is_left_runs_on_the_processor(pack, caplog):
    bench = Bench(pack)
    bench.traffic(chosen=[0])
    bench.runtime.total_bytes -= bench.runtime.memGetInfo()[0]
    assert bench.traffic(rows=2048, chosen=[0]) == []
    assert "out of memory); close other programs" in caplog.text
    assert bench.traffic(chosen=[0]) == ONE_CALL


def test_a_card_that_dies_is_reported_once_and_changes_no_result(pack, caplog):
    bench = Bench(pack, slots=1)
    bench.traffic(chosen=[0])
    bench.runtime.fault = CudaError(719, "cudaErrorLaunchFailure: unspecified launch failure")
    assert bench.traffic(chosen=[0, 1]) == bench.traffic(chosen=[0]) == []
    (warning,) = caplog.messages
    assert "cudaErrorLaunchFailure" in warning
    bench.experts.close()


def test_a_card_with_wrong_results_is_refused_at_the_start(pack):
    cuda = Cuda(edit=lambda source: source.replace("peak / 127", "peak * (1.0f / 127)"))
    with pytest.raises(DeviceError, match="failed the known-answer test"):
        DeviceExperts(pack, Card(cuda), PLENTY)
    assert not cuda.runtime.device


def test_a_card_without_room_is_refused_at_the_start(pack):
    card = Card(Cuda(total_bytes=400_000_000))
    with pytest.raises(DeviceError, match="no room for one expert"):
        DeviceExperts(pack, card, card.room_bytes)


def test_a_card_that_is_filled_as_planned_warns_of_nothing(pack, caplog):
    card = Card(Cuda(total_bytes=500_000_000 + 6 * pack.experts.shape.size_bytes))
    experts = DeviceExperts(pack, card, card.room_bytes)
    experts.load(pack.experts.layers[0], range(pack.experts.count))
    assert not caplog.messages


def test_f32_experts_are_refused(random_pack):
    with pytest.raises(BadInput, match="use --quant q8 or q4"):
        DeviceExperts(random_pack("granitemoe", "f32"), Card(Cuda()), PLENTY)
