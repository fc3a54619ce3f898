"""The routes: each API's, the state of the server and its swarm, and the page."""

import asyncio
import logging
import re
from collections.abc import Collection
from dataclasses import asdict

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, Gauge, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp

from lumabri.api.apis import all_routes, conventions_of
from lumabri.api.bodies import DiscardUnread, Json
from lumabri.api.core import Core
from lumabri.api.errors import ApiError
from lumabri.api.guard import AccessGuard
from lumabri.api.keys import Keys
from lumabri.api.page import page_routes
from lumabri.api.records import RecordRequests
from lumabri.errors import BadInput, LumabriError
from lumabri.swarm.metrics import ViewMetrics
from lumabri.telemetry import Counts

log = logging.getLogger(__name__)

_OTHER_KINDS_OF_MODEL = re.compile(r"/v1/(embeddings|images|audio|videos|moderations)\b")

_ACTIVE = Gauge("lumabri_api_active_requests", "Requests that are running or waiting")
_WAITING = Gauge("lumabri_api_waiting_requests", "Requests that wait for memory")
_BUDGET = Gauge("lumabri_api_budget_bytes", "The memory that conversations may take")
_TAKEN = Gauge("lumabri_api_taken_bytes", "The memory that they take, or are promised")
_OPEN = Gauge("lumabri_api_open_models", "Models that are open")


def create_app(core: Core, keys: Keys, origins: Collection[str]) -> ASGIApp:
    app = FastAPI(openapi_url=None)  # its own pages would load scripts from other hosts
    app.add_middleware(AccessGuard, keys=keys, origins=origins)
    app.add_middleware(DiscardUnread)
    for kind in (LumabriError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _error_response)

    for router in (*all_routes(core), page_routes()):
        app.include_router(router)

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def show_health() -> Json:
        return {"status": "ok"}

    @app.get("/metrics")
    async def show_metrics() -> Response:
        memory = core.budget.describe()
        _ACTIVE.set(core.request_count)
        _WAITING.set(memory["waiting"])
        _BUDGET.set(memory["budget_bytes"])
        _TAKEN.set(memory["taken_bytes"])
        _OPEN.set(len(core.models.open_names))
        views = await asyncio.to_thread(core.models.swarm_views)
        text = generate_latest() + generate_latest(ViewMetrics(views))
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    @app.get("/swarm")
    async def show_swarm(model: str = "") -> Json:
        return await _describe_swarm(core, model)

    # These go around the whole app, so that they see its answer to a bug too.
    with_origins = CORSMiddleware(app, origins, ["*"], ["*"], allow_private_network=True)
    return RecordRequests(with_origins)


async def _describe_swarm(core: Core, name: str) -> Json:
    """As one model sees it. Looking opens none."""
    models = core.models
    name = models.match(name) or await asyncio.to_thread(models.resolve, name or models.names[0])
    with models.use_if_open(name, is_request=False) as opened:
        swarm = opened.model.swarm if opened else None
        return {
            "model": models.card(name),
            "is_default": name == models.match(""),
            "models": models.names,
            "open": models.open_names,
            "system_fingerprint": opened and opened.fingerprint,
            "requests": core.request_count,
            "memory": core.budget.describe(),
            "counts": asdict(opened.model.tally.read() if opened else Counts()),
            "swarm": swarm and asdict(await asyncio.to_thread(swarm.view)),
        }


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        message = f"{request.method} {request.url.path:.100} is not served; "
        kind = _OTHER_KINDS_OF_MODEL.match(request.url.path)
        remedy = f"models here write only text, so get {kind[1]} elsewhere" if kind else None
        error = ApiError(error.status_code, message + (remedy or "see docs/api.md"))
    if isinstance(error, LumabriError) and not isinstance(error, ApiError | BadInput):
        log.warning("a reply failed: %s", error)
    return conventions_of(request.scope["path"]).refusal(ApiError.of(error))
