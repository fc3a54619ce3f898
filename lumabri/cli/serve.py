"""`lumabri serve`: an origin, a donor, a publisher, or a tracker alone."""

import logging
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import click

from lumabri.cli.shared.announcer import Announcer
from lumabri.cli.shared.holding import holding_options, upload_option
from lumabri.cli.shared.options import (
    device_option,
    listen_option,
    metrics_option,
    pubkey_option,
    quant_option,
)
from lumabri.cli.shared.own_swarm import keep_token, note_swarm
from lumabri.cli.shared.progress import show_progress
from lumabri.cli.shared.service import (
    export_metrics,
    start_log,
    stop_on_signals,
)
from lumabri.engine.run.device import check_device
from lumabri.errors import BadInput
from lumabri.machine import allow_many_connections
from lumabri.peer.compute.budget import HoldOptions
from lumabri.peer.node import Node
from lumabri.peer.tasks import Donating, Publishing
from lumabri.peer.vouching import RosterSigner
from lumabri.rpc.address import DEFAULT_PORT, Address, Scope, own_host, resolve, scope
from lumabri.rpc.credentials import accept_invitations
from lumabri.rpc.server import EVERY_INTERFACE
from lumabri.settings import Settings

_FILE = click.Path(path_type=Path)
_LAST_PORT = 65533  # leaves room for the two after it
_CHECK_S = 0.5

log = logging.getLogger(__name__)


@click.command()
@click.option(
    "--model", metavar="DIR|GGUF|HUB_ID", help="What to serve; with --donate, where to store."
)
@click.option("--model-name", metavar="NAME", help="The model's name in the swarm.")
@quant_option
@click.option("--as-files", is_flag=True, help="Serve a checkpoint as it is, without packing.")
@click.option("--key", type=_FILE, multiple=True, help="Sign with this secret key; repeatable.")
@click.option("--signature", type=_FILE, multiple=True, help="From `lumabri sign`; repeatable.")
@pubkey_option
@click.option("--no-exec", is_flag=True, help="Serve the model's bytes, and run no expert.")
@click.option("--tracker-only", is_flag=True, help="Run a tracker and its relay, with no model.")
@click.option("--open", "is_open", is_flag=True, help="Let anyone join.  [default: by invitation]")
@click.option("--join", metavar="TRACKERS", help="Addresses or invitations, or @FILE of them.")
@click.option(
    "--donate", type=click.FloatRange(1e-9, 1e9), metavar="GB", help="Lend this much disk."
)
@holding_options
@upload_option
@device_option
@click.option(
    "--port",
    type=click.IntRange(0, _LAST_PORT),
    metavar="P",
    help="The tracker takes P, bytes P+1 and experts P+2; 0 takes free ports.  "
    f"[default: {DEFAULT_PORT}, or 0 with --join]",
)
@listen_option
@click.option("--advertise", metavar="HOST[:P]", help="This machine, as others reach it.")
@metrics_option
def command(
    is_open: bool,
    join: str | None,
    pubkey: str | None,
    port: int | None,
    listen: str | None,
    advertise: str | None,
    metrics: str | None,
    device: str | None,
    upload_mbit: float | None,
    **flags: Any,
) -> None:
    """Serve a model to a swarm, or lend it disk and compute.

    \b
      --model DIR                   an origin: tracker, bytes and experts
      --join TRACKER --hold auto    a compute donor
      --join TRACKER --donate 50    a disk donor
      --join TRACKER --model DIR    a publisher on another's tracker
      --tracker-only                a tracker
    """
    stop_on_signals()
    start_log()
    allow_many_connections()
    settings = Settings.load(
        tracker=join or None, pubkey=pubkey, device=device, listen=listen, upload_mbit=upload_mbit
    )
    task = _task(settings, joins=join is not None, **flags)
    if task and task.holding is not None:
        check_device(settings, task.quant)
    elif device == "cuda":
        raise BadInput("this server runs no expert; leave out --device, or give a donor --hold")
    if hosts_tracker := join is None and not isinstance(task, Donating):
        settings = _as_host(settings, is_open)
    elif is_open:
        raise BadInput("a swarm is opened by the server that runs its tracker; leave out --open")
    elif isinstance(task, Donating):
        settings = accept_invitations(settings)
    else:  # a publisher signs with its own key, whoever's the invitation names
        settings = replace(accept_invitations(settings), pubkey=settings.pubkey)
    if not settings.encrypt:
        log.warning("LUMABRI_ENCRYPT=0: traffic is in clear, and no peer's key is checked")
    port = (DEFAULT_PORT if hosts_tracker else 0) if port is None else port
    listen = _interface(settings.listen) if settings.listen else EVERY_INTERFACE
    outside = Address.parse(advertise, port) if advertise else None

    with ExitStack() as stack:
        weights = stack.enter_context(ExitStack())  # closed last, once nothing reads them
        node = Node(
            settings,
            task.services if task else (),
            listen=listen,
            port=port,
            advertise=outside and _numeric(outside, port),
            host_tracker=hosts_tracker,
        )
        stack.enter_context(node)
        note_swarm(settings if isinstance(task, Donating) else replace(settings, tracker=None))
        facts = {"metrics": str(export_metrics(metrics))} if metrics else {}
        signer = None
        if isinstance(task, Publishing):
            signer = RosterSigner(settings, task.operator_keys(settings))
            node.offer_roster(signer.current())
        with show_progress() as progress:
            roles = task.roles(node, settings, progress, weights) if task else []
            node.serve(roles)
        announcer = Announcer(settings, node, roles, own_host(listen), outside)
        announcer.invite()
        announcer.ready(facts)
        try:
            while True:
                time.sleep(_CHECK_S)
                node.check()
                if signer:
                    node.offer_roster(signer.current())
                announcer.invite()
        finally:
            log.info("stopping")


def _as_host(settings: Settings, is_open: bool) -> Settings:
    """The settings of a server that starts a swarm, whichever other one its user chats with."""
    if is_open and settings.token:
        raise BadInput("an open swarm has no token; leave out --open, or unset LUMABRI_TOKEN")
    return replace(settings, tracker=None, token=None if is_open else keep_token(settings))


def _task(
    settings: Settings,
    *,
    joins: bool,
    model: str | None,
    model_name: str | None,
    quant: str | None,
    as_files: bool,
    key: tuple[Path, ...],
    signature: tuple[Path, ...],
    no_exec: bool,
    tracker_only: bool,
    donate: float | None,
    holding: HoldOptions,
) -> Publishing | Donating | None:
    signs = bool(key or signature or as_files)
    if tracker_only:
        if joins or model or model_name or quant or signs or donate or holding:
            raise BadInput("--tracker-only serves no model and joins nothing; leave the rest out")
        return None
    if no_exec and holding:
        raise BadInput("--no-exec runs no expert; leave out either it or the flags that hold some")
    if donate or (holding and (joins or not model)):
        if not settings.tracker:
            raise BadInput("a donor needs a swarm; give its address or invitation with --join")
        if signs:
            raise BadInput("a donor signs nothing; leave out --key, --signature and --as-files")
        quota_bytes = round((donate or 0) * 1e9)
        return Donating(model_name or settings.model, model, quant, quota_bytes, holding or None)
    if not model:
        raise BadInput(
            "there is nothing to serve; give --model DIR, --tracker-only, "
            "or --join with --hold auto or --donate GB"
        )
    return Publishing(
        model, model_name, quant, as_files, key, signature, None if no_exec else holding
    )


def _interface(listen: str) -> str:
    if (address := Address.parse(listen, default_port=0)).port:
        raise BadInput(
            f"--listen takes no port; write --listen {address.host} --port {address.port}"
        )
    return resolve(address.host)[0]


def _numeric(advertise: Address, port: int) -> Address:
    """Peers dial only IP addresses, so a name is resolved here, by its owner."""
    if advertise.port != port and not (port and advertise.port <= _LAST_PORT):
        raise BadInput(f"--advertise with a port needs --port, and both at most {_LAST_PORT}")
    # Debian maps a machine's own name to 127.0.1.1, so the widest address is the one meant.
    ip = max(resolve(advertise.host), key=lambda ip: (scope(ip), "." in ip))
    if scope(ip) is Scope.NOWHERE:
        raise BadInput(f"nobody may dial {ip}; give --advertise an address that others can reach")
    return Address(ip, advertise.port)
