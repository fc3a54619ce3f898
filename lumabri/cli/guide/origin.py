"""Making a swarm on this machine, and running its origin beside the chat."""

import os
import shlex
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace

import click
from rich.console import Console
from rich.filesize import decimal

from lumabri import kernels
from lumabri.cli.guide.catalogue import Candidate, candidates, missing_ram_bytes
from lumabri.cli.guide.questions import ask, picked, say, show_menu
from lumabri.cli.guide.swarms import own_tracker
from lumabri.cli.shared.children import ServerProcess
from lumabri.cli.shared.own_swarm import token_path
from lumabri.cli.shared.progress import show_progress
from lumabri.disk import disk_errors, locked
from lumabri.engine.packing import ensure_pack
from lumabri.engine.packing.stored import stored_packs
from lumabri.engine.packing.writer import free_bytes
from lumabri.errors import BadInput, LumabriError, Unavailable
from lumabri.machine import spare_ram_bytes
from lumabri.peer.files.model_flag import default_name
from lumabri.rpc.address import DEFAULT_PORT
from lumabri.rpc.credentials import own_invitations
from lumabri.settings import Settings, typed_path
from lumabri.trust.vouched import Vouched

_PORTS = range(DEFAULT_PORT, DEFAULT_PORT + 100, 10)


def refuse_anothers_token(settings: Settings) -> None:
    """An origin takes the token of the settings, and each swarm's members could join the other."""
    is_saved = settings.token and not os.environ.get("LUMABRI_TOKEN", "").strip()
    is_own = settings.token in (each.token for each in own_invitations(settings))
    if is_saved and not is_own and settings.tracker not in (None, own_tracker(settings)):
        raise BadInput(
            f"{settings.home / 'config'} has the token of another swarm, which this one would "
            "share; remove that line, or give this swarm its own LUMABRI_HOME"
        )


def ask_model(settings: Settings) -> Candidate:
    """Pack the model too, so that one which cannot be used is asked for again."""
    ram_bytes, disk_bytes = spare_ram_bytes(settings), free_bytes(settings.home)
    offered = candidates(stored_packs(settings.home), ram_bytes, disk_bytes)
    click.echo()
    say(f"This machine can spare {decimal(ram_bytes)} of RAM, and has {decimal(disk_bytes)} free.")
    if any(missing_ram_bytes(candidate, ram_bytes) for candidate in offered):
        say("What the swarm's RAM cannot hold is read from this machine's disk, slowly.")
    say("Of the published models, only Granite has been tested with its real weights.")
    width = max((len(candidate.name) for candidate in offered), default=0)
    show_menu([_describe(candidate, width, ram_bytes) for candidate in offered])

    def packed(text: str) -> Candidate:
        index = None if typed_path(text).exists() else picked(text, len(offered))
        candidate = _typed(text) if index is None else offered[index]
        try:
            with show_progress() as progress:
                ensure_pack(candidate.source, candidate.quant, settings.home, progress)
        except LumabriError as error:
            raise BadInput(str(error)) from None
        return candidate

    kernels.configure(settings.isa, settings.threads)
    return ask("Model (a number, a folder or a hub id)", "1" if offered else None, packed)


def ask_whether_members_stay(settings: Settings) -> bool:
    """A home has one token, so a new swarm would take over the last one's members unseen."""
    if settings.token or not token_path(settings).exists():
        return True
    click.echo()
    say(
        "This machine has served a swarm before. Whoever was invited to that one is a member of "
        "this one too. If you answer no, every machine must join again."
    )
    return click.confirm("Keep the earlier members?", True)


def shut_out_members(settings: Settings) -> None:
    """The origin makes another token as it starts."""
    with disk_errors(settings.home), locked(settings.home):
        token_path(settings).unlink(missing_ok=True)
        Vouched().save(settings.home)


def ask_whether_all_are_own(settings: Settings) -> bool:
    click.echo()
    say(
        "All the work of other people's machines is checked, which takes time. "
        "That of your own need only be sampled."
    )
    was_so = Vouched.load(settings.home).all_members
    return click.confirm("Will every machine in this swarm be your own?", was_so)


def vouch(settings: Settings, for_all_members: bool) -> None:
    """As `lumabri vouch --all` does. Peers that were vouched for by key stay so."""
    with disk_errors(settings.home), locked(settings.home):
        replace(Vouched.load(settings.home), all_members=for_all_members).save(settings.home)


def flags_for(candidate: Candidate, settings: Settings) -> str:
    """What `lumabri serve` takes to be this swarm's origin."""
    quant = ["--quant", candidate.quant] if candidate.quant else []
    flags = ["--model", candidate.source, *quant, "--model-name", candidate.name]
    return shlex.join([*flags, "--port", str(_port(settings))])


@contextmanager
def running_origin(settings: Settings) -> Iterator[None]:
    try:
        flags = shlex.split(settings.origin_flags or "")
    except ValueError:
        raise BadInput(f"origin_flags has an open quote; mend {settings.home / 'config'}") from None
    # The config file may still have the key of a swarm that this machine is leaving.
    flags = [f"--pubkey={settings.pubkey or ''}", *flags]
    environment = os.environ | {"LUMABRI_MACHINE_NAME": settings.machine_name or ""}
    with ServerProcess("the origin", flags, environment, settings.home / "origin.log") as origin:
        with Console(stderr=True).status("Starting the swarm", spinner_style="cyan"):
            origin.wait_until_ready()
        origin.warn_if_it_fails()
        yield


def _describe(candidate: Candidate, width: int, ram_bytes: int) -> str:
    missing_bytes = int(missing_ram_bytes(candidate, ram_bytes))
    fit = f"wants {decimal(missing_bytes)} more RAM" if missing_bytes else "fits"
    size = decimal(int(candidate.pack_bytes))
    stored = ", on this disk" * candidate.is_stored
    return f"{candidate.name:<{width}}  {candidate.quant or '':<3}  {size:>8}  {fit}{stored}"


def _typed(text: str) -> Candidate:
    """A folder is remembered by its whole path. A file manager drops one in with quotes."""
    text = text.strip("'\"")
    if not text:
        raise BadInput("no model is named; give a number, a folder or a hub id")
    source = str(typed_path(text).absolute()) if typed_path(text).exists() else text
    return Candidate(source, None, default_name(source))


def _port(settings: Settings) -> int:
    """Members remember the port, so a swarm that was served here before keeps its own."""
    for invitation in own_invitations(settings):
        if not invitation.origin_key:
            return invitation.address.port
    for port in _PORTS:
        with suppress(OSError), ExitStack() as stack:
            for offset in range(3):
                stack.enter_context(socket.create_server((settings.listen or "", port + offset)))
            return port
    raise Unavailable(f"no ports are free from {DEFAULT_PORT}; run `lumabri serve` with a --port")
