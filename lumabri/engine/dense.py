"""A dense matrix as a block sees it: a function, whose arithmetic may be done elsewhere."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from lumabri.engine.seams import ProductCall, Products
from lumabri.kernels import Floats, Format, Matrix, MatrixGroup, MatrixShape

current_products: ContextVar[Products | None] = ContextVar("current_products", default=None)
"""Who multiplies on this thread. With None it is the processor, on the weights that blocks map."""


@contextmanager
def multiplying_on(products: Products | None) -> Iterator[None]:
    before = current_products.set(products)
    try:
        yield
    finally:
        current_products.reset(before)


class Dense:
    """Takes [any, cols] to [any, rows]. It multiplies on `products` unless the thread has any."""

    def __init__(self, name: str, kernel: Matrix, products: Products | None = None) -> None:
        self.name, self.kernel, self._products = name, kernel, products
        self.shape = MatrixShape(1, kernel.rows, kernel.cols, kernel.format == Format.F32)

    def __call__(self, x: Floats) -> Floats:
        if products := current_products.get() or self._products:
            return products.start(ProductCall(self.name, self.shape.encode(x)))()
        return self.kernel(x)


class DenseGroups:
    """Takes [any, groups, cols] to [any, groups, rows]."""

    def __init__(self, name: str, matrices: Sequence[Matrix]) -> None:
        self.name, self.kernel = name, MatrixGroup(matrices)
        is_f32 = matrices[0].format == Format.F32
        self.shape = MatrixShape(len(matrices), self.kernel.rows, self.kernel.cols, is_f32)

    def __call__(self, x: Floats) -> Floats:
        if products := current_products.get():
            outputs = products.start(ProductCall(self.name, self.shape.encode(x)))()
            return outputs.reshape(len(x), self.shape.groups, self.shape.rows)
        return self.kernel(x)
