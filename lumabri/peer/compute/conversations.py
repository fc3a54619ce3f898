"""The conversations that a span's holder remembers, within a memory budget and for a while.

Forgetting one is always safe: its chatter has the inputs, and feeds them again.
"""

import threading
import time
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from prometheus_client import Gauge

from lumabri.engine.run.state import LocalState
from lumabri.limits import MAX_SPAN_CONVERSATIONS
from lumabri.peer.compute.ram_pool import RamPool
from lumabri.rpc.status import Overloaded

_KEPT = Gauge("lumabri_span_conversations", "Conversations whose state is kept.")
_BYTES = Gauge("lumabri_span_state_bytes", "The size of that state.")

# A conversation that was fed so lately is in mid-reply. If those pushed each other out, every
# chatter would spend its time feeding again what was forgotten, and none would finish.
_ACTIVE_S = 10.0

_REMEDY = "use another executor, or raise this one's LUMABRI_RAM_GB or LUMABRI_SPAN_GB"


class _Kept(NamedTuple):
    state: LocalState
    size_bytes: int
    used_at: float


@dataclass(eq=False)
class StreamStates:
    """One stream's conversations, least recently used first. Nothing else leads to them."""

    source: str  # who pays for them
    kept: dict[int, _Kept] = field(default_factory=dict)

    @property
    def stalest_at(self) -> float:
        return next(iter(self.kept.values())).used_at


class ConversationStore:
    """Any thread may call it. Room is made before a state grows, so the budget always holds."""

    def __init__(self, budget_bytes: int, idle_s: float) -> None:
        self._budget_bytes, self._idle_s = budget_bytes, idle_s
        self._lock = threading.Lock()
        self._owners: set[StreamStates] = set()  # those that are not empty
        self._held_bytes: Counter[str] = Counter()  # by source, kept or in use
        self._in_use = RamPool(budget_bytes)

    @contextmanager
    def use(
        self, owner: StreamStates, most_bytes: Mapping[int, int]
    ) -> Iterator[dict[int, LocalState]]:
        """These conversations' states, with room for each to grow to its size in `most_bytes`.

        An unknown one is new. What the dict holds at the end is kept, unless there was an error.
        """
        with self._lock:
            kept_bytes = {n: owner.kept[n].size_bytes for n in owner.kept.keys() & most_bytes}
        room_bytes = sum(max(size, kept_bytes.get(n, 0)) for n, size in most_bytes.items())
        if room_bytes > self._budget_bytes:
            raise Overloaded(
                f"the conversation outgrew this executor's {self._budget_bytes / 1e9:.3g} GB for "
                f"state; {_REMEDY}"
            )
        with self._in_use.take(owner.source, room_bytes):
            with self._lock:
                states = {number: self._take_out(owner, number) for number in most_bytes}
                while self._held_bytes.total() + room_bytes > self._budget_bytes:
                    self._evict(owner.source, room_bytes)
                self._count(owner, len(states), room_bytes)
            try:
                yield states
            except BaseException:
                states.clear()
                raise
            finally:
                with self._lock:
                    self._count(owner, -len(most_bytes), -room_bytes)
                    self._keep(owner, states)

    def fork(self, owner: StreamStates, number: int, parent: int, length: int) -> None:
        """Begin conversation `number` as a copy of so many positions of `parent`."""
        kept = owner.kept.get(parent)
        with self.use(owner, {number: kept.size_bytes if kept else 0}) as states:
            states[number] = kept.state.fork(length) if kept else LocalState()

    def forget(self, owner: StreamStates, numbers: Collection[int] | None = None) -> None:
        """By default, all of the owner's."""
        with self._lock:
            for number in list(owner.kept if numbers is None else numbers):
                self._take_out(owner, number)

    def expire(self) -> None:
        stale_at = time.monotonic() - self._idle_s
        with self._lock:
            for owner in list(self._owners):
                for number in [n for n, kept in owner.kept.items() if kept.used_at < stale_at]:
                    self._take_out(owner, number)

    def clear(self) -> None:
        for owner in self._owners.copy():
            self.forget(owner)

    def _keep(self, owner: StreamStates, states: Mapping[int, LocalState]) -> None:
        for number, state in states.items():
            if state.length:
                owner.kept[number] = kept = _Kept(state, state.size_bytes, time.monotonic())
                self._owners.add(owner)
                self._count(owner, 1, kept.size_bytes)
        while len(owner.kept) > MAX_SPAN_CONVERSATIONS:
            self._take_out(owner, next(iter(owner.kept)))

    def _evict(self, source: str, arriving_bytes: int) -> None:
        """The source that takes the most room loses its stalest, so none can push the rest out.

        An active one makes way only for its own source, or if that source has several that
        together take over half of the budget.
        """
        taken_bytes = self._held_bytes + Counter({source: arriving_bytes})
        counts: Counter[str] = Counter()
        for owner in self._owners:
            counts[owner.source] += len(owner.kept)
        active_since = time.monotonic() - _ACTIVE_S

        def makes_way(owner: StreamStates) -> bool:
            is_greedy = taken_bytes[owner.source] > max(self._budget_bytes / 2, taken_bytes[source])
            return (
                owner.source == source
                or owner.stalest_at < active_since
                or (is_greedy and counts[owner.source] > 1)
            )

        if not (candidates := list(filter(makes_way, self._owners))):
            raise Overloaded(f"this executor's RAM is full of others' conversations; {_REMEDY}")
        loser = min(candidates, key=lambda owner: (-taken_bytes[owner.source], owner.stalest_at))
        self._take_out(loser, next(iter(loser.kept)))

    def _take_out(self, owner: StreamStates, number: int) -> LocalState:
        if (kept := owner.kept.pop(number, None)) is None:
            return LocalState()
        self._count(owner, -1, -kept.size_bytes)
        if not owner.kept:
            self._owners.remove(owner)
        return kept.state

    def _count(self, owner: StreamStates, conversations: int, size_bytes: int) -> None:
        self._held_bytes[owner.source] += size_bytes
        if not self._held_bytes[owner.source]:
            del self._held_bytes[owner.source]
        _KEPT.inc(conversations)
        _BYTES.inc(size_bytes)
