"""The routes: OpenAI's, the swarm's state, and the page."""

import asyncio
import base64
import hashlib
import logging
import re
from dataclasses import asdict
from importlib.resources import files

from fastapi import FastAPI, Request, Response
from fastapi.responses import HTMLResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from lumabri.api.bodies import DiscardUnread, Json
from lumabri.api.core import Core
from lumabri.api.dialects import all_routes, dialect_of
from lumabri.api.errors import ApiError
from lumabri.api.guard import AccessGuard
from lumabri.api.keys import Keys
from lumabri.errors import BadInput, LumabriError

log = logging.getLogger(__name__)

_OTHER_KINDS_OF_MODEL = re.compile(r"/v1/(embeddings|images|audio|videos|moderations)\b")


def create_app(core: Core, keys: Keys) -> FastAPI:
    app = FastAPI(openapi_url=None)  # its own pages would load scripts from other hosts
    app.add_middleware(AccessGuard, keys=keys)
    app.add_middleware(DiscardUnread)
    for kind in (LumabriError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _error_response)

    model = core.model
    page = files("lumabri.api").joinpath("page.html").read_text(encoding="utf-8")

    for router in all_routes(core):
        app.include_router(router)

    @app.get("/swarm")
    async def show_swarm() -> Json:
        return {
            "model": await core.card(""),
            "system_fingerprint": core.fingerprint,
            "requests": core.request_count,
            "memory": core.budget.describe(),
            "counts": asdict(model.tally.read()),
            "swarm": model.swarm and asdict(await asyncio.to_thread(model.swarm.view)),
        }

    @app.get("/")
    async def show_page() -> Response:
        return HTMLResponse(page, headers={"Content-Security-Policy": _policy(page)})

    return app


def _policy(page: str) -> str:
    """The page may run its own script and style and talk to us. Nobody may frame it."""
    rules = ["default-src 'none'", "connect-src 'self'", "img-src data:", "frame-ancestors 'none'"]
    for tag, body in re.findall(r"<(script|style)>(.*?)</\1>", page, re.DOTALL):
        digest = base64.b64encode(hashlib.sha256(body.encode()).digest()).decode()
        rules.append(f"{tag}-src 'sha256-{digest}'")
    return "; ".join(rules)


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        message = f"{request.method} {request.url.path:.100} is not served; "
        kind = _OTHER_KINDS_OF_MODEL.match(request.url.path)
        remedy = f"models here write only text, so get {kind[1]} elsewhere" if kind else None
        error = ApiError(error.status_code, message + (remedy or "see docs/api.md"))
    if isinstance(error, LumabriError) and not isinstance(error, ApiError | BadInput):
        log.warning("a reply failed: %s", error)
    return dialect_of(request.scope["path"]).refusal(ApiError.of(error))
