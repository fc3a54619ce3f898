"""The known-answer test on the GPU.

It runs the very code that will serve, in the model's own formats and at its experts' shape. The
answers are those of the processor's kernels, which have passed their own test.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from lumabri.errors import BadInput
from lumabri.kernels.cuda.card import Card, DeviceError
from lumabri.kernels.cuda.dense import DensePlan, DenseRunner, VramPiece
from lumabri.kernels.cuda.experts import ExpertRunner
from lumabri.kernels.experts import ExpertShape, ExpertTable
from lumabri.kernels.formats import LANES, Factors, Format
from lumabri.kernels.matrix import Matrix
from lumabri.kernels.products import EVERY_SLICE, MatrixShape, Multiplier
from lumabri.kernels.tiles import Bytes, blocks_of, matrix_bytes, panel_bytes

_FACTOR_RMS = {Factors.NONE: 1, Factors.TWO_NIBBLES: 9, Factors.TWO_ODD_NIBBLES: 18}
_BYTE_RMS = 74

# Expert 0 fills one group and starts another. Expert 1 has subnormal scales, and rows that are
# large enough to make up for them, so that flushing would show.
_ROUTES = np.array([[0, -1], [0, 0], [0, -1], [-1, 0], [0, -1], [1, 1], [-1, 1]], np.int32)
_SIZES = (1, 0.1, 8, 1e-35, 0, 1, 1)
# Narrow experts get those rows several times: an inexact division spoils only one block in twenty.
_BLOCKS_PER_ROUTE = 32

# It takes more than two rounds, and ends within a block, a superblock and a strip.
_DENSE_SHAPE = MatrixShape(groups=2, rows=40, cols=2150, is_f32=False)
_DENSE_SIZES = (1, 1e-29, 0, 1e4, 0.1)


def examine_experts(runner: ExpertRunner) -> None:
    """Raise `DeviceError` unless the card gives the processor's bits."""
    card, shape, random = runner.card, runner.shape, np.random.default_rng(0)
    faint = max(_subnormal_gain(format, shape.width) for format in shape.formats[:2])
    experts = [random_expert(shape, random), random_expert(shape, random, faint)]
    sizes = np.array(_SIZES)
    sizes[-2:] = 1 / faint
    repeats = -(-_BLOCKS_PER_ROUTE // blocks_of(shape.inner))
    sizes, routes = np.tile(sizes, repeats), np.tile(_ROUTES, (repeats, 1))
    x = random.uniform(-1, 1, (len(sizes), shape.width)) * sizes[:, None]
    rows, gates = shape.encode(x.astype(np.float32)), random.random(routes.shape, np.float32)

    table = ExpertTable(shape, len(experts))
    for number, expert in enumerate(experts):
        table.put(number, expert)
    right = table.run(rows, routes, gates)
    with uploaded(card, experts) as addresses:
        weights = np.array([*addresses, 0], np.uint64)[routes]
        try:
            passed = np.array_equal(runner.finish(runner.start(rows, weights, gates)), right)
        except BadInput:  # an overflow that the processor did not see
            passed = False
    _require_passed(card, passed)


def examine_dense(runner: DenseRunner, format: Format) -> None:
    """Likewise. The second group has subnormal scales."""
    shape, random = _DENSE_SHAPE, np.random.default_rng(0)
    gains = 1, _subnormal_gain(format, shape.cols)
    groups = [random_matrix(format, shape.rows, shape.cols, random, gain) for gain in gains]
    x = random.uniform(-1, 1, (len(_DENSE_SIZES), shape.groups * shape.cols))
    rows = shape.encode((x * np.array(_DENSE_SIZES)[:, None]).astype(np.float32))

    right = Multiplier([Matrix(format, shape.rows, shape.cols, panels) for panels in groups])(rows)
    with uploaded(runner.card, groups) as addresses:
        pieces = [
            VramPiece(address, format, range(group * shape.rows, (group + 1) * shape.rows))
            for group, address in enumerate(addresses)
        ]
        outputs = runner.finish(runner.start(DensePlan(shape, EVERY_SLICE, pieces), rows))
    _require_passed(runner.card, outputs.tobytes() == right.tobytes())


@contextmanager
def uploaded(card: Card, weights: Sequence[Bytes]) -> Iterator[list[int]]:
    """Their addresses, for as long as they are on the card."""
    addresses: list[int] = []
    try:
        for each in weights:
            addresses.append(card.allocate(each.nbytes))
            card.upload(each, addresses[-1])
        yield addresses
    finally:
        for address in addresses:
            card.free(address)


def random_expert(shape: ExpertShape, random: np.random.Generator, input_gain: float = 1) -> Bytes:
    """`input_gain` is that of its gate and up matrices."""
    inner, width = shape.inner, shape.width
    gate, up = (random_matrix(f, inner, width, random, input_gain) for f in shape.formats[:2])
    down = random_matrix(shape.formats[2], width, inner, random)
    biases = [random.standard_normal(n, np.float32) for n in (inner, inner, width) if shape.biased]
    return shape.assemble(gate, up, down, *biases)


def random_matrix(
    format: Format, rows: int, cols: int, random: np.random.Generator, gain: float = 1
) -> Bytes:
    """Random bytes, under scales that make its outputs about `gain` times its inputs."""
    panels = np.frombuffer(random.bytes(matrix_bytes(format, rows, cols)), np.uint8)
    panels = panels.reshape(-1, panel_bytes(format, cols)) | np.uint8(format == Format.Q8)
    records = -(-blocks_of(cols) // format.blocks_per_scale) * (1 + format.has_mins)
    scales = gain * _unit_scale(format, cols) * random.uniform(1, 4, (len(panels), records, LANES))
    is_real = np.arange(len(panels) * LANES).reshape(-1, 1, LANES) < rows
    if format == Format.MXFP4:  # E8M0, of scales for levels that are not doubled
        stored = ((np.log2(scales) + 128) * is_real).astype(np.uint8)
    else:
        signed = scales * random.choice([-1, 1], scales.shape) * is_real
        stored = signed.astype(np.float16).view(np.uint8)
    panels[:, : stored[0].size] = stored.reshape(len(panels), -1)
    return panels


def _unit_scale(format: Format, cols: int) -> float:
    level_rms = math.sqrt(np.square(format.levels, dtype=np.float64).mean())
    factor_rms = _FACTOR_RMS.get(format.factors, _BYTE_RMS) / format.divisor
    return 0.5 / math.sqrt(cols) / level_rms / factor_rms


def _subnormal_gain(format: Format, cols: int) -> float:
    """The gain of a random matrix whose scales are subnormal."""
    return (2.0**-127 if format == Format.MXFP4 else 2.0**-20) / _unit_scale(format, cols)


def _require_passed(card: Card, passed: bool) -> None:
    if not passed:
        raise DeviceError(
            f"the {card.name} failed the known-answer test; use --device cpu, and report the "
            "card and its driver's version"
        )
