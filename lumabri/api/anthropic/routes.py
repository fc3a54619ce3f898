"""The routes under /v1/messages."""

from fastapi import APIRouter, Request, Response

from lumabri.api.anthropic.requests import MessageRequest
from lumabri.api.anthropic.writer import MessageWriter, error_body
from lumabri.api.bodies import Json
from lumabri.api.core import Core
from lumabri.api.errors import ApiError
from lumabri.api.translation import Conventions, Translation

_OWN_NAMES = {
    "stop": "stop_sequences",
    "response_format": "output_config.format",
    "continue_final_message": "messages",
}

ANTHROPIC = Conventions("/v1/messages", error_body, "x-api-key", _OWN_NAMES)
MODELS = Conventions("/v1/models", ApiError.body, "x-api-key")  # Anthropic's clients list them too.


def anthropic_routes(core: Core) -> APIRouter:
    router = APIRouter(prefix="/v1/messages")

    @router.post("")
    async def create(request: Request) -> Response:
        return await core.respond(request, _translate)

    @router.post("/count_tokens")
    async def count_tokens(request: Request) -> Json:
        count = await core.count_tokens(request, lambda fields: MessageRequest.of(fields).to_chat())
        return {"input_tokens": count}

    return router


def _translate(fields: Json) -> Translation:
    asked = MessageRequest.of(fields)
    return Translation(asked.to_chat(), MessageWriter(asked))
