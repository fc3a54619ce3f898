"""Who does the arithmetic of the layers that run here, and of the head, pass by pass."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from lumabri.engine.run.layers import Workers
from lumabri.engine.run.products import LocalProducts
from lumabri.engine.seams import EXACT_REWIND, Experts
from lumabri.settings import Settings
from lumabri.swarm.calls.interceptors import reply_caller
from lumabri.swarm.calls.remote_experts import RemoteExperts
from lumabri.swarm.calls.split_products import SplitProducts
from lumabri.swarm.calls.verification import Verification
from lumabri.swarm.peers.contact import Contact
from lumabri.swarm.peers.divider import Divider
from lumabri.swarm.peers.executors import Executors
from lumabri.swarm.spans.estimator import LayerCalls
from lumabri.swarm.trial import Trial
from lumabri.telemetry import Tally


class Crew:
    """For the thread that runs the passes. `own` are this machine's workers, and `mode` that of
    `--experts`. What peers answer is unchecked, and `verification` has the claims behind it.
    """

    def __init__(
        self,
        own: Workers,
        executors: Executors,
        divider: Divider,
        mode: str,
        settings: Settings,
        tally: Tally,
    ) -> None:
        self.verification = Verification(settings.verify, tally)
        fallback = own.experts if mode == "auto" else None
        caller = reply_caller(
            executors,
            divider,
            self.verification,
            tally,
            hedge_ms=settings.hedge_ms,
            can_fall_back=fallback is not None,
        )
        self.own_products = own.products or LocalProducts(divider.pack)
        self.products = SplitProducts(caller, self.own_products)
        self.experts: Experts = own.experts
        self.fewest_experts = own.experts  # These are for a pass that is not divided.
        if mode != "local":
            self.experts = self.fewest_experts = RemoteExperts(caller, fallback, fewest=True)
            if divider.split != "never":
                self.experts = RemoteExperts(caller, fallback, fewest=False)
        self.own, self._divider = own, divider
        self._trials = defaultdict[range, Trial](Trial)
        self._splits: dict[tuple[range, int], bool] = {}

    @property
    def undivided(self) -> set[int]:
        """The layers whose passes have proved quicker with as few machines as can be."""
        trials = self._trials.copy().items()
        return {i for layers, trial in trials if not trial.is_dividing_quicker for i in layers}

    def refresh(self, calls: Sequence[LayerCalls]) -> None:
        """Take the latest predictions. A trial starts afresh when they call on a further peer."""
        for layers, trial in list(self._trials.items()):
            peers = frozenset[Contact]().union(*(calls[layer].peers for layer in layers))
            if not peers <= trial.peers:
                self._trials[layers] = Trial(peers | trial.peers)
        self._splits = {}

    @contextmanager
    def working(self, layers: range, rows: int) -> Iterator[Workers]:
        """The head counts as a layer after the last."""
        split, trial = self._divider.split, self._trials[layers]
        is_tried = rows <= EXACT_REWIND and split == "auto"
        divided, began = trial.divides(rows) if is_tried else split != "never", time.perf_counter()
        yield self._divided(layers, rows) if divided else self._undivided(layers)
        if is_tried:
            trial.record(rows, time.perf_counter() - began, divided=divided)

    def _undivided(self, layers: range) -> Workers:
        own, layout = self._divider.own, self._divider.pack.experts
        has_all = all(len(own.experts(i)) == layout.count for i in layers if i in layout.layers)
        return self.own if has_all else Workers(self.fewest_experts, self.own.products)

    def _divided(self, layers: range, rows: int) -> Workers:
        """Layers none of whose matrices are split can stay fused."""
        key = layers, rows.bit_length()
        if key not in self._splits:
            self._splits[key] = self._is_any_split(layers, rows)
        return Workers(self.experts, self.products if self._splits[key] else self.own.products)

    def _is_any_split(self, layers: range, rows: int) -> bool:
        divider = self._divider
        offered = {layer for layer in layers if divider.table.slice_offers(layer)}
        return any(
            divider.divide_product(name, rows).peers
            for name, matrix in divider.pack.matrices.items()
            if matrix.layer in offered
        )
