"""What `return_progress` adds to a stream: how much of the prompt is read, and notices."""

import asyncio
import time
from collections.abc import AsyncIterator
from typing import TypeVar

from lumabri.api.bodies import Json
from lumabri.engine.reply import Reply
from lumabri.telemetry import Counts, Tally

_Item = TypeVar("_Item")

_LOOK_S = 0.25

_NOTICES = {
    "failovers": "a peer stopped answering, so its work moved; the reply is the same",
    "lies": "a peer's wrong result was caught, and kept out of the reply",
}


class ReplyProgress:
    """A request's first reply reports here from its own threads, and the event loop looks."""

    def __init__(self, tally: Tally) -> None:
        self._tally = tally
        self._reply: Reply | None = None
        self._began_at, self._counts_before = 0.0, Counts()
        self._read_tokens = 0
        self._told: Json = {}
        self._unsaid = dict(_NOTICES)

    def follow(self, reply: Reply) -> None:
        self._began_at, self._counts_before = time.monotonic(), self._tally.read()
        self._reply = reply

    def note(self, label: str, done: int, total: int) -> None:
        """This is the reply's `Progress`."""
        self._read_tokens = done

    async def among(self, items: AsyncIterator[_Item]) -> AsyncIterator[_Item | Json]:
        """The items, and between them the fields of a chunk whenever there is news."""
        coming = asyncio.ensure_future(anext(items, None))
        is_read = False
        try:
            while True:
                await asyncio.wait([coming], timeout=_LOOK_S)
                item = coming.result() if coming.done() else None
                if coming.done() and item is None:
                    return
                is_read |= item is not None
                if news := self._news(is_read):
                    yield news
                if item is not None:
                    yield item
                    coming = asyncio.ensure_future(anext(items, None))
        finally:
            coming.cancel()

    def _news(self, is_read: bool) -> Json:
        if not (reply := self._reply):
            return {}  # It still waits for memory.
        news: Json = {}
        counts, total = self._tally.read() - self._counts_before, len(reply.prompt_ids)
        prompt = {
            "total": total,
            "cache": reply.reused,
            "processed": total if is_read else max(self._read_tokens, reply.reused),
            "bytes_fetched": counts.bytes_fetched,
        }
        if prompt != self._told and self._told.get("processed") != total:
            self._told = prompt
            elapsed_ms = round(1000 * (time.monotonic() - self._began_at))
            news["prompt_progress"] = prompt | {"time_ms": elapsed_ms}
        if causes := [cause for cause in self._unsaid if getattr(counts, cause)]:
            news["notices"] = [self._unsaid.pop(cause) for cause in causes]
        return news
