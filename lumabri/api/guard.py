"""Who may use the API. Without a key, that is programs on this machine, and listed web sites."""

import ipaddress
import re
from collections.abc import Collection

from fastapi.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from lumabri.api.apis import conventions_of
from lumabri.api.errors import ApiError
from lumabri.api.keys import Keys
from lumabri.api.page import is_page


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def identify(path: str, headers: Headers, keys: Keys, origins: Collection[str]) -> str:
    """The user who makes this request, or an `ApiError`. Without keys, all are one user."""
    host = headers.get("host", "").lower()
    # A site can point its own name at 127.0.0.1, and so count as the same origin.
    if not keys and not is_loopback(re.sub(r":\d+$", "", host).strip("[]")):
        raise ApiError(403, "this host name is not served; use localhost, or set an API key")
    if is_page(path):  # The page holds no secret, may be linked to, and asks for the key itself.
        return ""
    origin = headers.get("origin")
    foreign = origin is not None and origin.lower() not in (f"http://{host}", f"https://{host}")
    is_foreign = foreign or headers.get("sec-fetch-site") in ("cross-site", "same-site")
    if is_foreign and origin not in origins:
        message = "this web origin may not use the API; list it in LUMABRI_API_ORIGINS"
        raise ApiError(403, message)
    if not keys or path == "/health":
        return ""
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    offers = [bearer] if scheme.lower() == "bearer" else []
    if key_header := conventions_of(path).key_header:
        offers += headers.getlist(key_header)[:1]
    user = next(filter(None, (keys.user(offer.encode("latin-1")) for offer in offers)), None)
    if user is None:
        message = "the API key is missing or wrong; send it as Authorization: Bearer KEY"
        raise ApiError(401, message, "invalid_api_key")
    return user


class AccessGuard:
    """Middleware that sets `request.user`, or refuses before a byte of the body is read."""

    def __init__(self, app: ASGIApp, keys: Keys, origins: Collection[str]) -> None:
        self._app, self._keys, self._origins = app, keys, origins

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        try:
            scope["user"] = identify(scope["path"], Headers(scope=scope), self._keys, self._origins)
        except ApiError as error:
            app = conventions_of(scope["path"]).refusal(error)
        await app(scope, receive, send)
