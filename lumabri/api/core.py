"""From a request to the events of its reply, in no API's words.

A request is received, translated on a worker's thread, queued for memory, and then answered on a
thread of its own, for as long as its client is there. Each API brings a translation and a writer.
"""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from typing import TypeVar

from fastapi import Request, Response

from lumabri.api.bodies import Body, Json, Uploads
from lumabri.api.budget import Reservation
from lumabri.api.choices import Choices
from lumabri.api.delivery import stream_response, whole_response
from lumabri.api.errors import ApiError
from lumabri.api.exchange import Exchange, first_calls, stopping_error
from lumabri.api.models import Models
from lumabri.api.open_model import OpenModel
from lumabri.api.openai.requests import GenerationRequest
from lumabri.api.translation import Output, Translation, Writer
from lumabri.errors import BadInput
from lumabri.limits import MAX_REQUESTS

_Result = TypeVar("_Result")

_EARLY_FAILURE_S = 0.5  # A stream's headers wait so long, so that such a failure has its status.


@dataclass(frozen=True)
class _Order:
    """What a request asks for. It may wait long, so it keeps nothing else of the body."""

    reservation: Reservation
    stream: bool
    keeps_one_call: bool
    writer: Writer


@dataclass(frozen=True)
class _Postponed:
    """A request is read again once its model is open, and on another worker if it has schemas."""

    name: str
    is_constrained: bool


_Find = Callable[[GenerationRequest], OpenModel | None]


class Core:
    """For the event loop alone. The functions that it is given run on other threads.

    They may be called more than once for one request, so they must change nothing.
    """

    def __init__(self, models: Models) -> None:
        self.models, self.budget = models, models.budget
        self._uploads = Uploads()
        # Large bodies take turns, which bounds their memory, and never hold up small ones.
        self._large_worker = ThreadPoolExecutor(1, "large request")
        self._small_workers = ThreadPoolExecutor(2, "small request")
        # Schemas can be slow to compile, so those requests hold up no others either.
        self._large_schema_worker = ThreadPoolExecutor(1, "large schemas")
        self._small_schema_workers = ThreadPoolExecutor(4, "small schemas")
        self._translating = 0
        self._exchanges: set[Exchange] = set()
        self._waits: set[asyncio.Timeout] = set()
        self.is_stopping = False

    @property
    def request_count(self) -> int:
        """Those that have arrived whole, and are not yet answered."""
        return self._translating + len(self._exchanges)

    async def cards(self) -> list[Json]:
        """Every model that is served, as OpenAI describes one. None is opened for it."""
        return list(map(self.models.card, await asyncio.to_thread(self.models.refresh)))

    async def card(self, name: str) -> Json:
        """One model, which is opened if it never has been."""
        name = self.models.match(name) or await asyncio.to_thread(self.models.resolve, name)
        if self.models.card(name)["family"] is None:
            with ExitStack() as held:
                await self._open(name, held)
        return self.models.card(name)

    async def read(self, request: Request, parse: Callable[[Json], _Result]) -> _Result:
        """What `parse` makes of the request's body."""
        async with self._receive(request) as body:
            return await self._work(body, parse)

    async def count_tokens(
        self, request: Request, translate: Callable[[Json], GenerationRequest]
    ) -> int:
        """The length of the prompt that the request would be answered from."""

        def count(fields: Json, find: _Find) -> int | _Postponed:
            asked = translate(fields)
            if not (opened := find(asked)):
                return _Postponed(asked.model, asked.is_constrained)
            return len(asked.write_prompt(opened.model, self.budget.longest(opened)).ids)

        with ExitStack() as held:
            return await self._read_with_model(request, held, count)

    async def respond(
        self, request: Request, translate: Callable[[Json], Translation | Response]
    ) -> Response:
        """`translate` may give the response itself, to a request that asks nothing of a model."""
        with ExitStack() as held:
            order = await self._read_with_model(
                request, held, lambda fields, find: self._order(translate(fields), find)
            )
            if isinstance(order, Response):
                return order
            if self.is_stopping:
                raise stopping_error()
            exchange = self._begin(request, order, held.pop_all())
        first = None
        with suppress(TimeoutError):
            async with asyncio.timeout(_EARLY_FAILURE_S):
                first = await exchange.next()
        opened, items = order.reservation.model, exchange.items(first)
        if order.keeps_one_call:
            items = first_calls(items)
        tokens = order.reservation.choices.prompt_tokens
        output = Output(opened.model.name, opened.fingerprint, tokens, items, exchange.progress)
        if order.stream:
            return stream_response(order.writer, output)
        return await whole_response(order.writer, output)

    def stop(self) -> None:
        """End every reply, and tell its client why."""
        self.is_stopping = True
        for exchange in self._exchanges:
            exchange.cancel()
        for wait in self._waits:
            wait.reschedule(0)

    @asynccontextmanager
    async def _receive(self, request: Request) -> AsyncIterator[Body]:
        async with self._uploads.receive(request) as body:
            if self.request_count >= MAX_REQUESTS:
                raise _too_many_error()
            self._translating += 1
            try:
                yield body
            finally:
                self._translating -= 1

    async def _work(
        self, body: Body, parse: Callable[[Json], _Result], is_constrained: bool = False
    ) -> _Result:
        workers = self._large_worker if body.is_large else self._small_workers
        if is_constrained:
            workers = self._large_schema_worker if body.is_large else self._small_schema_workers
        result = await asyncio.wrap_future(workers.submit(_parse, body, parse))
        if isinstance(result, ApiError):
            raise result
        return result

    async def _read_with_model(
        self, request: Request, held: ExitStack, work: Callable[[Json, _Find], _Result | _Postponed]
    ) -> _Result:
        """The model that `work` finds stays open for as long as `held` does."""

        def find(asked: GenerationRequest) -> OpenModel | None:
            if asked.is_constrained:
                return None
            return held.enter_context(self.models.use_if_open(self.models.match(asked.model) or ""))

        async with self._receive(request) as body:
            result = await self._work(body, lambda fields: work(fields, find))
            if isinstance(result, _Postponed):
                opened = await self._open(result.name, held)
                result = await self._work(
                    body, lambda fields: work(fields, lambda _: opened), result.is_constrained
                )
        assert not isinstance(result, _Postponed)
        return result

    async def _open(self, name: str, held: ExitStack) -> OpenModel:
        """A download may take long, so it gets a thread that a stopping server need not await."""
        if len(self._waits) >= MAX_REQUESTS:
            raise _too_many_error()
        opening = Future[OpenModel]()
        opening.set_running_or_notify_cancel()

        def run() -> None:
            try:
                opening.set_result(held.enter_context(self.models.use(self.models.resolve(name))))
            except Exception as error:
                opening.set_exception(error)

        threading.Thread(target=run, name="opening", daemon=True).start()
        with suppress(TimeoutError):
            async with asyncio.timeout(0 if self.is_stopping else None) as wait:
                self._waits.add(wait)
                try:
                    return await asyncio.wrap_future(opening)
                finally:
                    self._waits.remove(wait)
        raise stopping_error()

    def _order(
        self, translation: Translation | Response, find: _Find
    ) -> _Order | Response | _Postponed:
        if isinstance(translation, Response):
            return translation
        asked = translation.request
        options = asked.options()
        if not (opened := find(asked)):
            return _Postponed(asked.model, asked.is_constrained)
        longest = self.budget.longest(opened, options["logprobs"])
        choices = Choices(asked.write_prompts(opened.model, longest), asked.n, options)
        reservation = self.budget.reserve(opened, choices)
        return _Order(reservation, asked.stream, asked.keeps_one_call, translation.writer)

    def _begin(self, request: Request, order: _Order, held: ExitStack) -> Exchange:
        """`held` is closed when the exchange is over."""
        model, record = order.reservation.model.model, request.scope["record"]
        record.model, record.prompt_tokens = model.name, order.reservation.choices.prompt_tokens
        exchange = Exchange(request, self.budget, order.reservation)
        self._exchanges.add(exchange)
        held.callback(self._exchanges.remove, exchange)
        exchange.over.add_done_callback(lambda _: held.close())
        return exchange


def _parse(body: Body, parse: Callable[[Json], _Result]) -> _Result | ApiError:
    """A refusal comes back as a new error, since a traceback would keep the parsed body."""
    try:
        return parse(body.parse())
    except (ApiError, BadInput) as error:
        refusal = ApiError.of(error)
        return ApiError(refusal.status, str(refusal), refusal.code, refusal.param)


def _too_many_error() -> ApiError:
    message = f"{MAX_REQUESTS} requests are running or waiting; try again shortly"
    return ApiError(429, message, "rate_limit_exceeded")
