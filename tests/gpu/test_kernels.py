from contextlib import closing
from itertools import cycle

import numpy as np
import pytest

from lumabri.errors import BadInput
from lumabri.kernels import Activation, ActivationKind, ExpertShape, ExpertTable, Format
from lumabri.kernels.cuda import Card, DenseRunner, DeviceError, ExpertRunner, Workspace
from lumabri.kernels.cuda.exam import examine_dense, examine_experts, random_expert, uploaded
from lumabri.kernels.tiles import panel_bytes
from tests.gpu.formats import EVERY_FORMAT, MIXTURES, formats_of
from tests.support.emulated.cuda import Cuda

# Less than a round, whole rounds, and rounds with a remainder; with and without padding.
SHAPES = {
    ActivationKind.SWIGLU: (72, 40, Activation(), False),
    ActivationKind.GPT_OSS: (1070, 544, Activation(ActivationKind.GPT_OSS, 1.5, 2.5), True),
    ActivationKind.SITU: (512, 1024, Activation(ActivationKind.SITU, 1.5, 2.5), False),
    ActivationKind.GELU: (72, 40, Activation(ActivationKind.GELU), False),
}


def both(card, shape, experts, x, routes, gates):
    """The sums on the card and on the processor. A refusal stands for its message."""
    table, rows = ExpertTable(shape, len(experts)), shape.encode(x)
    for number, expert in enumerate(experts):
        table.put(number, expert)

    def outcome(run):
        try:
            return run()
        except BadInput as error:
            return str(error)

    with closing(Workspace(card)) as workspace, uploaded(card, experts) as addresses:
        runner = ExpertRunner(workspace, shape)
        job = runner.start(rows, np.array([*addresses, 0], np.uint64)[routes], gates)
        sums = outcome(lambda: runner.finish(job))
    return sums, outcome(lambda: table.run(rows, routes, gates))


def examine(card, shape):
    with closing(Workspace(card)) as workspace:
        examine_experts(ExpertRunner(workspace, shape))


def examine_product(card, format):
    with closing(DenseRunner(Workspace(card), [format])) as runner:
        examine_dense(runner, format)


def test_the_mixtures_have_every_format():
    assert set(" ".join(MIXTURES).split()) == EVERY_FORMAT.keys()


@pytest.mark.parametrize(("mixture", "kind"), list(zip(MIXTURES, cycle(ActivationKind))))
def test_the_sums_are_the_processors(card, mixture, kind):
    shape = ExpertShape(*SHAPES[kind]).stored_as(*formats_of(mixture))
    examine(card, shape)
    random = np.random.default_rng(1)
    experts = [random_expert(shape, random) for _ in range(3)]
    x = random.standard_normal((7, shape.width), np.float32)
    x *= np.float32([1, 1, 100, 1e-3, 1e-20, 1e-40, 0])[:, None]
    routes = random.integers(-1, 3, (7, 3), np.int32)
    sums, right = both(card, shape, experts, x, routes, random.standard_normal((7, 3), np.float32))
    assert right.any()
    assert np.array_equal(sums, right)


@pytest.mark.parametrize("format", [Format.Q8, Format.MXFP4], ids=lambda format: format.name)
def test_a_scale_that_is_not_finite_is_refused_as_on_the_processor(card, format):
    shape = ExpertShape(*SHAPES[ActivationKind.SWIGLU], format)
    expert = random_expert(shape, np.random.default_rng(0))
    expert[2 * panel_bytes(format, shape.width) :][:2] = 0xFF  # the up matrix's first
    x, gates = np.ones((1, shape.width), np.float32), np.ones((1, 1), np.float32)
    refusal, right = both(card, shape, [expert], x, np.zeros((1, 1), np.int32), gates)
    assert "not finite" in right
    assert refusal == right


@pytest.mark.parametrize("name", EVERY_FORMAT)
def test_a_dense_product_passes_the_known_answer_test(card, name):
    examine_product(card, EVERY_FORMAT[name])


@pytest.mark.gpu
@pytest.mark.parametrize("card", ["real"], indirect=True)
@pytest.mark.parametrize("format", EVERY_FORMAT.values(), ids=EVERY_FORMAT)
def test_experts_pass_the_known_answer_test_at_deepseek_v4s_size(card, format):
    examine(card, ExpertShape(4096, 2048, Activation(ActivationKind.SWIGLU, 10, 10), format=format))


FLUSHED = "memcpy(&x, &u, 4); return u & 0x7f800000 ? x : 0;"
IS_NORMAL = "((stored.x >> 8 * row & 0xff) > 1)"
UNFUSED = "[](float a, float b, float c) { return a * b + c; }"
FAULTS = {
    "flushing, in q4": (Format.Q4, "memcpy(&x, &u, 4); return x;", FLUSHED),
    "flushing, in mxfp4": (Format.MXFP4, "* 0.5f;", f"* 0.5f * {IS_NORMAL};"),
    "inexact division": (Format.Q8, "peak / 127", "peak * (1.0f / 127)"),
    "another exp": (Format.Q8, "1.0f + exp_f32(-x)", "1.0f + __builtin_expf(-x)"),
    "unfused chain": (Format.Q8, "sum = fmaf(", f"sum = {UNFUSED}("),
    "missing barrier": (Format.Q8, "&w);\n        __syncthreads();", "&w);"),
}


@pytest.mark.system
@pytest.mark.parametrize("fault", FAULTS)
def test_the_known_answer_test_catches(fault):
    format, right, wrong = FAULTS[fault]
    card = Card(Cuda(edit=lambda source: source.replace(right, wrong)))
    with pytest.raises(DeviceError, match="failed the known-answer test; use --device cpu"):
        examine(card, ExpertShape(128, 128, format=format))


DENSE_FAULTS = {
    **{name: FAULTS[name] for name in ("flushing, in q4", "unfused chain")},
    "unfused min": (EVERY_FORMAT["K4"], "return fmaf(dot,", f"return {UNFUSED}(dot,"),
    "one group's inputs": (Format.Q8, "own.group * count + first", "first"),
}


@pytest.mark.system
@pytest.mark.parametrize("fault", DENSE_FAULTS)
def test_the_known_answer_test_of_a_dense_product_catches(fault):
    format, right, wrong = DENSE_FAULTS[fault]
    card = Card(Cuda(edit=lambda source: source.replace(right, wrong)))
    with pytest.raises(DeviceError, match="failed the known-answer test; use --device cpu"):
        examine_product(card, format)
