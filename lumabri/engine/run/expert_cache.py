"""Experts that do not all fit in RAM: which of them stay there, and reading the rest from disk.

RAM is cut into slots of one expert each. A slot is pinned while a read fills it, and while a
thread that is inside `deliver` needs it. A pinned slot is never given to another expert. Both kinds
of pin soon end, and a request that was only started has none, so nobody waits for ever.
"""

import mmap
import threading
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import islice
from weakref import WeakSet

import numpy as np

from lumabri.engine.pack.layout import ExpertLayout
from lumabri.errors import Unavailable
from lumabri.machine import available_ram_bytes, clear_pages, huge_pages, ram_headroom_bytes
from lumabri.store.copying import pages_of
from lumabri.store.source import Extent, Store

_READERS = 4  # Each read is megabytes, which the system cuts into many requests to the disk.
_MOST_AHEAD = 16
_BUSY_READS = 2  # A guess is read only beside fewer than these, so that a wrong one delays little.
_HALF_LIFE_TOKENS = 16
_HEADROOM_S = 0.1  # The machine is asked this often how much RAM it has left.

# Slots are given away in the order of their experts' scores. These lie below and above any score.
_VACANT, _NEVER_USED, _AWAITED, _PINNED = -np.inf, -1e300, 1e300, np.inf
_NOBODY = -1


@dataclass(eq=False)
class _Entry:
    """An expert that has a slot. Its read ends with either weights or an error."""

    slot: int
    weights: memoryview | None = None
    error: Exception | None = None


@dataclass(eq=False)
class Request:
    """The experts that one call needs. Each goes by its number among all of the model's."""

    due: dict[int, Extent]  # These are yet to be delivered.
    is_on_disk: bool
    ahead: set[int] = field(default_factory=set)  # Of those, it has had these read,
    pinned: dict[int, _Entry] = field(default_factory=dict)  # and has pinned these.


class ExpertCache:
    """Any thread may call it. `ram_bytes` is asked at each request, and may fall and rise again.

    The experts that were used most often of late stay. Dropping the least recently used would keep
    nothing of use unless a whole token's fit, since the layers come round in a cycle.
    """

    def __init__(self, store: Store, layout: ExpertLayout, ram_bytes: Callable[[], int]) -> None:
        self._store, self._layout, self._ram_bytes = store, layout, ram_bytes
        self._first_number = {layer: i * layout.count for i, layer in enumerate(layout.layers)}
        self._slot_bytes = slot_bytes(layout)
        count, available_bytes = len(layout.layers) * layout.count, available_ram_bytes()
        slots = max(1, min(count, min(ram_bytes(), available_bytes) // self._slot_bytes))
        self._memory: mmap.mmap | None = huge_pages(slots * self._slot_bytes)
        # The page cache beats any disk if it has room for the files. If not, it only costs time.
        self._direct = count * layout.mean_bytes + len(self._memory) > available_bytes
        # A prompt flows through twice this many slots, and leaves the others alone.
        self._most_ahead = min(max(slots // 8, _READERS), _MOST_AHEAD)
        self._readers = ThreadPoolExecutor(_READERS, thread_name_prefix="experts")

        self._changed = threading.Condition()  # It guards all that follows.
        self._entries: dict[int, _Entry] = {}
        self._owners, self._pins = np.full(slots, _NOBODY), np.zeros(slots, np.int32)
        self._usable = slots  # The budget has room for this many of the first slots,
        self._touched = 0  # and this many may be taking RAM.
        self._affordable, self._headroom_at = slots, 0.0  # The machine has RAM for this many.
        self._requests: WeakSet[Request] = WeakSet()
        self._guess: Request | None = None
        self._reading = 0
        # A use counts twice as much as one a half-life before, and a score is log2 of the total.
        self._scores = np.append(np.full(count, _NEVER_USED), _VACANT)  # The last is nobody's.
        self._half_lives = 0.0

    def start(self, layer: int, experts: Collection[int]) -> Request:
        """Set the first reads going. Dropping the request cancels the rest."""
        due = self._numbered(layer, experts)
        request = Request(due, all(map(self._store.has, due.values())))
        with self._changed:
            self._guess = None
            self._half_lives += 1 / (_HALF_LIFE_TOKENS * len(self._layout.layers))
            self._scores[list(due)] = np.logaddexp2(self._scores[list(due)], self._half_lives)
            self._requests.add(request)
            self._follow_budget()
            if request.is_on_disk:  # A reader that waited for the network would hold others up.
                self._read_ahead(request, _AWAITED)
        return request

    def expect(self, layer: int, experts: Iterable[int]) -> None:
        """Until the next request, read these in order when the disk has time. None is fetched."""
        due = self._numbered(layer, experts)
        guess = Request({n: extent for n, extent in due.items() if self._store.has(extent)}, True)
        with self._changed:
            self._open_memory()
            self._guess = guess
            self._requests.add(guess)
            self._read_guesses()

    def deliver(self, request: Request, use: Callable[[Mapping[int, memoryview]], object]) -> None:
        """Give `use` each expert once, as they arrive. Weights are valid only until it returns."""
        if not request.is_on_disk:
            self._store.fetch(*request.due.values())
        used: list[int] = []
        try:
            while request.due:
                with self._changed:
                    self._unpin(request, used)
                    arrived = self._await_some(request)
                use({number % self._layout.count: weights for number, weights in arrived.items()})
                used = list(arrived)
        finally:
            with self._changed:
                self._unpin(request, list(request.pinned))
                self._requests.discard(request)

    def load(self, layer: int, experts: Collection[int]) -> None:
        """Bring experts to this disk, and into the slots that are vacant."""
        self._store.fetch(*(self._layout.extent(layer, expert) for expert in experts))
        with self._changed:
            new = (e for e in experts if self._first_number[layer] + e not in self._entries)
            fitting = list(islice(new, max(self._usable - len(self._entries), 0)))
        self.deliver(self.start(layer, fitting), lambda _: None)

    def unload(self, layer: int, experts: Iterable[int]) -> None:
        """Give back their RAM. One that is in use is the first to go afterwards."""
        with self._changed:
            for number in (self._first_number[layer] + expert for expert in experts):
                self._scores[number] = _NEVER_USED
                if (entry := self._entries.get(number)) and not self._pins[entry.slot]:
                    self._clear(entry.slot)

    def close(self) -> None:
        """The memory goes with its last view, so a kernel that is running keeps its weights."""
        with self._changed:
            self._memory, self._guess, self._entries = None, None, {}
            self._readers.shutdown(wait=False, cancel_futures=True)
            self._changed.notify_all()

    def _numbered(self, layer: int, experts: Iterable[int]) -> dict[int, Extent]:
        return {self._first_number[layer] + e: self._layout.extent(layer, e) for e in experts}

    def _read(self, entry: _Entry, extent: Extent, buffer: memoryview) -> None:
        """This alone runs on a reader's thread."""
        weights, failure = None, None
        try:
            weights = self._store.copy(extent, buffer, direct=self._direct)
        except Exception as error:
            failure = error
        with self._changed:  # Whoever sees the outcome must also find the read's pin gone.
            entry.weights, entry.error = weights, failure
            if entry.error:
                self._vacate(entry.slot)
                self._guess = None  # It would be tried again and again.
            self._pins[entry.slot] -= 1
            self._reading -= 1
            self._changed.notify_all()
            self._read_guesses()

    # The methods below are called with the lock held.

    def _await_some(self, request: Request) -> dict[int, memoryview]:
        """Take some experts that have arrived off the request, and leave reads going meanwhile."""
        while True:
            self._open_memory()
            self._pin_present(request)
            # Another request's experts are taken only by one that could not get on otherwise.
            self._read_ahead(request, _AWAITED)
            if not request.ahead and not request.pinned:
                self._read_ahead(request, _PINNED)
            self._pin_present(request)
            for entry in request.pinned.values():
                if entry.error:
                    raise entry.error
            arrived = {n: entry.weights for n, entry in request.pinned.items() if entry.weights}
            if arrived:
                break
            self._changed.wait()
        if len(request.pinned) < len(request.due):  # The disk needs slots, to stay busy.
            newest_first = sorted(arrived, key=lambda number: number not in request.ahead)
            most = max(1, min(self._most_ahead, self._usable // 2))
            arrived = {number: arrived[number] for number in newest_first[:most]}
        for number in arrived:
            del request.due[number]
        request.ahead -= arrived.keys()
        self._read_ahead(request, _AWAITED)
        return arrived

    def _pin_present(self, request: Request) -> None:
        for number in request.due.keys() - request.pinned.keys():
            if entry := self._entries.get(number):
                request.pinned[number] = entry
                self._pins[entry.slot] += 1
            else:  # It may have been read and dropped again, before the request was delivered.
                request.ahead.discard(number)

    def _unpin(self, request: Request, numbers: Iterable[int]) -> None:
        for number in numbers:
            self._pins[request.pinned.pop(number).slot] -= 1
        self._changed.notify_all()

    def _read_guesses(self) -> None:
        if self._guess and self._reading < _BUSY_READS:
            self._read_ahead(self._guess, _AWAITED, _BUSY_READS - self._reading)

    def _read_ahead(self, request: Request, spared_rank: float, most: int = _MOST_AHEAD) -> None:
        """Start on the request's next absent experts, in slots that rank below `spared_rank`."""
        absent = (n for n in request.due if n not in self._entries and n not in request.pinned)
        if not (numbers := list(islice(absent, min(most, self._most_ahead - len(request.ahead))))):
            return
        memory, ranks = memoryview(self._open_memory()), self._scores[self._owners]
        awaited = (n for each in self._requests for n in each.due if n in self._entries)
        ranks[[self._entries[number].slot for number in awaited]] = _AWAITED
        ranks[self._pins > 0] = ranks[self._usable :] = _PINNED
        for number in numbers:
            if ranks[slot := int(ranks.argmin())] >= spared_rank:
                return
            self._vacate(slot)
            self._entries[number] = entry = _Entry(slot)
            self._owners[slot], self._pins[slot], ranks[slot] = number, 1, _PINNED
            self._touched = max(self._touched, slot + 1)
            request.ahead.add(number)
            self._reading += 1
            buffer = memory[slot * self._slot_bytes :][: self._slot_bytes]
            self._readers.submit(self._read, entry, request.due[number], buffer)

    def _follow_budget(self) -> None:
        """The last slots go, whatever is in them, so that the huge pages of the rest stay whole."""
        # Other models and programs may have been offered the same spare RAM, and taken it since.
        if (now := time.monotonic()) >= self._headroom_at:
            self._affordable = self._touched + ram_headroom_bytes() // self._slot_bytes
            self._headroom_at = now + _HEADROOM_S
        budgeted = self._ram_bytes() // self._slot_bytes
        self._usable = max(1, min(budgeted, self._affordable, len(self._owners)))
        while self._touched > self._usable and not self._pins[self._touched - 1]:
            self._touched -= 1
            self._clear(self._touched)

    def _vacate(self, slot: int) -> None:
        self._entries.pop(int(self._owners[slot]), None)
        self._owners[slot] = _NOBODY

    def _clear(self, slot: int) -> None:
        self._vacate(slot)
        clear_pages(self._open_memory(), slot * self._slot_bytes, self._slot_bytes)

    def _open_memory(self) -> mmap.mmap:
        if self._memory is None:
            raise Unavailable("these experts were closed; open the model again")
        return self._memory


def slot_bytes(layout: ExpertLayout) -> int:
    """The room that any one expert needs, in whole pages."""
    one_of_each_size = {layout.shape_of(layer).size_bytes: layer for layer in layout.layers}
    extents = (layout.extent(n, e) for n in one_of_each_size.values() for e in range(layout.count))
    return max(len(pages_of(extent)) for extent in extents)
