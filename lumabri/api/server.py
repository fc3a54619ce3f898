"""The HTTP server around the routes."""

import asyncio
import socket
import time
from collections.abc import Collection

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from lumabri.api.app import create_app
from lumabri.api.core import Core
from lumabri.api.guard import is_loopback
from lumabri.api.keys import Keys
from lumabri.errors import BadInput
from lumabri.limits import MAX_CLIENT_SILENCE_S, MAX_HTTP_CONNECTIONS
from lumabri.machine import allow_many_connections, drop_stalled_clients


def listen(host: str, port: int, keys: Keys) -> socket.socket:
    """Take the port. This comes first, so that a mistake shows before a long download."""
    if not keys and not is_loopback(host):
        raise BadInput(f"other machines could reach {host}; set an API key in LUMABRI_API_KEY")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except (OSError, TypeError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (")[0].lower()
        raise BadInput(
            f"cannot listen on {host}, port {port}: {cause}; choose another --port or --listen"
        ) from None
    drop_stalled_clients(listener, MAX_CLIENT_SILENCE_S)
    return listener


class _Connection(H11Protocol):
    """Past the limit, it displaces the most silent of those that have no whole request.

    With uvicorn's own limit, idle connections would lock everybody else out.
    """

    heard_at = 0.0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.heard_at = time.monotonic()
        if len(self.connections) > MAX_HTTP_CONNECTIONS:
            idle = (c for c in self.connections if isinstance(c, _Connection) and c.is_idle)
            stalest = min(idle, key=lambda connection: connection.heard_at)
            self.connections.discard(stalest)
            stalest.transport.abort()

    def data_received(self, data: bytes) -> None:
        self.heard_at = time.monotonic()
        super().data_received(data)

    @property
    def is_idle(self) -> bool:
        return self.cycle is None or self.cycle.response_complete or self.cycle.more_body


class HttpServer(uvicorn.Server):
    def __init__(self, core: Core, keys: Keys, origins: Collection[str]) -> None:
        allow_many_connections()
        self._core = core
        config = uvicorn.Config(
            create_app(core, keys, origins),
            http=_Connection,
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            timeout_graceful_shutdown=5,
        )
        super().__init__(config)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # Otherwise uvicorn would wait for every reply, and for every stalled upload.
        self._core.stop()
        for connection in self.server_state.connections:
            if isinstance(connection, _Connection) and connection.is_idle:
                connection.transport.close()
        await super().shutdown(sockets)
