"""Rounding floats to k4 and k5. test_kept_formats.py has the products in those formats."""

import numpy as np
import pytest

from lumabri import kernels
from lumabri.errors import BadInput
from lumabri.kernels import Format, Matrix
from lumabri.kernels.quantized import quantize
from lumabri.kernels.tiles import tile

both_formats = pytest.mark.parametrize("format", [Format.K4, Format.K5], ids=["k4", "k5"])


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def rounded(format, weights):
    rows, cols = weights.shape
    return Matrix(format, rows, cols, tile(format, weights)).take(np.arange(rows))


def relative_error(format, weights):
    return np.linalg.norm(rounded(format, weights) - weights) / np.linalg.norm(weights)


@pytest.mark.parametrize(("format", "most"), [(Format.K4, 0.0705), (Format.K5, 0.035)])
@pytest.mark.parametrize("size", [1e-4, 0.02, 1e5])
@pytest.mark.parametrize("cols", [1024, 576, 72])
def test_the_error_is_small_at_any_size_and_width(format, most, size, cols):
    """On such weights the error of llama.cpp's Q4_K is 7.1%, and of its Q5_K 3.6%."""
    assert relative_error(format, normal(200, cols) * np.float32(size)) < most


@both_formats
def test_each_weight_gets_its_nearest_level(format):
    weights = normal(20, 320) ** 3
    made = quantize(format, weights)
    codes = range(1 << format.bits)
    levels = [made._replace(codes=np.full_like(made.codes, code)).values() for code in codes]
    nearest = np.abs(np.stack(levels) - weights).min(axis=0)
    assert np.allclose(np.abs(made.values() - weights), nearest, rtol=0, atol=1e-5)


@both_formats
def test_rows_that_are_flat_or_far_from_zero(format):
    weights = np.zeros((4, 256), np.float32)
    weights[1], weights[2], weights[3] = 3, 1e-40, np.linspace(10, 11, 256)
    found = rounded(format, weights)
    assert not found[0].any()
    assert np.abs(found - weights).max(axis=1).tolist() == pytest.approx([0] * 4, abs=0.05)


@both_formats
def test_rows_whose_weights_differ_only_in_their_last_bits(format):
    weights = np.linspace(0.1, 4, 64, dtype=np.float32)[:, None] * (1 + 1e-7 * normal(64, 256))
    assert np.allclose(rounded(format, weights), weights, rtol=0.002, atol=0)


@both_formats
def test_the_bytes_are_the_same_on_every_instruction_set(isa, format):
    weights = normal(41, 600) ** 5 * np.logspace(-45, 1, 41, dtype=np.float32)[:, None]
    ours = tile(format, weights)
    kernels.configure("scalar", 1)
    assert np.array_equal(ours, tile(format, weights))


@both_formats
@pytest.mark.parametrize("wrong", [np.nan, np.inf, -(2.0**22)])
def test_a_weight_that_no_scale_can_hold_is_refused(format, wrong):
    weights = normal(3, 300)
    weights[2, 299] = wrong
    with pytest.raises(BadInput, match="infinite, not a number, or too large"):
        quantize(format, weights)


@both_formats
def test_the_largest_weights_that_are_taken_stay_finite(format):
    assert relative_error(format, np.sign(normal(8, 256)) * np.float32(2**22 - 1)) < 0.02
