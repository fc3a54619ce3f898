"""Guessing with the model's own draft head, which reads what leaves its last layer."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from lumabri.engine.generate.drafts.drafter import LEAST_MODEL_CHANCE, Draw, Odds, Outlook
from lumabri.engine.generate.prefixes import Prefix, Prefixes
from lumabri.engine.heads.head import HeadState
from lumabri.engine.pack import Pack
from lumabri.engine.seams import Carry, Experts, Products, Review, State
from lumabri.errors import BadInput
from lumabri.kernels import Floats
from lumabri.telemetry import Notice

log = logging.getLogger(__name__)

_PRIOR_CHANCE = 0.75


class DraftHead:
    """A `DraftSource`. It guesses nothing until `load` has returned, on whichever thread."""

    def __init__(
        self, pack: Pack, experts: Experts | None, context: int, products: Products | None = None
    ) -> None:
        """`experts` are the head's own, if it has any. `products` are for the model's own head."""
        self._pack, self._experts, self._products = pack, experts, products
        self._new_state: Callable[[], HeadState] | None = None
        self._prefixes, self._lock = Prefixes(self, context), threading.Lock()
        self._recent_s: deque[float] = deque(maxlen=7)
        self.failures = Notice(log)

    @property
    def is_loaded(self) -> bool:
        return self._new_state is not None

    @property
    def step_s(self) -> float:
        return min(self._recent_s)

    def load(self) -> None:
        pack, head = self._pack, self._pack.head
        assert head
        new_state = head.design.build(pack.head_weights(), pack.ends(self._products), self._experts)
        shapes = pack.family.carry(pack.layer_count)
        row: Carry = {name: np.ones((1, *shape), kind) for name, (kind, shape) in shapes.items()}
        for _ in range(2):  # The second is timed with its weights in RAM.
            (state := new_state()).observe([0, 0], 0, row)
            self.logits(state, [0, 0], [])
        self._new_state = new_state

    def begin(self, ids: list[int], cache_key: str | None, draw: Draw) -> "_HeadDrafter":
        return _HeadDrafter(self, ids, cache_key, draw)

    def forget(self) -> None:
        with self._lock:
            self._prefixes.clear()

    def take(self, ids: list[int], cache_key: str | None) -> HeadState:
        """A state that has been shown as many of the positions of `ids` as any, less the last."""
        with self._lock:
            state = self._prefixes.take(ids, cache_key, ())
        assert isinstance(state, HeadState)
        return state

    def keep(self, prefix: Prefix) -> None:
        with self._lock:
            self._prefixes.keep(prefix)

    def logits(self, state: HeadState, ids: Sequence[int], guesses: Sequence[int]) -> Floats | None:
        began, steps = time.perf_counter(), state.steps_due(guesses)
        if (row := state.logits(ids, guesses)) is None:
            return None
        if not np.isfinite(row).all():
            raise BadInput("it produced a non-finite logit")
        if steps:
            self._recent_s.append((time.perf_counter() - began) / steps)
        return row

    # For `Prefixes`

    def open(self) -> HeadState:
        assert self._new_state
        return self._new_state()

    def review(self, state: State, *, hurry: bool) -> Review:
        """Rows that a peer lied about can only spoil guesses."""
        return Review(checked=state.length)


class _HeadDrafter:
    least_chance = LEAST_MODEL_CHANCE

    def __init__(self, head: DraftHead, ids: list[int], cache_key: str | None, draw: Draw) -> None:
        self._head, self._ids, self._cache_key, self._draw = head, ids, cache_key, draw
        self._state: HeadState | None = None
        self._odds, self._has_failed = Odds(), False

    def observe(self, first: int, rows: Carry) -> None:
        if self._head.is_loaded and not self._has_failed:
            with self._failing_alone():
                if self._state is None:
                    self._state = self._head.take(self._ids[: first + 1], self._cache_key)
                self._state.observe(self._ids, first, rows)

    def outlook(self, ids: Sequence[int], guesses: Sequence[int]) -> Outlook:
        state = self._state
        if not state or state.length != len(ids) - 1:
            return Outlook(0)
        if (steps := state.steps_due(guesses)) is None:
            return Outlook(0)
        return Outlook(self._odds.chance(_PRIOR_CHANCE), steps * self._head.step_s)

    def guess(self, ids: Sequence[int], guesses: Sequence[int]) -> int | None:
        assert self._state
        with self._failing_alone():
            if (logits := self._head.logits(self._state, ids, guesses)) is not None:
                return self._draw(logits, [*ids, *guesses])
        return None

    def read_ahead(self, ids: Sequence[int]) -> bool:
        return False

    def score(self, is_right: bool | None) -> None:
        self._odds.record(is_right)

    def close(self) -> None:
        if self._state and self._cache_key is not None:
            self._head.keep(Prefix(list(self._ids), self._cache_key, self._state))

    @contextmanager
    def _failing_alone(self) -> Iterator[None]:
        """Whatever goes wrong in a head, the reply can do without it."""
        try:
            yield
        except Exception as error:
            self._state, self._has_failed = None, True
            self._head.failures.say(f"the draft head failed, and the reply goes on: {error}")
