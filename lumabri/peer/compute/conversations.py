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
class StreamStates:
    """One stream's conversations, least recently used first. Nothing else leads to them."""

    source: str  # who pays for them
    kept: dict[int, _Kept] = field(default_factory=dict)


class ConversationStore:
    """Any thread may call it. A state that is forgotten while in use lasts until its call ends."""

    def __init__(self, budget_bytes: int, idle_s: float) -> None:
        self._budget_bytes, self._idle_s = budget_bytes, idle_s
        self._lock = threading.Lock()
        self._owners: set[StreamStates] = set()  # those that are not empty
        self._held_bytes: Counter[str] = Counter()  # by source

    def find(self, owner: StreamStates, number: int) -> LocalState:
        """A new state, if the conversation is unknown."""
        kept = owner.kept.get(number)
        return kept.state if kept else LocalState()

    def keep(self, owner: StreamStates, states: Mapping[int, LocalState]) -> None:
        """Remember states that have just been used, and forget others to make room."""
        sizes = {number: state.size_bytes for number, state in states.items()}
        if sum(sizes.values()) > self._budget_bytes:
            raise Overloaded(
                f"the conversation outgrew this executor's {self._budget_bytes / 1e9:.3g} GB for "
                "state; use another executor, or raise its LUMABRI_SPAN_GB"
            )
        with self._lock:
            for number in states.keys() & owner.kept.keys():
                self._drop(owner, number)
            while owner.kept and len(owner.kept) + len(states) > MAX_SPAN_CONVERSATIONS:
                self._drop(owner, next(iter(owner.kept)))
            while self._held_bytes.total() + sum(sizes.values()) > self._budget_bytes:
                self._evict(Counter({owner.source: sum(sizes.values())}))
            for number, state in states.items():
                owner.kept[number] = _Kept(state, sizes[number], time.monotonic())
                self._owners.add(owner)
                self._count(owner, 1, sizes[number])

    def forget(self, owner: StreamStates, numbers: Collection[int] | None = None) -> None:
        """By default, all of the owner's."""
        with self._lock:
            for number in list(owner.kept) if numbers is None else owner.kept.keys() & numbers:
                self._drop(owner, number)

    def expire(self) -> None:
        stale_at = time.monotonic() - self._idle_s
        with self._lock:
            for owner in list(self._owners):
                for number in [n for n, kept in owner.kept.items() if kept.used_at < stale_at]:
                    self._drop(owner, number)

    def _evict(self, arriving: Counter[str]) -> None:
        """The source that takes the most room loses its stalest, so none can push the rest out."""

        def rank(owner: StreamStates) -> tuple[int, float]:
            taken_bytes = self._held_bytes[owner.source] + arriving[owner.source]
            return -taken_bytes, next(iter(owner.kept.values())).used_at

        loser = min(self._owners, key=rank)
        self._drop(loser, next(iter(loser.kept)))

    def _drop(self, owner: StreamStates, number: int) -> None:
        self._count(owner, -1, -owner.kept.pop(number).size_bytes)
        if not owner.kept:
            self._owners.remove(owner)

    def _count(self, owner: StreamStates, conversations: int, size_bytes: int) -> None:
        self._held_bytes[owner.source] += size_bytes
        if not self._held_bytes[owner.source]:
            del self._held_bytes[owner.source]
        _KEPT.inc(conversations)
        _BYTES.inc(size_bytes)
