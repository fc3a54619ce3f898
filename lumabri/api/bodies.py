"""The bodies of requests: received and parsed in bounded memory, whatever clients send."""

import asyncio
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

from fastapi import Request
from pydantic_core import from_json
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from lumabri.api.errors import ApiError
from lumabri.engine.text.json_size import count_json_values
from lumabri.limits import (
    MAX_CLIENT_SILENCE_S,
    MAX_CONVERSATION_BYTES,
    MAX_JSON_VALUES,
    MAX_SMALL_BODY_BYTES,
    MAX_UPLOAD_BYTES,
)

Json = dict[str, Any]

_BLOCK_BYTES = 4096  # Shorter chunks are joined, or their overhead would outweigh them.

# This is JSON up to an escape of half a character, which a client makes when it cuts a string.
_TO_LONE_SURROGATE = re.compile(
    rb"(?:[^\\]++|\\u[dD][89abAB]..\\u[dD][c-fC-F]..|\\(?!u[dD][89a-fA-F]).)*+"
    rb"\\u([dD][89a-fA-F][0-9a-fA-F]{2})",
    re.DOTALL,
)


class Body:
    """It is kept in small blocks, since large buffers that grow side by side fragment the heap."""

    def __init__(self) -> None:
        self.size_bytes = 0
        self._blocks = [b""]

    @property
    def is_large(self) -> bool:
        return self.size_bytes > MAX_SMALL_BODY_BYTES

    def extend(self, chunk: bytes) -> None:
        self.size_bytes += len(chunk)
        is_full = len(self._blocks[-1]) >= _BLOCK_BYTES
        self._blocks.append(chunk if is_full else self._blocks.pop() + chunk)

    def clear(self) -> None:
        self._blocks = [b""]

    def parse(self) -> Json:
        text = b"".join(self._blocks)
        self._blocks = [text]
        if count_json_values(text) > MAX_JSON_VALUES:
            raise ApiError(400, f"the body has over {MAX_JSON_VALUES} JSON values; send fewer")
        try:
            fields = from_json(_replace_lone_surrogates(text), allow_inf_nan=False)
        except ValueError as error:
            raise ApiError(400, f"the body is not JSON: {error}; send one JSON object") from None
        if not isinstance(fields, dict):
            raise ApiError(400, "the body is not an object; send one JSON object")
        return fields


class _Upload:
    def __init__(self) -> None:
        self.body = Body()
        self.deadline: asyncio.Timeout | None = None  # It is set while the client is awaited.
        self.displaced = False


class Uploads:
    """Large bodies share `MAX_UPLOAD_BYTES`, and a client that stalls loses its place.

    Small ones are always taken, and the limit on connections bounds them. For the event loop alone.
    """

    def __init__(self) -> None:
        self._large: dict[_Upload, None] = {}  # The one that has been silent longest is first.

    @asynccontextmanager
    async def receive(self, request: Request) -> AsyncIterator[Body]:
        """The whole body, which is emptied on leaving."""
        _check_size(int(request.headers.get("content-length", 0)))
        upload, chunks = _Upload(), request.stream()
        try:
            while chunk := await self._next_chunk(upload, chunks):
                upload.body.extend(chunk)
                _check_size(upload.body.size_bytes)
                if upload.body.is_large:
                    self._make_room(upload)
            yield upload.body
        finally:
            self._large.pop(upload, None)
            upload.body.clear()  # An error's traceback could keep it for a long time.

    async def _next_chunk(self, upload: _Upload, chunks: AsyncIterator[bytes]) -> bytes:
        try:
            async with asyncio.timeout(MAX_CLIENT_SILENCE_S) as upload.deadline:
                chunk = await anext(chunks, b"")
        except TimeoutError:
            if not upload.displaced:
                message = f"the body stalled for {MAX_CLIENT_SILENCE_S} s; send it again"
                raise ApiError(408, message) from None
        finally:
            upload.deadline = None
        if upload.displaced:
            raise _too_many()
        return chunk

    def _make_room(self, upload: _Upload) -> None:
        self._large.pop(upload, None)
        self._large[upload] = None
        while sum(each.body.size_bytes for each in self._large) > MAX_UPLOAD_BYTES:
            stalest = next((each for each in self._large if each.deadline), None)
            if stalest is None or stalest.deadline is None:
                raise _too_many()
            del self._large[stalest]
            stalest.displaced = True
            stalest.body.clear()
            if not stalest.deadline.expired():
                stalest.deadline.reschedule(0)


class DiscardUnread:
    """Middleware that lets a client finish sending a body which has been refused.

    Most clients read nothing until then, and closing early would reset the connection, and so
    lose them the refusal. It is sent at once; only the end of the exchange waits.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        has_unread = True

        async def note_receive() -> Message:
            nonlocal has_unread
            message = await receive()
            has_unread = message.get("more_body", False)
            return message

        async def send_then_discard(message: Message) -> None:
            is_last = message["type"] == "http.response.body" and not message.get("more_body")
            if is_last and has_unread:
                await send({**message, "more_body": True})
                with suppress(TimeoutError):
                    async with asyncio.timeout(MAX_CLIENT_SILENCE_S):
                        while has_unread:
                            await note_receive()
                message = {"type": "http.response.body"}
            await send(message)

        await self._app(scope, note_receive, send_then_discard)


def _replace_lone_surrogates(text: bytes) -> bytes | bytearray:
    if not _TO_LONE_SURROGATE.match(text):
        return text
    mended, at = bytearray(text), 0
    while found := _TO_LONE_SURROGATE.match(text, at):
        start, at = found.span(1)
        mended[start:at] = b"fffd"
    return mended


def _check_size(size_bytes: int) -> None:
    if size_bytes > MAX_CONVERSATION_BYTES:
        limit = f"{MAX_CONVERSATION_BYTES >> 20} MiB"
        raise ApiError(413, f"the body is over {limit}; shorten the conversation")


def _too_many() -> ApiError:
    message = "too many large bodies are being sent at once; try again shortly"
    return ApiError(429, message, "rate_limit_exceeded")
