"""Which slices go to the card, and what happens when it is full or fails."""

from dataclasses import replace
from itertools import combinations
from unittest import mock

import numpy as np
import pytest

from lumabri.bitset import Bitset
from lumabri.engine.pack import Pack
from lumabri.engine.run import device, vram_budget
from lumabri.engine.run.device_experts import DeviceExperts
from lumabri.engine.run.device_products import DeviceProducts
from lumabri.engine.run.experts import LocalExperts
from lumabri.engine.run.products import LocalProducts
from lumabri.engine.run.vram_budget import wanted_vram_bytes
from lumabri.errors import BadInput
from lumabri.kernels import EVERY_SLICE, SLICES, Format, Matrix, MatrixShape
from lumabri.kernels.cuda import (
    Card,
    DensePlan,
    DenseRunner,
    DeviceError,
    VramPiece,
    Workspace,
    dense,
)
from lumabri.kernels.cuda.exam import random_matrix, uploaded
from lumabri.settings import Settings
from tests.gpu.formats import EVERY_FORMAT
from tests.support.emulated.cuda import Cuda, CudaError
from tests.support.products_suite import random_product

pytestmark = pytest.mark.usefixtures("any_size_suits")

HEAD = "model.embed_tokens"
ONE_CALL = ["in", "multiply"]


def size_bytes(pack, name=HEAD, slices=EVERY_SLICE):
    return sum(piece.extent.size for piece in pack.pieces(name, slices))


class Bench:
    """Products on an emulated card, whose traffic can be watched, as can the store."""

    def __init__(self, pack, vram_bytes=10**7):
        cuda, self.store = Cuda(), mock.Mock(wraps=pack.store, sizes=pack.store.sizes)
        self.pack, self.runtime = pack, cuda.runtime
        self.products = DeviceProducts(Pack(self.store), Card(cuda), vram_bytes)

    def start(self, name=HEAD, slices=EVERY_SLICE, rows=3):
        """Returns the function that waits for the call and checks its result."""
        call = random_product(self.pack, name, rows, seed=rows)[1]
        call = call.share(self.pack.matrices[name].shape, slices)
        wait = self.products.start(call)

        def check():
            assert wait().tobytes() == LocalProducts(self.pack).start(call)().tobytes()

        return check

    def traffic(self, *arguments, **options):
        self.runtime.log.clear()
        self.start(*arguments, **options)()
        return self.runtime.log


@pytest.mark.system
class TestOnTheEmulatedCard:
    def test_slices_are_fetched_and_uploaded_on_first_use_and_give_their_ram_back(self, pack):
        bench = Bench(pack)
        bench.store.check.assert_not_called()
        assert bench.traffic(slices=range(8, 16)) == ["in", *ONE_CALL]
        [piece] = pack.pieces(HEAD, range(8, 16))
        assert {call.args for call in bench.store.check.call_args_list} == {(piece.extent,)}
        bench.store.release.assert_called_once_with(piece.extent)
        assert bench.traffic(slices=range(12, 16)) == ONE_CALL
        assert bench.traffic() == ["in", "in", *ONE_CALL]
        assert bench.traffic() == ONE_CALL

    def test_the_processor_makes_the_rest_of_a_matrix_while_the_card_works(self, pack, monkeypatch):
        bench = Bench(pack, size_bytes(pack, slices=range(8, 16)) + 64)
        bench.traffic(slices=range(8, 32))
        seen, start = [], LocalProducts.start

        def note(self, call):
            seen.append((call.slices, len(bench.runtime.queue)))
            return start(self, call)

        monkeypatch.setattr(LocalProducts, "start", note)
        assert bench.traffic() == ONE_CALL
        (before, queued), (after, still_queued), _ = seen
        outputs = pack.matrices[HEAD].shape.outputs
        assert outputs(before) == outputs(range(8))
        assert outputs(after) == outputs(range(16, 32))
        assert queued == still_queued == len(ONE_CALL)

    def test_loading_uploads_the_slices_that_are_held_and_no_others(self, pack):
        bench, first = Bench(pack), pack.layer_count * SLICES
        bench.products.load(Bitset(range(first + 8, first + 16)))
        bench.store.release.assert_called_once_with(pack.pieces(HEAD, range(8, 16))[0].extent)
        assert bench.traffic(slices=range(8, 16)) == ONE_CALL

    def test_a_draft_heads_ends_multiply_on_the_card_wherever_they_are_called(self, pack):
        bench, carry = Bench(pack), pack.ends().embed(np.int32([5]))
        bench.runtime.log.clear()
        logits = pack.ends(bench.products).logits(carry)
        assert logits.tobytes() == pack.ends().logits(carry).tobytes()
        assert bench.runtime.log == ["in", *ONE_CALL]

    def test_unloading_makes_room_for_others_and_spoils_no_pending_call(self, pack):
        bench, other = Bench(pack, size_bytes(pack)), next(iter(pack.matrices))
        pending = bench.start()
        assert bench.traffic(other) == []
        bench.products.unload()
        assert bench.traffic(other) == ["in", *ONE_CALL]
        pending()

    def test_pending_calls_end_in_any_order_or_never(self, pack):
        bench = Bench(pack)
        first, _, third, fourth = (bench.start(rows=rows) for rows in (1, 2, 3, 4))
        third(), fourth(), first()

    def test_a_large_call_takes_turns_and_closing_frees_everything(self, pack, monkeypatch):
        bench, shape = Bench(pack), pack.matrices[HEAD].shape
        monkeypatch.setattr(dense, "_TURN_BYTES", 5 * (shape.row_bytes + 4 * shape.rows))
        assert bench.traffic(rows=11) == ["in", *3 * ONE_CALL]
        pending = bench.start()
        bench.products.close()
        assert not bench.runtime.device
        assert not bench.runtime.pinned
        pending()
        assert bench.traffic() == []

    def test_small_matrices_and_those_in_f32_stay_on_the_processor(self, pack, monkeypatch):
        shape = pack.matrices[HEAD].shape
        monkeypatch.setattr(vram_budget, "LEAST_WEIGHTS", shape.rows * shape.cols)
        bench = Bench(pack)
        assert [name for name in pack.matrices if bench.traffic(name)] == [HEAD]
        assert wanted_vram_bytes(pack) == size_bytes(pack)
        assert not vram_budget.suits_a_gpu(replace(shape, is_f32=True))

    def test_rows_and_results_that_the_processor_refuses_are_refused(self, pack):
        bench, (_, call) = Bench(pack), random_product(pack, HEAD, 1)
        call.rows[..., :4] = np.float32([3e38]).view(np.uint8)
        with pytest.raises(BadInput, match="overflowed"):
            bench.products.start(call)()
        call.rows[..., -1] = 0x80
        with pytest.raises(BadInput, match="the code -128"):
            bench.products.start(call)()

    def test_when_another_program_fills_the_card_the_processor_multiplies(self, pack, caplog):
        bench = Bench(pack)
        bench.runtime.total_bytes = 100_000_000
        assert not any(bench.traffic(name) for name in pack.matrices)
        (warning,) = caplog.messages
        assert "memory is full; close other programs" in warning

    def test_a_card_that_dies_in_mid_call_is_reported_once_and_changes_nothing(self, pack, caplog):
        bench = Bench(pack)
        pending = bench.start()
        bench.runtime.fault = CudaError(719, "cudaErrorLaunchFailure: unspecified launch failure")
        assert bench.traffic(rows=2) == []
        pending()
        assert bench.traffic() == []
        (warning,) = caplog.messages
        assert "cudaErrorLaunchFailure" in warning
        bench.products.close()

    def test_a_card_with_wrong_products_is_refused_at_the_start(self, pack):
        cuda = Cuda(edit=lambda source: source.replace("own.group * count + first", "first"))
        with pytest.raises(DeviceError, match="failed the known-answer test"):
            DeviceProducts(pack, Card(cuda), 10**7)
        assert not cuda.runtime.device

    def test_one_budget_serves_dense_weights_first(self, pack, tmp_path, monkeypatch, caplog):
        for module in device, vram_budget:
            monkeypatch.setattr(module, "open_card", lambda: Card(Cuda()))
        dense_bytes, expert_bytes = wanted_vram_bytes(pack), pack.experts.shape.size_bytes

        def kinds(vram_bytes, held_bytes=None):
            settings = Settings(tmp_path, device="cuda", vram_gb=(vram_bytes + 1) / 1e9)
            return tuple(map(type, device.open_workers(pack, settings, None, held_bytes)))

        assert kinds(dense_bytes // 2) == kinds(dense_bytes) == (LocalExperts, DeviceProducts)
        assert kinds(dense_bytes + 3 * expert_bytes) == (DeviceExperts, DeviceProducts)
        assert caplog.messages[-1].endswith("and 3 experts")
        assert kinds(dense_bytes, held_bytes=0) == (DeviceExperts, type(None))
        assert caplog.messages[-1].endswith(f"and {dense_bytes // expert_bytes} experts")


def test_the_room_that_is_set_aside_holds_every_matrix(pack, mixed_pack):
    for each in pack, mixed_pack:
        quantised = [name for name, matrix in each.matrices.items() if not matrix.shape.is_f32]
        needed_bytes = sum(size_bytes(each, name) for name in quantised)
        assert needed_bytes <= wanted_vram_bytes(each) < 1.3 * needed_bytes


def test_any_slices_of_bands_that_end_within_a_strip(card):
    random, shape = np.random.default_rng(0), MatrixShape(1, 140, 72, is_f32=False)
    bands = [(EVERY_FORMAT["K4"], range(40)), (Format.Q8, range(40, 140))]
    upper, lower = (random_matrix(format, len(rows), 72, random) for format, rows in bands)
    x = random.standard_normal((5, 72), np.float32)
    right = Matrix(bands[0][0], 40, 72, upper, Matrix(Format.Q8, 100, 72, lower))(x)
    runner = DenseRunner(Workspace(card), dict(bands))
    with uploaded(card, [upper, lower]) as addresses:
        pieces = [VramPiece(at, *band) for at, band in zip(addresses, bands, strict=True)]
        for first, last in combinations((0, 7, 13, 20, 26, 32), 2):
            plan, wanted = DensePlan(shape, range(first, last), pieces), shape.edges
            outputs = runner.finish(runner.start(plan, shape.encode(x)))
            assert outputs.tobytes() == right[:, wanted[first] : wanted[last]].tobytes()
    runner.close()
