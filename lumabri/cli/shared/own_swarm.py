"""The swarm that this machine serves or lends to: its token, and the settings of its tools."""

import secrets
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from lumabri.disk import disk_errors, locked, make_private, write_whole
from lumabri.errors import BadInput
from lumabri.rpc.credentials import invitation_path
from lumabri.rpc.invitation import parse_trackers
from lumabri.settings import Settings, read_lines

_TOKEN_BYTES = 16
_HEADER = "# This swarm's secret (format 1). Delete the file and restart to make another.\n"
_JOINED_HEADER = "# The swarm that a donor in this home last joined (format 1).\n"


def token_path(settings: Settings) -> Path:
    return settings.home / "token"


def keep_token(settings: Settings) -> str:
    """The token of the private swarm that this home serves, made at its first start.

    One that the settings give replaces it for good, so that a later start without the variable
    does not let in those whom the change had shut out.
    """
    path = token_path(settings)
    make_private(settings.home)
    with disk_errors(path), locked(settings.home):
        if path.exists() and not settings.token:
            lines = read_lines(path)
            if len(lines) != 1:
                raise BadInput(f"{path} must hold one token; restore it, or delete it for another")
            return unquote(lines[0][1], errors="surrogateescape")
        token = settings.token or secrets.token_hex(_TOKEN_BYTES)
        line = quote(token, safe="", errors="surrogateescape")
        write_whole(path, f"{_HEADER}{line}\n".encode(), mode=0o600)
        return token


def note_swarm(settings: Settings) -> None:
    """Tell this home's tools which swarm its donor lends to. With no tracker, it has no donor."""
    with disk_errors(path := _joined_path(settings)):
        if not settings.tracker:
            path.unlink(missing_ok=True)
            return
        trackers = (
            replace(each, token=settings.token) for each in parse_trackers(settings.tracker)
        )
        lines = "".join(f"{tracker.line()}\n" for tracker in trackers)
        write_whole(path, f"{_JOINED_HEADER}{lines}".encode(), mode=0o600)


def swarm_settings(tracker: str | None, **flags: Any) -> Settings:
    """The settings for an operator's tools, which fall back on the swarm that is served here."""
    settings = Settings.load(tracker=tracker, **flags)
    for path in (_joined_path(settings), invitation_path(settings)):
        if not settings.tracker and path.exists():
            return replace(settings, tracker=f"@{path}")
    return settings


def _joined_path(settings: Settings) -> Path:
    return settings.home / "joined"
