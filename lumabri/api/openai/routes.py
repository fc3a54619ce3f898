"""The routes under /v1."""

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse

from lumabri.api.bodies import Json
from lumabri.api.core import Core, Translation
from lumabri.api.openai.requests import ChatRequest, CompletionRequest, GenerationRequest
from lumabri.api.openai.responses import ChatWriter, CompletionWriter, Writer


def openai_routes(core: Core, card: Json) -> APIRouter:
    router = APIRouter(prefix="/v1")

    async def answer(
        request: Request, kind: type[GenerationRequest], writer_kind: type[Writer]
    ) -> Response:
        def translate(fields: Json) -> Translation[Writer]:
            asked = kind.of(fields)
            core.check_name(asked.model)
            options = asked.options()
            prompt = asked.write_prompt(core.model, core.budget.longest(options["logprobs"]))
            writer = writer_kind(asked.style(), core.model.name, core.fingerprint)
            return Translation(prompt, options, writer)

        writer, items = await core.answer(request, translate)
        if writer.style.stream:
            headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
            return StreamingResponse(writer.stream(items), 200, headers, "text/event-stream")
        return JSONResponse(await writer.whole(items))

    @router.post("/chat/completions")
    async def chat(request: Request) -> Response:
        return await answer(request, ChatRequest, ChatWriter)

    @router.post("/completions")
    async def complete(request: Request) -> Response:
        return await answer(request, CompletionRequest, CompletionWriter)

    @router.get("/models")
    async def list_models() -> Json:
        return {"object": "list", "data": [card]}

    @router.get("/models/{name:path}")
    async def show_model(name: str) -> Json:
        core.check_name(name)
        return card

    return router
