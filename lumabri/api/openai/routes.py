"""OpenAI's routes for chat, completions and models."""

from fastapi import APIRouter, Request, Response

from lumabri.api.bodies import Json
from lumabri.api.core import Core
from lumabri.api.errors import ApiError
from lumabri.api.openai.requests import ChatRequest, CompletionRequest
from lumabri.api.openai.writer import ChatWriter, CompletionWriter
from lumabri.api.translation import Conventions, Translation

OPENAI = Conventions("", ApiError.body)


def openai_routes(core: Core) -> APIRouter:
    router = APIRouter(prefix="/v1")

    @router.post("/chat/completions")
    async def chat(request: Request) -> Response:
        return await core.respond(request, _translate_chat)

    @router.post("/completions")
    async def complete(request: Request) -> Response:
        return await core.respond(request, _translate_completion)

    @router.get("/models")
    async def list_models() -> Json:
        return {"object": "list", "data": await core.cards()}

    @router.get("/models/{name:path}")
    async def show_model(name: str) -> Json:
        return await core.card(name)

    return router


def _translate_chat(fields: Json) -> Translation:
    asked = ChatRequest.of(fields)
    return Translation(asked, ChatWriter(asked.style()))


def _translate_completion(fields: Json) -> Translation:
    asked = CompletionRequest.of(fields)
    return Translation(asked, CompletionWriter(asked.style()))
