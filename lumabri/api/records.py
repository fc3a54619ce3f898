"""A line in the log, and counts for Prometheus, of each request. Neither has any of its text."""

import logging
import time
from dataclasses import dataclass
from urllib.parse import quote

from prometheus_client import Counter, Histogram
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from lumabri.api.errors import ApiError
from lumabri.engine.reply import Summary

log = logging.getLogger(__name__)

# These are logged only if they fail.
_QUIET = ("/health", "/metrics", "/swarm", "/page/{name:path}")
_CLIENT_LEFT = 499  # This is nginx's status for a client that left before the headers.
_BUCKETS_S = (0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600, 1800)

_REQUESTS = Counter("lumabri_api_requests", "Requests that have ended", ["route", "status"])
_REPLIES = Counter("lumabri_api_replies", "Replies, by how they ended", ["model", "ending"])
_TOKENS = Counter("lumabri_api_tokens", "Tokens of replies that have ended", ["model", "kind"])
_FIRST_TOKEN = Histogram(
    "lumabri_api_first_token_seconds", "The reading of a prompt", ["model"], buckets=_BUCKETS_S
)
_DURATION = Histogram(
    "lumabri_api_request_seconds", "From a request to its last byte", ["route"], buckets=_BUCKETS_S
)


@dataclass
class Record:
    """What the core knows of a request. It is in the request's scope, under `record`."""

    model: str | None = None
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    ending: str = "cancelled"

    def note_end(self, end: Summary | BaseException) -> None:
        if isinstance(end, BaseException):
            self.ending = ApiError.of(end).code or "error"
        else:
            self.ending = end.finish_reason or "cancelled"
            self.cached_tokens += end.reused
            self.completion_tokens += len(end.token_ids)
            _TOKENS.labels(self.model, "prompt").inc(len(end.prompt_ids))
            _TOKENS.labels(self.model, "cached").inc(end.reused)
            _TOKENS.labels(self.model, "completion").inc(len(end.token_ids))
            if end.token_ids:
                _FIRST_TOKEN.labels(self.model).observe(end.prefill_s)
        _REPLIES.labels(self.model, self.ending).inc()


class RecordRequests:
    """The outermost middleware, so that it sees every refusal."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["record"], began_at = Record(), time.monotonic()
        status: int | None = None

        async def note_leaving() -> Message:
            nonlocal status
            message = await receive()
            if message["type"] == "http.disconnect":
                status = status or _CLIENT_LEFT
            return message

        async def note_status(message: Message) -> None:
            nonlocal status
            status = status or message.get("status")
            await send(message)

        try:
            await self._app(scope, note_leaving, note_status)
        finally:
            _record(scope, status or 500, time.monotonic() - began_at)


def _record(scope: Scope, status: int, elapsed_s: float) -> None:
    route = getattr(scope.get("route"), "path", "other")  # A client must not make up labels.
    _REQUESTS.labels(route, status).inc()
    _DURATION.labels(route).observe(elapsed_s)
    if route in _QUIET and status == 200:
        return
    line = f"{scope['method']:.10} {quote(scope['path'][:100])} {status} {elapsed_s:.2f} s"
    if client := scope.get("client"):
        line += f" from={quote(client[0][:50], ':')}"
    if user := scope.get("user"):
        line += f" key={user[:8]}"
    if (record := scope["record"]).model:
        line += "".join(f" {name}={value}" for name, value in vars(record).items())
    log.info("%s", line)
