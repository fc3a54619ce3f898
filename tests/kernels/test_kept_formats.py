"""The formats that keep a published model's own codes."""

import numpy as np
import pytest
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType, quants

from lumabri.engine.pack.gguf_blocks import format_of, from_blocks
from lumabri.errors import BadInput
from lumabri.kernels import ExpertShape, ExpertTable, Format, Matrix
from lumabri.kernels.formats import FORMATS, Factors
from lumabri.kernels.quantized import Quantized, from_integers, quantize, stack
from lumabri.kernels.tiles import lay_out, tile
from tests.support import contract
from tests.support.gguf_blocks import KINDS, random_blocks

KEPT = list(FORMATS.values())[4:]
every_kind = pytest.mark.parametrize("kind", KINDS, ids=lambda kind: kind.name)


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def matrix_of(rows, cols, below=None):
    return Matrix(rows.format, len(rows.codes), cols, lay_out(rows), below)


def random_rows(format, rows, cols, largest=False):
    """Quantised rows, and what the contract makes of them: levels, scales and mins by part."""
    random, blocks = np.random.default_rng(cols), -(-cols // 32)
    count = blocks * 32 // max(format.entry_cols, 1)
    codes = random.integers(0, 1 << format.bits, (rows, count), np.uint16)
    codes = codes if format.bits > 8 else codes.astype(np.uint8)
    if largest:
        codes[:] = (1 << format.bits) - 1
    signs = None
    if format.entry_cols:
        top = 1 << format.level_bits - 1
        book = random.integers(0 if format.is_grid else -top, top, format.entry_cols << format.bits)
        book[-format.entry_cols :] = top - 1
        format = format.with_codebook(book.astype(np.int8).tobytes())
        levels = book.reshape(1 << format.bits, -1)[codes].reshape(rows, -1)
    else:
        levels = codes.astype(int) - (0 if format.has_mins else 1 << format.bits - 1)
    if format.is_grid:
        signs = random.integers(0, 1 if largest else 2, levels.shape, np.uint8)
        levels = levels * (1 - 2 * signs.astype(int))

    def scales_and_factors():
        scales = random.normal(size=(rows, -(-blocks // format.blocks_per_scale))).astype(
            np.float16
        )
        scales[0] *= np.float16(2.0**-16)  # subnormal
        if format.factors == Factors.NONE:
            return scales, None, scales.astype(np.float32)
        stored = random.integers(0, 256, (rows, blocks * format.factors.size_bytes), np.uint8)
        nibbles = np.dstack([stored % 16, stored // 16]).reshape(rows, -1)
        kinds = {Factors.TWO_NIBBLES: nibbles, Factors.TWO_ODD_NIBBLES: 2 * nibbles + 1}
        factors = kinds.get(format.factors, stored.view(np.int8))
        superblock = np.arange(factors.shape[1]) * blocks // factors.shape[1] // 8
        return scales, stored, scales[:, superblock].astype(np.float32) * factors / format.divisor

    scales, factors, by_part = scales_and_factors()
    mins, min_factors, mins_by_part = scales_and_factors() if format.has_mins else [None] * 3
    quantized = Quantized(format, codes, scales, mins, factors, min_factors, signs)
    return quantized, (levels, by_part, mins_by_part)


@pytest.mark.parametrize("format", KEPT, ids=lambda format: format.name)
def test_a_product_is_the_written_chain(isa, format):
    for rows, cols, count in [(1, 5, 1), (37, 300, 1), (33, 530, 7), (16, 64, 101)]:
        quantized, (levels, scales, mins) = random_rows(format, rows, cols)
        matrix, x = matrix_of(quantized, cols), normal(1, count, cols)
        assert matrix(x).tobytes() == contract.product(x, levels, scales, mins).tobytes()

        part = levels.shape[1] // scales.shape[1]
        values = levels.astype(np.float32) * np.repeat(scales, part, axis=1)
        values += 0 if mins is None else np.repeat(mins, part, axis=1)
        chosen = np.arange(rows)[::-2]
        assert np.array_equal(matrix.take(chosen), values[chosen, :cols])


@pytest.mark.parametrize("format", KEPT, ids=lambda format: format.name)
def test_the_largest_codes_do_not_overflow(isa, format):
    quantized, meaning = random_rows(format, 2, 32, largest=True)
    for x in (np.float32([[127] * 32]), np.float32([[127] * 32, [-127] * 32] * 4)):
        assert matrix_of(quantized, 32)(x).tobytes() == contract.product(x, *meaning).tobytes()


@every_kind
def test_a_gguf_type_keeps_its_values_and_about_its_size(kind):
    raw = random_blocks(kind, 64, 768)
    expected, quantized = quants.dequantize(raw, kind), from_blocks(kind, raw)
    assert np.array_equal(quantized.values(), expected)
    assert np.array_equal(matrix_of(quantized, 768).take(np.arange(64)), expected)
    assert lay_out(quantized).nbytes <= 1.15 * raw.nbytes

    pieces = stack([from_blocks(kind, raw[40:]), from_blocks(kind, raw[:7][::-1])])
    assert np.array_equal(pieces.values(), np.vstack([expected[40:], expected[:7][::-1]]))


@every_kind
def test_a_scale_that_is_not_finite_is_refused(kind):
    cols, size_bytes = GGML_QUANT_SIZES[kind]
    raw = np.vstack([random_blocks(kind, 3, cols), np.full((1, size_bytes), 255, np.uint8)])
    with pytest.raises(BadInput, match="a scale is infinite or not a number"):
        from_blocks(kind, raw)


def test_the_types_without_a_format_are_floats_and_those_under_two_bits():
    lacking = {kind.name for kind in GGMLQuantizationType if not format_of(kind)}
    assert {"F32", "F16", "BF16", "IQ1_S", "IQ1_M", "TQ1_0"} <= lacking
    assert not {name for name in lacking if name.startswith(("IQ2", "IQ3", "IQ4", "Q4", "Q5"))}


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 8])
@pytest.mark.parametrize(("cols", "group"), [(70, 70), (200, 64)])
def test_integers_are_kept_with_their_scales_rounded(isa, bits, cols, group):
    top = 1 << bits - 1
    codes = np.random.default_rng(0).integers(-top, top, (20, cols), np.int8)
    scales = normal(0, 20, -(-cols // group))
    by_column = np.repeat(scales.astype(np.float16).astype(np.float32), group, axis=1)[:, :cols]
    matrix, x = matrix_of(from_integers(bits, codes, scales, group), cols), normal(1, 2, cols)
    assert np.array_equal(matrix.take(np.arange(20)), codes * by_column)
    assert matrix(x).tobytes() == contract.product(x, codes, by_column[:, ::32]).tobytes()


@pytest.mark.parametrize("scale", [np.nan, np.inf, -1e5])
def test_a_scale_beyond_f16_is_refused(scale):
    with pytest.raises(BadInput, match="a scale is infinite"):
        from_integers(4, np.zeros((1, 32), np.int8), np.float32([[scale]]), 32)


@pytest.mark.parametrize("codebook", [b"", bytes(2047), bytes(2047) + b"\x10", b"\xff" * 2048])
def test_a_codebook_that_the_kernels_could_not_use_is_refused(codebook):
    with pytest.raises(ValueError, match="no codebook for GRID4X512"):
        FORMATS["GRID4X512"].with_codebook(codebook)


@pytest.mark.parametrize("count", [1, 100])
def test_rows_in_several_formats_give_what_each_gives_alone(isa, count):
    k4, k6 = (random_rows(FORMATS[name], rows, 72)[0] for name, rows in (("K4", 40), ("K6", 7)))
    q8, panels = quantize(Format.Q8, normal(2, 33, 72)), tile(Format.F32, normal(3, 5, 72))
    x = normal(1, count, 72)
    alone = [matrix_of(k4, 72), matrix_of(k6, 72), Matrix(Format.F32, 5, 72, panels)]
    alone.append(matrix_of(q8, 72))
    whole = matrix_of(k4, 72, matrix_of(k6, 72, Matrix(Format.F32, 5, 72, panels, alone[-1])))
    assert whole(x).tobytes() == np.hstack([matrix(x) for matrix in alone]).tobytes()


@pytest.mark.parametrize(
    "names", [("K4", "K4", "K6"), ("GRID8X256", "MIN5", "GRID4X512"), ("TABLE4", "K2", "INT3")]
)
def test_an_expert_may_have_a_format_for_each_matrix(isa, names):
    sizes = [(40, 300), (40, 300), (300, 40)]
    stored = [random_rows(FORMATS[name], *size)[0] for name, size in zip(names, sizes, strict=True)]
    stored = [rows._replace(scales=rows.scales / np.float16(4096)) for rows in stored]
    stored = [rows._replace(mins=rows.scales) if rows.format.has_mins else rows for rows in stored]
    shape = ExpertShape(300, 40).stored_as(*(rows.format for rows in stored))
    table = ExpertTable(shape, 1)
    table.put(0, shape.assemble(*map(lay_out, stored)))
    gate, up, down = (matrix_of(rows, cols) for rows, (_, cols) in zip(stored, sizes, strict=True))
    for count in (1, 5):
        x = normal(1, count, 300)
        y = down(shape.activation(np.hstack([gate(x), up(x)])))
        sums = table.run(shape.encode(x), np.zeros((count, 1), np.int32), np.ones_like(x[:, :1]))
        assert sums.any()
        assert np.array_equal(sums, np.rint(y.astype(float) * 2**24))
