"""A streamed response, which is never silent for long, and says so if its reply fails."""

import asyncio
import logging
from collections.abc import AsyncIterator

from fastapi.responses import StreamingResponse

from lumabri.api.dialect import Output, Writer
from lumabri.api.errors import ApiError
from lumabri.errors import LumabriError

log = logging.getLogger(__name__)

KEEP_ALIVE_S = 5.0


def stream_response(writer: Writer, output: Output) -> StreamingResponse:
    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return StreamingResponse(_frames(writer, output), 200, headers, writer.media_type)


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
        if not isinstance(error, ApiError):
            log.warning("a reply failed: %s", error, exc_info=not isinstance(error, LumabriError))
        yield writer.failure(ApiError.of(error))
    finally:
        coming.cancel()
