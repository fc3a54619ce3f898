import ml_dtypes
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from lumabri.errors import BadInput
from lumabri.kernels import ExpertShape, Format, Matrix
from lumabri.kernels.library import ffi, native
from lumabri.kernels.tiles import tile, tile_codes
from tests.support import contract

shapes = given(st.integers(1, 70), st.integers(1, 130), st.integers(1, 110), st.integers(0, 99))
seeded = settings(
    max_examples=15, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck)
)


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


@pytest.mark.parametrize("format", [Format.Q8, Format.Q4, Format.MXFP4])
@seeded
@shapes
def test_a_quantised_product_is_the_written_chain(isa, format, rows, cols, count, seed):
    random, blocks = np.random.default_rng(seed), -(-cols // 32)
    stored = scales = normal(seed, rows, blocks).astype(np.float16)
    codes = random.integers(0, 16, (rows, cols), np.uint8)
    if format == Format.Q8:
        levels = random.integers(-127, 128, (rows, cols), np.int8)
        codes = levels.view(np.uint8)
    elif format == Format.Q4:
        levels = np.frombuffer(ffi.buffer(native.lib.lk_levels(format.number), 16), np.int8)[codes]
    else:
        stored = random.integers(110, 130, (rows, blocks), np.uint8)
        levels = 2 * codes.view(ml_dtypes.float4_e2m1fn).astype(np.float32)
        scales = stored.view(ml_dtypes.float8_e8m0fnu).astype(np.float32) / 2
    matrix, x = (
        Matrix(format, rows, cols, tile_codes(format, codes, stored)),
        normal(1, count, cols),
    )

    assert matrix(x).tobytes() == contract.product(x, levels, scales).tobytes()
    values = levels * np.repeat(scales.astype(np.float32), 32, axis=1)[:, :cols]
    assert np.array_equal(matrix.take(np.arange(rows)), values)


@seeded
@shapes
def test_an_exact_product_is_one_chain_over_the_columns(isa, rows, cols, count, seed):
    weights, x = normal(seed, rows, cols), normal(1, count, cols)
    matrix = Matrix(Format.F32, rows, cols, tile(Format.F32, weights))
    assert matrix(x).tobytes() == contract.exact_product(x, weights).tobytes()
    assert np.array_equal(matrix.take(np.arange(rows)), weights)


def test_the_largest_codes_do_not_saturate(isa):
    levels = np.array([[127] * 32, [-127] * 32], np.int8)
    panels = tile_codes(Format.Q8, levels.view(np.uint8), np.ones((2, 1), np.float16))
    out = Matrix(Format.Q8, 2, 32, panels)(np.full((1, 32), -127, np.float32))
    assert out.tolist() == [[-32 * 127 * 127, 32 * 127 * 127]]


def test_rows_travel_as_the_contract_quantises_them(isa):
    x = normal(0, 5, 70)
    x[0, :32] = np.arange(32) + 0.5  # ties, once the peak is 127
    x[0, 31] = 127
    x[1, :32], x[2, :32] = 0, 1e-38
    wire = ExpertShape(70, 32).encode(x).view([("scale", "<f4"), ("codes", "i1", 32)])
    codes, scales = contract.quantize_rows(x)
    assert np.array_equal(wire["codes"], codes)
    assert np.array_equal(wire["scale"], scales)
    assert wire["codes"][0, 0, :4].tolist() == [0, 2, 2, 4]


@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf])
def test_a_non_finite_input_is_not_quantised_away(isa, poison):
    x = normal(0, 1, 64)
    x[0, 40] = poison
    assert not np.isfinite(Matrix(Format.Q8, 8, 64, tile(Format.Q8, normal(1, 8, 64)))(x)).any()


@pytest.mark.parametrize(("format", "most"), [(Format.Q8, 0.006), (Format.Q4, 0.075)])
def test_quantising_weights_loses_little(format, most):
    weights = normal(0, 64, 1024) / 50
    back = Matrix(format, 64, 1024, tile(format, weights)).take(np.arange(64))
    assert np.linalg.norm(back - weights) / np.linalg.norm(weights) < most


def test_no_weight_code_is_minus_128_even_where_the_scale_rounds_down():
    weights = -np.geomspace(1e-7, 1e-2, 32 * 32, dtype=np.float32).reshape(32, 32)
    assert tile(Format.Q8, weights)[:, 64:].view(np.int8).min() == -127


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e7])
def test_weights_that_no_scale_can_hold_are_refused(value):
    with pytest.raises(BadInput, match="check the checkpoint"):
        tile(Format.Q8, np.full((1, 32), value, np.float32))


def test_a_wrong_shape_never_reaches_c():
    with pytest.raises(ValueError, match="wrong shape"):
        Matrix(Format.Q8, 8, 64, tile(Format.Q8, normal(0, 8, 64)))(normal(0, 1, 63))
