"""One request's replies, from the queue for memory until its client has them all or has left."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from contextlib import suppress
from functools import partial

from fastapi import Request

from lumabri.api.budget import MemoryBudget, Reservation
from lumabri.api.errors import ApiError
from lumabri.api.progress import ReplyProgress
from lumabri.api.records import Record
from lumabri.api.translation import Item
from lumabri.engine.reply import Reply, Summary
from lumabri.engine.reply_thread import Cancellation, ReplyThread
from lumabri.engine.text.events import Event, ToolCall
from lumabri.telemetry import no_progress


class Exchange:
    """Each reply runs on a thread of its own. All else is for the event loop alone."""

    def __init__(self, request: Request, budget: MemoryBudget, reservation: Reservation) -> None:
        self._budget, self._reservation, self._user = budget, reservation, request.user
        self._loop = asyncio.get_running_loop()
        self._items: asyncio.Queue[tuple[int, Item | BaseException]] = asyncio.Queue()
        self._unstarted = deque(range(len(reservation.choices)))
        self._threads: dict[int, ReplyThread] = {}
        self._replies_ended = asyncio.Event()
        self._has_failed = False
        self._record: Record = request.scope["record"]
        self.progress = ReplyProgress(reservation.model.model.tally)
        self.over = asyncio.create_task(self._watch(request))
        budget.enqueue(reservation, self._start_threads)

    async def next(self) -> tuple[int, Item]:
        """An item, and the index of its reply."""
        index, item = await self._items.get()
        if isinstance(item, BaseException):
            raise item
        if isinstance(item, Summary) and item.finish_reason == "cancelled":
            raise stopping_error()  # Or else the client has left, and will not read this.
        return index, item

    async def items(self, first: tuple[int, Item] | None) -> AsyncIterator[tuple[int, Item]]:
        unfinished = len(self._reservation.choices)
        while unfinished:
            (index, item), first = first or await self.next(), None
            unfinished -= isinstance(item, Summary)
            yield index, item

    def cancel(self) -> None:
        if self._unstarted:
            self._items.put_nowait((self._unstarted[0], stopping_error()))
            self._unstarted.clear()
        for thread in self._threads.values():
            thread.cancel()
        if not self._threads and not self._replies_ended.is_set():
            self._budget.release(self._reservation)
            self._replies_ended.set()

    async def _watch(self, request: Request) -> None:
        """The body has been read, so the next message says that the response is over."""
        await request.receive()
        self.cancel()
        await self._replies_ended.wait()
        self._budget.release(self._reservation)

    def _start_threads(self) -> None:
        while self._unstarted and len(self._threads) < self._reservation.at_once:
            index = self._unstarted.popleft()
            self._reservation.room.filled = 0
            try:
                self._threads[index] = ReplyThread(
                    partial(self._open_reply, index), partial(self._deliver, index)
                )
            except RuntimeError:
                message = "the server cannot start another thread; try again shortly"
                self._put(index, ApiError(503, message, "unavailable"))

    def _open_reply(self, index: int, cancellation: Cancellation) -> Reply:
        reservation = self._reservation
        model, length = reservation.model.model, reservation.whole_length
        progress = self.progress.note if index == 0 else no_progress
        reply = reservation.choices.start(index, model, length, self._user, progress)
        reply.keep_within(reservation.room)
        if index == 0:
            self.progress.follow(reply)
        return reply

    def _deliver(self, index: int, item: Item | BaseException) -> None:
        """This runs on the reply's thread."""
        with suppress(RuntimeError):  # The loop has closed, and nobody is listening.
            self._loop.call_soon_threadsafe(self._put, index, item)

    def _put(self, index: int, item: Item | BaseException) -> None:
        self._items.put_nowait((index, item))
        if isinstance(item, Event):
            return
        if not self._has_failed:  # The replies that a failure cancels must not hide it.
            self._record.note_end(item)
        self._threads.pop(index, None)
        if isinstance(item, BaseException):
            self._has_failed = True
            self._unstarted.clear()
            for thread in self._threads.values():
                thread.cancel()
        self._start_threads()
        if not self._threads:
            self._replies_ended.set()


async def first_calls(items: AsyncIterator[tuple[int, Item]]) -> AsyncIterator[tuple[int, Item]]:
    """The items, less every reply's tool calls after its first."""
    have_called = set[int]()
    async for index, item in items:
        if isinstance(item, ToolCall):
            if index in have_called:
                continue
            have_called.add(index)
        yield index, item


def stopping_error() -> ApiError:
    return ApiError(503, "the server is stopping; try again later", "unavailable")
