"""The conformance suite of the Products seam.

Subclass `ProductsSuite` with two fixtures: `pack`, and `products`, which has its matrices.
"""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import pairwise
from unittest import mock

import numpy as np
import pytest

from lumabri.engine.dense import Dense, DenseGroups
from lumabri.engine.run.experts import LocalExperts
from lumabri.engine.run.layers import LocalLayers
from lumabri.engine.seams import Feed, ProductCall
from lumabri.errors import BadInput
from lumabri.kernels import SLICES, MatrixGroup


def kernels_of(pack):
    """What the blocks call when nothing is split, by name."""
    found = {}

    def noting(kind):
        make = kind.__init__

        def note(self, name, *arguments):
            make(self, name, *arguments)
            found[name] = self.kernel

        return mock.patch.object(kind, "__init__", note)

    with noting(Dense), noting(DenseGroups):
        pack.ends()
        for index in range(pack.layer_count):
            pack.layer(index)
    return found


def random_product(pack, name, rows, seed=0):
    """The floats, and the call that is made of them."""
    shape = pack.matrices[name].shape
    x = np.random.default_rng(seed).standard_normal((rows, shape.groups, shape.cols), np.float32)
    return x, ProductCall(name, shape.encode(x))


def kernel_product(kernel, x):
    return kernel(x if isinstance(kernel, MatrixGroup) else x[:, 0]).reshape(len(x), -1)


def logits_through(pack, products):
    layers, ends = LocalLayers(pack, LocalExperts(pack), products=products), pack.ends()
    state, rows = layers.open(), []
    for ids in ([5, 9, 2, 7, 1], [3], [8]):
        carry = layers.run(ends.embed(np.int32(ids)), [Feed(state, len(ids))])
        rows.append(layers.run_head(ends.logits, carry, []))
    return np.concatenate(rows)


def _scaled(call, value):
    """The first four bytes of a row are a scale, or in f32 a value."""
    rows = call.rows.copy()
    rows[..., :4] = np.float32([value]).view(np.uint8)
    return replace(call, rows=rows)


MALFORMED = {
    "matrix": lambda c: replace(c, matrix="../pack.json"),
    "row width": lambda c: replace(c, rows=c.rows[..., :-4]),
    "no rows": lambda c: replace(c, rows=c.rows[:, :0]),
    "groups": lambda c: replace(c, rows=np.concatenate([c.rows, c.rows])),
    "no slices": lambda c: replace(c, slices=range(3, 3)),
    "late slices": lambda c: replace(c, slices=range(SLICES + 1)),
    "early slices": lambda c: replace(c, slices=range(-1, SLICES)),
    "infinite row": lambda c: _scaled(c, np.inf),
    "nan row": lambda c: _scaled(c, np.nan),
}


class ProductsSuite:
    @pytest.mark.parametrize("rows", [1, 7, 130])
    def test_every_product_equals_the_kernels(self, pack, products, rows):
        kernels = kernels_of(pack)
        assert kernels.keys() == pack.matrices.keys()
        for name, kernel in kernels.items():
            x, call = random_product(pack, name, rows)
            result = products.start(call)()
            assert result.flags.c_contiguous
            assert result.flags.writeable
            assert result.tobytes() == kernel_product(kernel, x).tobytes(), name

    @pytest.mark.parametrize("edges", [(0, 16, 32), (0, 1, 9, 10, 23, 31, 32)])
    def test_the_shares_of_a_call_side_by_side_are_the_call(self, pack, products, edges):
        for name, kernel in kernels_of(pack).items():
            shape, (x, call) = pack.matrices[name].shape, random_product(pack, name, 3)
            cuts = [
                cut for cut in map(range, *zip(*pairwise(edges), strict=True)) if shape.outputs(cut)
            ]
            waits = [products.start(call.share(shape, cut)) for cut in cuts]
            result = np.hstack([wait() for wait in waits])
            assert result.tobytes() == kernel_product(kernel, x).tobytes(), name

    def test_layers_and_the_head_give_the_same_logits_through_it(self, pack, products):
        products = mock.Mock(wraps=products)
        assert logits_through(pack, products).tobytes() == logits_through(pack, None).tobytes()
        used = {pack.matrices[call.args[0].matrix].layer for call in products.start.call_args_list}
        assert used == set(range(pack.layer_count + 1))

    def test_threads_may_share_it(self, pack, products):
        kernels = kernels_of(pack)

        def is_right(name):
            x, call = random_product(pack, name, 2)
            return np.array_equal(products.start(call)(), kernel_product(kernels[name], x))

        with ThreadPoolExecutor(4) as pool:
            assert all(pool.map(is_right, list(kernels)[:12] * 2))

    def test_a_malformed_call_is_refused_and_spoils_nothing(self, pack, products):
        name = list(pack.matrices)[-1]
        x, call = random_product(pack, name, 2)
        for spoil in MALFORMED.values():
            with pytest.raises(BadInput):
                products.start(spoil(call))()
        assert np.array_equal(products.start(call)(), kernel_product(kernels_of(pack)[name], x))
