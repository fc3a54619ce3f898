"""Sends a response, streamed or whole, that is never silent for long and hides no failure."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import suppress

from fastapi import Response
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.types import Send

from lumabri.api.bodies import Json
from lumabri.api.errors import ApiError
from lumabri.api.translation import Output, Writer
from lumabri.errors import LumabriError

log = logging.getLogger(__name__)

KEEP_ALIVE_S = 5.0
STATUS_WAIT_S = 50.0  # By default, nginx gives up on a server that has been silent for 60 s.

_UNBUFFERED = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


def stream_response(writer: Writer, output: Output) -> StreamingResponse:
    return StreamingResponse(_frames(writer, output), 200, _UNBUFFERED, writer.media_type)


async def whole_response(writer: Writer, output: Output) -> Response:
    """The headers wait for the reply as long as is safe, so that a failure has its own status."""
    coming = asyncio.ensure_future(writer.whole(output))
    await asyncio.wait([coming], timeout=STATUS_WAIT_S)
    if coming.done():
        return JSONResponse(coming.result())
    return _LateResponse(_padded(coming), 200, _UNBUFFERED, JSONResponse.media_type)


class _LateResponse(StreamingResponse):
    """If its reply fails, the body is left unfinished, and the server closes the connection.

    Clients retry after that, whereas they would take an error in a complete body for the reply.
    """

    async def stream_response(self, send: Send) -> None:
        with suppress(ApiError):
            await super().stream_response(send)


async def _padded(coming: asyncio.Future[Json]) -> AsyncIterator[str | bytes | memoryview]:
    """JSON may begin with any amount of white space."""
    try:
        while not coming.done():
            yield "\n"
            await asyncio.wait([coming], timeout=KEEP_ALIVE_S)
        yield JSONResponse(coming.result()).body
    except Exception as error:
        raise _logged(error) from None
    finally:
        coming.cancel()


async def _frames(writer: Writer, output: Output) -> AsyncIterator[str]:
    frames = writer.stream(output)
    coming = asyncio.ensure_future(anext(frames, None))
    try:
        while True:
            await asyncio.wait([coming], timeout=KEEP_ALIVE_S)
            if not coming.done():
                yield writer.keep_alive()
            elif (frame := coming.result()) is None:
                return
            else:
                yield frame
                coming = asyncio.ensure_future(anext(frames, None))
    except Exception as error:
        yield writer.failure(_logged(error))
    finally:
        coming.cancel()


def _logged(error: Exception) -> ApiError:
    if not isinstance(error, ApiError):
        log.warning("a reply failed: %s", error, exc_info=not isinstance(error, LumabriError))
    return ApiError.of(error)
