"""The routes under /api."""

from collections.abc import Iterable

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from lumabri.api.bodies import Json
from lumabri.api.core import Core
from lumabri.api.errors import ApiError
from lumabri.api.ollama.requests import (
    OllamaChat,
    OllamaGenerate,
    OllamaRequest,
    OllamaShow,
    served_name,
)
from lumabri.api.ollama.writer import OllamaWriter, error_body, timestamp
from lumabri.api.translation import Conventions, Translation

_SAMPLING = ("stop", "temperature", "top_k", "top_p", "min_p")
_OWN_NAMES = {
    **{name: f"options.{name}" for name in (*_SAMPLING, "presence_penalty", "frequency_penalty")},
    **dict.fromkeys(("thinking", "reasoning_effort"), "think"),
    "response_format": "format",
    "continue_final_message": "messages",
}

OLLAMA = Conventions("/api/", error_body, own_names=_OWN_NAMES)

# Clients choose features by this number, so it is a release of Ollama and not of Lumabri.
_OLLAMA_VERSION = "0.13.4"


class _Loaded(JSONResponse):
    """The answer to an empty request, which stands only if its model is served."""

    def __init__(self, asked: OllamaRequest) -> None:
        self.model = served_name(asked.model)
        super().__init__(OllamaWriter(asked).loaded(self.model))


def ollama_routes(core: Core) -> APIRouter:
    router = APIRouter(prefix="/api")

    async def answer(request: Request, kind: type[OllamaRequest]) -> Response:
        def translate(fields: Json) -> Translation | Response:
            asked = kind.of(fields)
            if asked.only_loads:
                return _Loaded(asked)
            return Translation(asked.to_openai(), OllamaWriter(asked))

        response = await core.respond(request, translate)
        if isinstance(response, _Loaded):
            await core.card(response.model)
        return response

    @router.post("/chat")
    async def chat(request: Request) -> Response:
        return await answer(request, OllamaChat)

    @router.post("/generate")
    async def generate(request: Request) -> Response:
        return await answer(request, OllamaGenerate)

    @router.get("/tags")
    async def list_models() -> Json:
        return _listing(await core.cards())

    @router.get("/ps")
    async def list_open_models() -> Json:
        return _listing(map(core.models.card, core.models.open_names))

    @router.post("/show")
    async def show_model(request: Request) -> Json:
        asked = await core.read(request, OllamaShow.of)
        card = await core.card(served_name(asked.model or asked.name))
        info = {
            "general.architecture": card["family"],
            "general.basename": card["id"],
            f"{card['family']}.context_length": card["context_length"],
        }
        return _describe(card) | {"model_info": info, "capabilities": card["capabilities"]}

    @router.get("/version")
    async def show_version() -> Json:
        return {"version": _OLLAMA_VERSION}

    @router.post("/embed")
    @router.post("/embeddings")
    async def embed() -> Response:
        raise ApiError(400, "embeddings are not supported; use another server for them")

    return router


def _listing(cards: Iterable[Json]) -> Json:
    return {"models": [{"name": c["id"], "model": c["id"], **_describe(c)} for c in cards]}


def _describe(card: Json) -> Json:
    family, quant = card["family"] or "", card["quant"] or ""  # It may never have been open.
    details = {"parent_model": "", "format": "lumabri", "family": family, "families": [family]}
    return {
        "modified_at": timestamp(card["created"]),
        "details": details | {"parameter_size": "", "quantization_level": quant},
    }
