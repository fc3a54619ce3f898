"""The Products seam, over a swarm: peers multiply by some slices, and this machine by the rest."""

import time
from collections.abc import Callable
from functools import partial

import numpy as np

from lumabri.engine.run.batch import join
from lumabri.engine.seams import ProductCall, Products
from lumabri.kernels import Floats
from lumabri.rpc.product_wire import most_rows
from lumabri.swarm.calls.demands import ProductDemand
from lumabri.swarm.calls.dispatch import Caller, Dispatch
from lumabri.swarm.calls.shares import Share
from lumabri.swarm.peers.divider import ALL_SLICES, ProductPlan
from lumabri.swarm.peers.speed import Rate
from lumabri.swarm.peers.work import product_work


class SplitProducts:
    """Its results are unchecked. Whatever a peer fails to give, and no other holds, `own` makes."""

    def __init__(self, caller: Caller, own: Products) -> None:
        self._caller, self._divider, self._own = caller, caller.divider, own
        self._matrices, self._machine = caller.divider.pack.matrices, caller.divider.own

    def start(self, call: ProductCall) -> Callable[[], Floats]:
        self._matrices.check(call)
        rows, is_any_busy = call.row_count, self._caller.executors.is_any_busy
        plan = self._divider.product(call.matrix, call.slices, rows, is_any_busy=is_any_busy)
        if not plan.peers:
            rate = self._machine.dense_rate
            if rate.is_due and not is_any_busy and self._divider.is_predictable(call.matrix):
                return self._start_timed(call, rate)
            return self._own.start(call)
        if rows <= (limit := most_rows(self._matrices[call.matrix].shape)):
            return self._start(call, plan)
        first, *rest = call.cut(limit)
        finish = self._start(first, plan)
        return lambda: join([finish(), *(self.start(piece)() for piece in rest)])

    def close(self) -> None:
        """The connections belong to the table of peers."""

    def _start(self, call: ProductCall, plan: ProductPlan) -> Callable[[], Floats]:
        layer, shape, *_ = self._matrices[call.matrix]
        demand = partial(ProductDemand, call, layer, shape)
        dispatch = Dispatch(demand(call.slices), self._caller, ALL_SLICES)
        dispatch.send(
            [Share(peer, demand(run), usual_s, True) for peer, run, usual_s in plan.peers]
        )
        rate = self._machine.share_rate
        start = partial(self._start_timed, rate=rate) if rate.is_due else self._own.start
        with dispatch:
            own = {run.start: start(call.share(shape, run)) for run in plan.own}
        return partial(self._finish, dispatch, own)

    def _finish(
        self, dispatch: Dispatch[ProductDemand], own: dict[int, Callable[[], Floats]]
    ) -> Floats:
        with dispatch:
            results = {first_slice: finish() for first_slice, finish in own.items()}
        dispatch.gather()
        for answer in dispatch.answers:
            results[answer.share.demand.slices.start] = answer.result
        call, _, shape, _ = dispatch.demand
        for run in dispatch.missing.runs():
            results[run.start] = self._own.start(call.share(shape, run))()
        return np.concatenate([results[first] for first in sorted(results)], axis=1)

    def _start_timed(self, call: ProductCall, rate: Rate) -> Callable[[], Floats]:
        began = time.perf_counter()
        finish, starting_s = self._own.start(call), time.perf_counter() - began

        def timed() -> Floats:
            began, result = time.perf_counter(), finish()
            compute_s = starting_s + time.perf_counter() - began
            work = product_work(self._matrices.cut(call.matrix, call.slices), len(result))
            self._machine.record(rate, work, compute_s)
            return result

        return timed
