"""The question that a chat asks before strangers in an open swarm may compute for it."""

import sys
from contextlib import suppress
from dataclasses import replace

import click

from lumabri.errors import Unavailable
from lumabri.settings import Settings
from lumabri.swarm.peers.directory import Directory
from lumabri.swarm.peers.standing import Standing, Standings
from lumabri.swarm.weights.versions import Trust
from lumabri.trust.keys import ANYONE

_EXPLANATION = """\
{count} peer(s) that nobody vouches for offer to compute in this swarm.
They could read your conversation. Their results would all be checked.
To agree without being asked, set LUMABRI_TRUSTED_PEERS=anyone."""


def ask_about_strangers(settings: Settings) -> Settings:
    """The settings for this chat, with the user's answer. Only a person at a terminal is asked."""
    is_attended = sys.stdin.isatty() and sys.stdout.isatty() and sys.stderr.isatty()
    if not is_attended or not settings.tracker or settings.trusted_peers is not None:
        return settings
    if count := _count_strangers(settings):
        click.echo(_EXPLANATION.format(count=count), err=True)
        if click.confirm("Let them compute for this chat?", default=False, err=True):
            return replace(settings, trusted_peers=ANYONE)
    return settings


def _count_strangers(settings: Settings) -> int:
    """There are none while the swarm is down: opening the model says so, or works offline."""
    with suppress(Unavailable), Directory(settings) as directory:
        if directory.settings.token and settings.encrypt:
            return 0  # A private swarm has members, and whoever is not one gets nothing.
        directory.refresh(settings.model or "")
        version = Trust(directory, settings).choose(settings.model)
        standings = Standings(directory, version)
        executors = (peer for peer in directory.peers(version.name) if peer.experts)
        return sum(standings.of(peer) is Standing.STRANGER for peer in executors)
    return 0
