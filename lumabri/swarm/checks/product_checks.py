"""Checks claims about dense products. A chatter has those weights, so it needs nobody's opinion."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lumabri.engine.seams import Products, between_layers
from lumabri.errors import BadInput
from lumabri.kernels import Floats
from lumabri.swarm.calls.verification import ProductClaim
from lumabri.swarm.checks.checkers import Checkers
from lumabri.swarm.peers.claims import Finding

_ROWS_PER_CALL = 128


class ProductChecks:
    def __init__(self, own: Products, checkers: Checkers) -> None:
        self._own, self._checkers = own, checkers

    def check(self, claims: Sequence[ProductClaim]) -> None:
        """One call repeats many claims about the same slices."""
        alike = defaultdict(list)
        for claim in claims:
            alike[claim.demand.whole.matrix, claim.demand.slices].append(claim)
        for same in alike.values():
            step = max(_ROWS_PER_CALL // max(claim.rows for claim in same), 1)
            for first in range(0, len(same), step):
                between_layers.get()()
                self._check(same[first : first + step])

    def _check(self, claims: list[ProductClaim]) -> None:
        try:
            truth: Floats | None = self._repeat(claims)
        except BadInput:  # One of them has no result, and only its own run can show which.
            truth = None
        row = 0
        for claim in claims:
            if truth is None and len(claims) > 1:
                self._check([claim])
                continue
            is_right = truth is not None and claim.agrees_with(truth[row : row + claim.rows])
            if not is_right:
                self._checkers.convict(claim.contact)
            claim.finding, row = Finding.RIGHT if is_right else Finding.WRONG, row + claim.rows

    def _repeat(self, claims: list[ProductClaim]) -> Floats:
        calls = [claim.demand.as_call() for claim in claims]
        rows = np.concatenate([call.rows for call in calls], axis=1)
        return self._own.start(replace(calls[0], rows=rows))()
