"""From a request to the events of its reply, in no API's words.

A request is received, translated on a worker's thread, queued for memory, and then answered on a
thread of its own, for as long as its client is there. Each API brings a translation and a writer.
"""

import asyncio
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Generic, TypeVar

from fastapi import Request

from lumabri import kernels
from lumabri.api.bodies import Body, Json, Uploads
from lumabri.api.budget import MemoryBudget, Reservation
from lumabri.api.errors import ApiError
from lumabri.engine.model import Model, Options
from lumabri.engine.prompts import Prompt
from lumabri.engine.reply import Reply, Summary
from lumabri.engine.reply_thread import Cancellation, ReplyThread
from lumabri.engine.text.events import Event
from lumabri.errors import BadInput
from lumabri.limits import MAX_REQUESTS
from lumabri.settings import Settings

Item = Event | Summary
"""A reply's events, and last its summary."""

_Writer = TypeVar("_Writer")


@dataclass(frozen=True)
class Translation(Generic[_Writer]):
    """What a request asks for. It may wait long, so it keeps nothing else of the body."""

    prompt: Prompt
    options: Options
    writer: _Writer  # It puts the reply into the words of the request's API.


class Core:
    """For the event loop alone, but for `check_name` and `budget.longest`."""

    def __init__(self, model: Model, settings: Settings) -> None:
        self.model, self.budget = model, MemoryBudget(model, settings)
        self.fingerprint = f"fp_{model.root[:32]}_n{kernels.NUMERICS_VERSION}"
        self._uploads = Uploads()
        # Large bodies take turns, which bounds their memory, and never hold up small ones.
        self._large_worker = ThreadPoolExecutor(1, "large request")
        self._small_workers = ThreadPoolExecutor(2, "small request")
        self._translating = 0
        self._exchanges: set[_Exchange] = set()
        self._stopping = False

    @property
    def request_count(self) -> int:
        """Those that have arrived whole, and are not yet answered."""
        return self._translating + len(self._exchanges)

    def check_name(self, name: str) -> None:
        if name and self.model.name not in (name, name.rpartition("/")[2]):  # A hub id will do.
            message = f"the model {name[:100]!r} is not served here; ask for {self.model.name}"
            raise ApiError(404, message, "model_not_found", "model")

    async def answer(
        self, request: Request, translate: Callable[[Json], Translation[_Writer]]
    ) -> tuple[_Writer, AsyncIterator[Item]]:
        """Wait for the reply's first item, so that an early failure still gets its HTTP status."""
        translation, reservation = await self._prepare(request, translate)
        if self._stopping:
            raise _stopping_error()
        options = translation.options.copy()
        options.update({"max_new": reservation.max_new, "cache_key": request.user})
        exchange = _Exchange(
            request,
            self.budget,
            reservation,
            lambda: self.model.reply(translation.prompt, **options),
        )
        self._exchanges.add(exchange)
        exchange.over.add_done_callback(lambda _: self._exchanges.remove(exchange))
        return translation.writer, exchange.items(await exchange.next())

    def stop(self) -> None:
        """End every reply, and tell its client why."""
        self._stopping = True
        for exchange in self._exchanges:
            exchange.cancel()

    async def _prepare(
        self, request: Request, translate: Callable[[Json], Translation[_Writer]]
    ) -> tuple[Translation[_Writer], Reservation]:
        async with self._uploads.receive(request) as body:
            if self.request_count >= MAX_REQUESTS:
                message = f"{MAX_REQUESTS} requests are running or waiting; try again shortly"
                raise ApiError(429, message, "rate_limit_exceeded")
            workers = self._large_worker if body.is_large else self._small_workers
            self._translating += 1
            try:
                result = await asyncio.wrap_future(workers.submit(self._translate, body, translate))
            finally:
                self._translating -= 1
        if isinstance(result, ApiError):
            raise result
        return result

    def _translate(
        self, body: Body, translate: Callable[[Json], Translation[_Writer]]
    ) -> tuple[Translation[_Writer], Reservation] | ApiError:
        """A refusal comes back as a new error, since a traceback would keep the parsed body."""
        try:
            translation = translate(body.parse())
            length, options = len(translation.prompt.ids), translation.options
            reservation = self.budget.reserve(
                length, options.get("max_new"), options.get("logprobs")
            )
        except (ApiError, BadInput) as error:
            refusal = ApiError.of(error)
            return ApiError(refusal.status, str(refusal), refusal.code, refusal.param)
        return translation, reservation


class _Exchange:
    """One request and its response. Its reservation lasts until the client has all or has left."""

    def __init__(
        self,
        request: Request,
        budget: MemoryBudget,
        reservation: Reservation,
        start: Callable[[], Reply],
    ) -> None:
        self._budget, self._reservation, self._start_reply = budget, reservation, start
        self._loop = asyncio.get_running_loop()
        self._items: asyncio.Queue[Item | BaseException] = asyncio.Queue()
        self._reply_ended = asyncio.Event()
        self._thread: ReplyThread | None = None
        self._reply: Reply | None = None
        self.over = asyncio.create_task(self._watch(request))
        budget.enqueue(reservation, self._start_thread)

    async def next(self) -> Item:
        item = await self._items.get()
        if isinstance(item, BaseException):
            raise item
        if isinstance(item, Summary) and item.finish_reason == "cancelled":
            raise _stopping_error()  # Or else the client has left, and will not read this.
        return item

    async def items(self, item: Item) -> AsyncIterator[Item]:
        while not isinstance(item, Summary):
            yield item
            item = await self.next()
        yield item

    def cancel(self) -> None:
        if self._thread:
            self._thread.cancel()
        else:
            self._budget.release(self._reservation)
            self._put(_stopping_error())

    async def _watch(self, request: Request) -> None:
        """The body has been read, so the next message says that the response is over."""
        await request.receive()
        self.cancel()
        await self._reply_ended.wait()
        self._budget.release(self._reservation)

    def _start_thread(self) -> None:
        try:
            self._thread = ReplyThread(self._open_reply, self._deliver)
        except RuntimeError:
            message = "the server cannot start another thread; try again shortly"
            self._put(ApiError(503, message, "unavailable"))

    def _open_reply(self, cancellation: Cancellation) -> Reply:
        self._reply = self._start_reply()
        return self._reply

    def _deliver(self, item: Item | BaseException) -> None:
        """This runs on the reply's thread."""
        if self._reply and isinstance(item, Event):
            # The last token has not been fed yet.
            self._reservation.length = len(self._reply.prompt_ids) + len(self._reply.token_ids) - 1
        else:
            self._reply = None
        with suppress(RuntimeError):  # The loop has closed, and nobody is listening.
            self._loop.call_soon_threadsafe(self._put, item)

    def _put(self, item: Item | BaseException) -> None:
        self._items.put_nowait(item)
        if not isinstance(item, Event):
            self._reply_ended.set()


def _stopping_error() -> ApiError:
    return ApiError(503, "the server is stopping; try again later", "unavailable")
