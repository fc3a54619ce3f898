from unittest import mock

import numpy as np
import pytest

from lumabri.engine.pack import Pack
from lumabri.engine.pack.bands import Band
from lumabri.engine.pack.matrices import pieces_of
from lumabri.engine.run.products import LocalProducts
from lumabri.engine.seams import ProductCall
from lumabri.engine.weights import Tensor
from lumabri.errors import BadInput
from lumabri.kernels import EVERY_SLICE, Format
from lumabri.kernels.tiles import matrix_bytes
from lumabri.store.source import Extent
from tests.support.families import DESIGNS, Zoo
from tests.support.mixed_pack import write_mixed_pack
from tests.support.models import open_pack
from tests.support.products_suite import ProductsSuite, random_product


@pytest.fixture(scope="module")
def zoo(tmp_path_factory):
    return Zoo(tmp_path_factory.mktemp("zoo"))


class TestLocalProducts(ProductsSuite):
    @pytest.fixture(scope="class", params=[*DESIGNS, "f32", "q4s", "mixed"])
    @staticmethod
    def pack(request, zoo, tmp_path_factory):
        if request.param == "mixed":
            return open_pack(write_mixed_pack(tmp_path_factory.mktemp("mixed") / "pack"))
        if request.param in ("f32", "q4s"):
            return zoo.pack("deepseek_v4", request.param)
        return zoo.pack(request.param)

    @pytest.fixture
    def products(self, pack):
        return LocalProducts(pack)


def test_a_share_reads_only_the_header_and_its_own_part(zoo):
    store = mock.Mock(wraps=(whole := zoo.pack("mixtral")).store, sizes=whole.store.sizes)
    pack = Pack(store)
    shape = pack.matrices["lm_head"].shape
    call = random_product(pack, "lm_head", 1)[1].share(shape, range(16, 32))
    LocalProducts(pack).start(call)()
    [extent] = {each.args[0] for each in store.map.call_args_list + store.check.call_args_list}
    assert extent.size == matrix_bytes(Format.Q8, len(shape.outputs(call.slices)), shape.cols)
    assert extent.size < matrix_bytes(Format.Q8, shape.rows, shape.cols) * 0.6


def test_an_embedding_is_no_matrix_unless_it_is_the_head_too(zoo):
    assert "model.embed_tokens" not in zoo.pack("mixtral").matrices
    assert "model.embed_tokens" in zoo.pack("granitemoe").matrices


def test_a_cut_in_a_band_after_a_ragged_one_begins_with_a_whole_strip():
    bands = [Band(Format.Q8, (Tensor("a", (40, 64)),)), Band(Format.Q4, (Tensor("b", (100, 64)),))]
    [piece] = pieces_of(bands, Extent("file", 4096, 0), 0, range(96, 140))
    skipped = bands[0].size_bytes + matrix_bytes(Format.Q4, 32, 64)
    assert piece == (72, 68, Format.Q4, ("file", 4096 + skipped, matrix_bytes(Format.Q4, 68, 64)))


def test_a_product_that_overflows_is_refused(zoo):
    pack = zoo.pack("mixtral")
    shape = pack.matrices["lm_head"].shape
    rows = shape.encode(np.ones((1, shape.cols), np.float32))
    rows[..., :4] = np.float32([3e38]).view(np.uint8)
    with pytest.raises(BadInput, match="overflowed"):
        LocalProducts(pack).start(ProductCall("lm_head", rows, EVERY_SLICE))()
