"""The RAM that calls take while they are here."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TypeVar

from lumabri.limits import MAX_HANDOVER_BYTES_PER_PEER
from lumabri.rpc.status import Overloaded

_REPLY_PATIENCE_S = 10.0

Request = TypeVar("Request")
Reply = TypeVar("Reply")


@dataclass(eq=False, slots=True)
class Loan:
    """Bytes from a pool. Leaving its `with` block gives them back."""

    pool: "RamPool"
    source: str
    size_bytes: int
    beside: "Loan | None" = None  # This is given back with it.

    def __enter__(self) -> None: ...

    def __exit__(self, *_: object) -> None:
        self.give_back()

    def give_back(self) -> None:
        self.pool.receive(self)
        if self.beside:
            self.beside.give_back()


class RamPool:
    """Lends bytes in the order in which they are asked for. Any thread may call it.

    One source gets at most `source_share` of the pool. A loan of more counts as that much,
    so that it is served in the end, but never beside another from its source.
    """

    def __init__(self, size_bytes: int, source_share: float = 1) -> None:
        self.size_bytes, self._source_bytes = size_bytes, int(source_share * size_bytes)
        self._lock = threading.Lock()
        self._changed = threading.Condition(self._lock)
        self._waiting: list[Loan] = []
        self._lent_bytes: dict[str, int] = {}  # by source
        self._free_bytes = size_bytes

    def take(self, source: str, size_bytes: int, patience_s: float | None = None) -> Loan:
        """Raises `Overloaded` if the bytes do not come free within `patience_s`."""
        loan = Loan(self, source, min(size_bytes, self._source_bytes))
        with self._lock:
            is_first = not self._waiting and loan.size_bytes <= self._free_bytes
            granted = (is_first and self._is_within_share(loan)) or self._wait(loan, patience_s)
            if granted:
                self._count(source, loan.size_bytes)
        if not granted:
            raise Overloaded(
                "this executor has no RAM for another call; use another, try again shortly, "
                "or raise its LUMABRI_RAM_GB"
            )
        return loan

    def receive(self, loan: Loan) -> None:
        with self._lock:
            self._count(loan.source, -loan.size_bytes)

    def _wait(self, loan: Loan, patience_s: float | None) -> bool:
        self._waiting.append(loan)
        granted = self._changed.wait_for(lambda: self._is_due(loan), patience_s)
        self._waiting.remove(loan)
        self._changed.notify_all()
        return granted

    def _is_within_share(self, loan: Loan) -> bool:
        return self._lent_bytes.get(loan.source, 0) + loan.size_bytes <= self._source_bytes

    def _is_due(self, loan: Loan) -> bool:
        """A loan that waits only for its own source's share holds up no other source."""
        held_up = set()
        for first in self._waiting:
            if not self._is_within_share(first):
                held_up.add(first.source)
            elif first.source not in held_up:
                return first is loan and loan.size_bytes <= self._free_bytes
        return False

    def _count(self, source: str, size_bytes: int) -> None:
        self._free_bytes -= size_bytes
        if lent_bytes := self._lent_bytes.pop(source, 0) + size_bytes:
            self._lent_bytes[source] = lent_bytes
        if self._waiting:
            self._changed.notify_all()


class CallRam:
    """An executor's RAM for calls, in four equal parts.

    They are for requests, for replies, for the pass over the experts that is running, and for
    passes over whole layers. Only the first two wait on a client, so no source gets all of either.
    Carries on their way between executors have a small pool besides.
    """

    def __init__(self, size_bytes: int) -> None:
        part_bytes = size_bytes // 4
        self._requests, self._replies = RamPool(part_bytes, 0.5), RamPool(part_bytes, 0.5)
        self.expert_pass_bytes = part_bytes
        self.layer_passes = RamPool(part_bytes)
        self.handovers = RamPool(4 * MAX_HANDOVER_BYTES_PER_PEER, 0.25)

    def for_messages(self, source: str, request_bytes: int, reply_bytes: int) -> Loan:
        """To be held until the reply has been sent. A request is here already, so cannot wait."""
        loan = self._requests.take(source, request_bytes, 0)
        try:
            loan.beside = self._replies.take(source, reply_bytes, _REPLY_PATIENCE_S)
        except Overloaded:
            loan.give_back()
            raise
        return loan


def answer_each(
    requests: Iterator[Request],
    room_for: Callable[[Request], AbstractContextManager[None]],
    answer: Callable[[Request], Reply],
) -> Iterator[Reply]:
    """A stream's replies, in order. While it waits for a request, it holds no earlier message."""
    for request in requests:
        with room_for(request):
            yield answer(request)
            del request
