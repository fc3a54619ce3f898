"""The routes under /v1/responses."""

from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import APIRouter, Depends, Request, Response

from lumabri.api.bodies import Json
from lumabri.api.core import Core
from lumabri.api.errors import ApiError
from lumabri.api.openai.requests import ChatRequest
from lumabri.api.responses.requests import ResponseRequest
from lumabri.api.responses.store import Access, ResponseStore, not_stored
from lumabri.api.responses.writer import ResponseWriter
from lumabri.api.shapes import unsupported
from lumabri.api.translation import Conventions, Translation

_OWN_NAMES = {
    "messages": "input",
    "reasoning_effort": "reasoning.effort",
    "response_format": "text.format",
}

RESPONSES = Conventions("/v1/responses", ApiError.body, own_names=_OWN_NAMES)


def responses_routes(core: Core) -> APIRouter:
    router, store = APIRouter(prefix="/v1/responses"), ResponseStore()

    async def open_access(request: Request) -> AsyncIterator[Access]:
        """FastAPI leaves this once the response has been sent, however that ended."""
        with store.access(request.user) as access:
            yield access

    @router.post("")
    async def create(request: Request, access: Annotated[Access, Depends(open_access)]) -> Response:
        def translate(fields: Json) -> Translation:
            asked = ResponseRequest.of(fields)
            history = asked.history(access)
            return Translation(asked.to_chat(history), ResponseWriter(asked, history, access))

        return await core.respond(request, translate)

    @router.post("/input_tokens")
    async def count(request: Request, access: Annotated[Access, Depends(open_access)]) -> Json:
        def translate(fields: Json) -> ChatRequest:
            asked = ResponseRequest.of(fields)
            return asked.to_chat(asked.history(access))

        tokens = await core.count_tokens(request, translate)
        return {"object": "response.input_tokens", "input_tokens": tokens}

    @router.get("/{response_id}")
    async def retrieve(request: Request, response_id: str) -> Response:
        if request.query_params.get("stream") == "true":
            raise unsupported("stream", "streaming a stored response", "leave it out")
        if not (stored := store.get(request.user, response_id)):
            raise not_stored(response_id, 404)
        return Response(stored.body, media_type="application/json")

    @router.delete("/{response_id}")
    async def delete(request: Request, response_id: str) -> Json:
        if not store.delete(request.user, response_id):
            raise not_stored(response_id, 404)
        return {"id": response_id, "object": "response.deleted", "deleted": True}

    return router
