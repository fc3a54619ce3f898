"""The Products seam, over a swarm: peers multiply by some slices, and this machine by the rest."""

import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial

import numpy as np

from lumabri.bitset import Bitset
from lumabri.engine.pack.matrices import DenseMatrix, check_product
from lumabri.engine.run.batch import join
from lumabri.engine.seams import ProductCall, Products
from lumabri.kernels import Floats
from lumabri.rpc.product_wire import most_rows
from lumabri.swarm.calls.demands import ProductDemand
from lumabri.swarm.calls.dispatch import Caller, Dispatch
from lumabri.swarm.calls.shares import shares_of
from lumabri.swarm.peers.divider import ALL_SLICES
from lumabri.swarm.peers.work import product_work


class SplitProducts:
    """Its results are unchecked. Whatever a peer fails to give, and no other holds, `own` makes."""

    def __init__(self, caller: Caller, own: Products) -> None:
        self._caller, self._divider, self._own = caller, caller.divider, own

    @property
    def _matrices(self) -> Mapping[str, DenseMatrix]:
        return self._divider.pack.matrices

    def start(self, call: ProductCall) -> Callable[[], Floats]:
        check_product(self._matrices, call)
        if len(self._divider.product(call.matrix, call.row_count)) == 1:
            return self._start_here(call)
        # A claim outlives the call, whose array is the caller's to use again.
        own = ProductCall(call.matrix, call.rows.copy(), call.slices)
        first, *rest = own.cut(most_rows(self._matrices[call.matrix].shape))
        finish = self._start(first)
        return lambda: join([finish(), *(self._start(piece)() for piece in rest)])

    def close(self) -> None:
        """The connections belong to the table of peers."""

    def _start(self, call: ProductCall) -> Callable[[], Floats]:
        layer, shape, *_ = self._matrices[call.matrix]
        asked = Bitset.below(call.slices.stop) - Bitset.below(call.slices.start)
        demand, shares = ProductDemand(call, layer, shape, asked), []
        portions = self._divider.product(call.matrix, call.row_count)
        for share in shares_of(portions, demand, ALL_SLICES):
            part = demand.only(share.demand.parts & asked)
            if shape.outputs(part.slices):
                shares.append(share._replace(demand=part))
                asked -= part.parts
        dispatch = Dispatch(demand, self._caller, ALL_SLICES)
        dispatch.send(shares)
        return partial(self._finish, dispatch, list(self._start_runs(demand, asked)))

    def _finish(
        self, dispatch: Dispatch[ProductDemand], own: list[tuple[int, Callable[[], Floats]]]
    ) -> Floats:
        try:
            results = [(first, finish()) for first, finish in own]
            dispatch.gather()
        finally:
            dispatch.cancel()
        results += [
            (answer.share.demand.slices.start, answer.result) for answer in dispatch.answers
        ]
        results += [
            (n, finish()) for n, finish in self._start_runs(dispatch.demand, dispatch.missing)
        ]
        return np.concatenate([result for _, result in sorted(results, key=lambda e: e[0])], axis=1)

    def _start_runs(
        self, demand: ProductDemand, slices: Bitset
    ) -> Iterator[tuple[int, Callable[[], Floats]]]:
        for run in slices.runs():
            if demand.shape.outputs(run):
                yield run.start, self._start_here(demand.whole.share(demand.shape, run))

    def _start_here(self, call: ProductCall) -> Callable[[], Floats]:
        began, own = time.perf_counter(), self._divider.own
        finish, starting_s = self._own.start(call), time.perf_counter() - began

        def timed() -> Floats:
            began, result = time.perf_counter(), finish()
            compute_s = starting_s + time.perf_counter() - began
            work = product_work(self._matrices[call.matrix], len(result), call.slices)
            own.record(own.dense_rate, work, compute_s)
            return result

        return timed
