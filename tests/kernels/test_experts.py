import subprocess
import sys

import numpy as np
import pytest

from lumabri.kernels import Activation, ActivationKind, ExpertShape, ExpertTable, Format, Matrix
from lumabri.kernels.tiles import tile

WIDTH, INNER, COUNT = 72, 40, 3


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


FORMULAS = {
    ActivationKind.SWIGLU: lambda g, u: g.clip(max=1) * sigmoid(g.clip(max=1)) * u.clip(-2, 2),
    ActivationKind.GPT_OSS: lambda g, u: (
        g.clip(max=1) * sigmoid(1.702 * g.clip(max=1)) * (u.clip(-2, 2) + 1)
    ),
    ActivationKind.SITU: lambda g, u: np.tanh(g) * sigmoid(g) * 2 * np.tanh(u / 2),
    ActivationKind.GELU: lambda g, u: (
        g * (1 + np.tanh(np.sqrt(2 / np.pi) * (g + 0.044715 * g**3))) / 2 * u
    ),
}


@pytest.mark.parametrize("kind", ActivationKind)
def test_activations(kind):
    x = 3 * np.random.default_rng(0).standard_normal((4, 2 * INNER), np.float32)
    expected = FORMULAS[kind](*np.split(x.astype(float), 2, axis=1))
    np.testing.assert_allclose(Activation(kind, 1, 2)(x), expected, rtol=2e-6, atol=1e-7)


@pytest.mark.parametrize("kind", ActivationKind)
@pytest.mark.parametrize("format", [Format.F32, Format.Q8, Format.Q4])
def test_a_layer_equals_its_products_summed_in_fixed_point(isa, format, kind):
    random = np.random.default_rng(0)
    shape = ExpertShape(
        WIDTH, INNER, Activation(kind, 1, 2), kind == ActivationKind.GPT_OSS, format
    )
    x = random.standard_normal((150, WIDTH), np.float32)
    experts = random.integers(-1, COUNT, (150, 4), np.int32)
    gates = random.random((150, 4), np.float32)

    table, expected = ExpertTable(shape, COUNT), np.zeros((150, WIDTH), np.int64)
    for expert in range(COUNT):
        sizes = [(INNER, WIDTH), (INNER, WIDTH), (WIDTH, INNER)]
        panels = [tile(format, random.standard_normal(size, np.float32) / 6) for size in sizes]
        biases = [random.standard_normal(rows, np.float32) * shape.biased for rows, _ in sizes]
        table.put(expert, shape.assemble(*panels, *biases[: 3 * shape.biased]))
        gate, up, down = (Matrix(format, *size, p) for size, p in zip(sizes, panels, strict=True))
        y = down(shape.activation(np.hstack([gate(x) + biases[0], up(x) + biases[1]]))) + biases[2]
        for row, slot in np.argwhere(experts == expert):
            expected[row] += np.rint((y[row] * gates[row, slot]).astype(float) * 2**24).astype(int)

    assert np.array_equal(table.run(shape.encode(x), experts, gates), expected)


def test_mapped_weights_in_a_reference_cycle_are_collected_without_a_crash():
    program = """
import gc, mmap
from lumabri.kernels import ExpertShape, ExpertTable
shape = ExpertShape(32, 32)
view = memoryview(mmap.mmap(-1, shape.size_bytes))[:]
table = ExpertTable(shape, 1)
table.put(0, view)
table.cycle = table
del view, table
gc.collect()
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
