"""From a request to the events of its reply, in no API's words.

A request is received, translated on a worker's thread, queued for memory, and then answered on a
thread of its own, for as long as its client is there. Each API brings a translation and a writer.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

from fastapi import Request, Response
from fastapi.responses import JSONResponse

from lumabri import kernels
from lumabri.api.bodies import Body, Json, Uploads
from lumabri.api.budget import MemoryBudget, Reservation
from lumabri.api.dialect import Item, Output, Translation, Writer
from lumabri.api.errors import ApiError
from lumabri.api.openai.requests import GenerationRequest
from lumabri.api.streams import stream_response
from lumabri.engine.model import Model, Options
from lumabri.engine.prompts import Prompt
from lumabri.engine.reply import Reply, Summary
from lumabri.engine.reply_thread import Cancellation, ReplyThread
from lumabri.engine.text.events import Event
from lumabri.errors import BadInput
from lumabri.limits import MAX_REQUESTS
from lumabri.settings import Settings

_Result = TypeVar("_Result")

_EARLY_FAILURE_S = 0.5  # A stream's headers wait so long, so that such a failure has its status.


@dataclass(frozen=True)
class _Order:
    """What a request asks for. It may wait long, so it keeps nothing else of the body."""

    prompt: Prompt
    options: Options
    reservation: Reservation
    stream: bool
    writer: Writer


class Core:
    """For the event loop alone. The functions that it is given run on other threads.

    They may be called more than once for one request, so they must change nothing.
    """

    def __init__(self, model: Model, settings: Settings) -> None:
        self.model, self.budget = model, MemoryBudget(model, settings)
        self.fingerprint = f"fp_{model.root[:32]}_n{kernels.NUMERICS_VERSION}"
        self._created = int(time.time())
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

    async def cards(self) -> list[Json]:
        """Every model that is served, as OpenAI describes one."""
        return [await self.card("")]

    async def card(self, name: str) -> Json:
        self._check_name(name)
        model = self.model
        card = {"id": model.name, "object": "model", "created": self._created}
        card |= {"owned_by": "lumabri", "family": model.family, "quant": model.quant}
        can = model.prompts.abilities
        has = {"completion": True, "tools": can.call_tools, "thinking": can.reason}
        card["capabilities"] = [name for name in has if has[name]]
        return card | {"context_length": self.budget.longest()}

    async def read(self, request: Request, parse: Callable[[Json], _Result]) -> _Result:
        """What `parse` makes of the request's body."""
        async with self._uploads.receive(request) as body:
            if self.request_count >= MAX_REQUESTS:
                message = f"{MAX_REQUESTS} requests are running or waiting; try again shortly"
                raise ApiError(429, message, "rate_limit_exceeded")
            workers = self._large_worker if body.is_large else self._small_workers
            self._translating += 1
            try:
                result = await asyncio.wrap_future(workers.submit(_parse, body, parse))
            finally:
                self._translating -= 1
        if isinstance(result, ApiError):
            raise result
        return result

    async def count_tokens(
        self, request: Request, translate: Callable[[Json], GenerationRequest]
    ) -> int:
        """The length of the prompt that the request would be answered from."""

        def count(fields: Json) -> int:
            asked = translate(fields)
            self._check_name(asked.model)
            return len(asked.write_prompt(self.model, self.budget.longest()).ids)

        return await self.read(request, count)

    async def respond(
        self, request: Request, translate: Callable[[Json], Translation | Response]
    ) -> Response:
        """`translate` may give the response itself, to a request that asks nothing of a model."""
        order = await self.read(request, lambda fields: self._order(translate(fields)))
        if isinstance(order, Response):
            return order
        if self._stopping:
            raise _stopping_error()
        options = order.options.copy()
        options.update({"max_new": order.reservation.max_new, "cache_key": request.user})
        exchange = _Exchange(
            request,
            self.budget,
            order.reservation,
            lambda: self.model.reply(order.prompt, **options),
        )
        self._exchanges.add(exchange)
        exchange.over.add_done_callback(lambda _: self._exchanges.remove(exchange))
        first = None
        with suppress(TimeoutError):
            async with asyncio.timeout(_EARLY_FAILURE_S):
                first = await exchange.next()
        items = exchange.items(first)
        output = Output(self.model.name, self.fingerprint, len(order.prompt.ids), items)
        if order.stream:
            return stream_response(order.writer, output)
        return JSONResponse(await order.writer.whole(output))

    def stop(self) -> None:
        """End every reply, and tell its client why."""
        self._stopping = True
        for exchange in self._exchanges:
            exchange.cancel()

    def _check_name(self, name: str) -> None:
        if name and self.model.name not in (name, name.rpartition("/")[2]):  # A hub id will do.
            message = f"the model {name[:100]!r} is not served here; ask for {self.model.name}"
            raise ApiError(404, message, "model_not_found", "model")

    def _order(self, translation: Translation | Response) -> _Order | Response:
        if isinstance(translation, Response):
            return translation
        asked = translation.request
        self._check_name(asked.model)
        options = asked.options()
        prompt = asked.write_prompt(self.model, self.budget.longest(options["logprobs"]))
        reservation = self.budget.reserve(len(prompt.ids), options["max_new"], options["logprobs"])
        return _Order(prompt, options, reservation, asked.stream, translation.writer)


def _parse(body: Body, parse: Callable[[Json], _Result]) -> _Result | ApiError:
    """A refusal comes back as a new error, since a traceback would keep the parsed body."""
    try:
        return parse(body.parse())
    except (ApiError, BadInput) as error:
        refusal = ApiError.of(error)
        return ApiError(refusal.status, str(refusal), refusal.code, refusal.param)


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

    async def items(self, first: Item | None) -> AsyncIterator[Item]:
        item = first or await self.next()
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
