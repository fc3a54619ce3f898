"""The conversations that a span's holder remembers, within a memory budget and for a while.

Forgetting one is always safe: its chatter has the inputs, and feeds them again.
"""

import threading
import time
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from prometheus_client import Gauge

from lumabri.engine.run.state import LocalState
from lumabri.limits import MAX_SPAN_CONVERSATIONS
from lumabri.rpc.status import Overloaded

_KEPT = Gauge("lumabri_span_conversations", "Conversations whose state is kept.")
_BYTES = Gauge("lumabri_span_state_bytes", "The size of that state.")


class _Kept(NamedTuple):
    state: LocalState
    size_bytes: int
    used_at: float


@dataclass(eq=False)
class Locker:
    """One stream's conversations, least recently used first. Nothing else leads to them."""

    source: str  # who pays for them
    kept: dict[int, _Kept] = field(default_factory=dict)


class Conversations:
    """Any thread may call it. A state that is forgotten while in use lasts until its call ends."""

    def __init__(self, budget_bytes: int, idle_s: float) -> None:
        self._budget_bytes, self._idle_s = budget_bytes, idle_s
        self._lock = threading.Lock()
        self._lockers: set[Locker] = set()  # those that are not empty
        self._held_bytes: Counter[str] = Counter()  # by source

    def find(self, locker: Locker, number: int) -> LocalState:
        """A new state, if the conversation is unknown."""
        kept = locker.kept.get(number)
        return kept.state if kept else LocalState()

    def keep(self, locker: Locker, states: Mapping[int, LocalState]) -> None:
        """Remember states that have just been used, and forget others to make room."""
        sizes = {number: state.size_bytes for number, state in states.items()}
        if sum(sizes.values()) > self._budget_bytes:
            raise Overloaded(
                f"the conversation outgrew this executor's {self._budget_bytes / 1e9:.3g} GB for "
                "state; use another executor, or raise its LUMABRI_SPAN_GB"
            )
        with self._lock:
            for number in states.keys() & locker.kept.keys():
                self._drop(locker, number)
            while locker.kept and len(locker.kept) + len(states) > MAX_SPAN_CONVERSATIONS:
                self._drop(locker, next(iter(locker.kept)))
            while self._held_bytes.total() + sum(sizes.values()) > self._budget_bytes:
                self._evict(Counter({locker.source: sum(sizes.values())}))
            for number, state in states.items():
                locker.kept[number] = _Kept(state, sizes[number], time.monotonic())
                self._lockers.add(locker)
                self._count(locker, 1, sizes[number])

    def forget(self, locker: Locker, numbers: Collection[int] | None = None) -> None:
        """By default, all of the locker's."""
        with self._lock:
            for number in list(locker.kept) if numbers is None else locker.kept.keys() & numbers:
                self._drop(locker, number)

    def expire(self) -> None:
        stale_at = time.monotonic() - self._idle_s
        with self._lock:
            for locker in list(self._lockers):
                for number in [n for n, kept in locker.kept.items() if kept.used_at < stale_at]:
                    self._drop(locker, number)

    def _evict(self, arriving: Counter[str]) -> None:
        """The source that takes the most room loses its stalest, so none can push the rest out."""

        def rank(locker: Locker) -> tuple[int, float]:
            taken_bytes = self._held_bytes[locker.source] + arriving[locker.source]
            return -taken_bytes, next(iter(locker.kept.values())).used_at

        loser = min(self._lockers, key=rank)
        self._drop(loser, next(iter(loser.kept)))

    def _drop(self, locker: Locker, number: int) -> None:
        self._count(locker, -1, -locker.kept.pop(number).size_bytes)
        if not locker.kept:
            self._lockers.remove(locker)

    def _count(self, locker: Locker, conversations: int, size_bytes: int) -> None:
        self._held_bytes[locker.source] += size_bytes
        if not self._held_bytes[locker.source]:
            del self._held_bytes[locker.source]
        _KEPT.inc(conversations)
        _BYTES.inc(size_bytes)
