"""What an API brings to the core: a translation of its requests, a writer, and its errors.

Every API puts its request into the shape of OpenAI's, so a conversation gives the same prompt and
the same tokens through each of them.
"""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import dataclass, field

from fastapi.responses import JSONResponse

from lumabri.api.bodies import Json
from lumabri.api.errors import ApiError
from lumabri.api.openai.requests import GenerationRequest
from lumabri.api.progress import ReplyProgress
from lumabri.engine.reply import Summary
from lumabri.engine.text.events import Event

Item = Event | Summary


@dataclass(frozen=True)
class Output:
    """A request's replies on their way. Reading them raises if one fails."""

    model: str
    fingerprint: str
    prompt_tokens: int
    choices: AsyncIterator[tuple[int, Item]]  # Each item comes with the index of its reply.
    progress: ReplyProgress | None = None

    @property
    def items(self) -> AsyncIterator[Item]:
        """For a request with one reply: its events, and last its summary."""
        return (item async for _, item in self.choices)


class Writer(ABC):
    """Puts one reply into the words of an API. It may wait long, so it keeps little of the body."""

    media_type = "text/event-stream"

    @abstractmethod
    async def whole(self, output: Output) -> Json: ...

    @abstractmethod
    def stream(self, output: Output) -> AsyncIterator[str]:
        """Whole frames. An error is left to the core, which then asks for `failure`."""

    def keep_alive(self) -> str:
        """What goes between two frames of a stream that is silent."""
        return ": keep-alive\n\n"

    @abstractmethod
    def failure(self, error: ApiError) -> str:
        """The last frames of a stream whose reply has failed."""


@dataclass(frozen=True)
class Translation:
    """A request in OpenAI's shape, whose `stream` says which of the writer's methods is called."""

    request: GenerationRequest
    writer: Writer


@dataclass(frozen=True)
class Conventions:
    """What must be known of an API before one of its routes is reached."""

    path_prefix: str  # A path belongs to the API with the longest prefix that matches.
    error_body: Callable[[ApiError], Json]
    key_header: str | None = None  # It may hold the key, in place of `Authorization: Bearer`.
    own_names: Mapping[str, str] = field(default_factory=dict)  # These are for a chat's fields.

    def refusal(self, error: ApiError) -> JSONResponse:
        """It names the field as the client sent it, and not as it was translated."""
        if error.param and (name := self.own_names.get(error.param)):
            message = str(error).replace(error.param, name, 1)
            error = ApiError(error.status, message, error.code, name)
        return JSONResponse(self.error_body(error), error.status)
