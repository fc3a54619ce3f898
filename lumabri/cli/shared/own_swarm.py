"""The swarm that this machine serves. Its server leaves the invitation for the other verbs."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from lumabri.disk import disk_errors, write_whole
from lumabri.rpc.invitation import Invitation, refuse_token
from lumabri.settings import Settings


def invitation_path(settings: Settings) -> Path:
    return settings.home / "invitation"


def save_invitations(settings: Settings, invitations: Sequence[Invitation]) -> str:
    """Keep a server's invitation for `lumabri invite`, and return what a log may say of it."""
    line = ",".join(invitation.line() for invitation in invitations)
    with disk_errors(path := invitation_path(settings)):
        write_whole(path, f"{line}\n".encode(), mode=0o600)
    if any(invitation.token for invitation in invitations):
        return f"it holds the token, so it is only in {path}; `lumabri invite` prints it"
    return line


def swarm_settings(tracker: str | None, **flags: Any) -> Settings:
    """The settings for an operator's tools, which fall back on the swarm that is served here."""
    settings = Settings.load(tracker=refuse_token(tracker), **flags)
    if not settings.tracker and invitation_path(settings).exists():
        return replace(settings, tracker=f"@{invitation_path(settings)}")
    return settings
