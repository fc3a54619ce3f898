"""What a member is asked once it has a swarm: whom it trusts, what it lends, and for what model."""

import os
import socket
from contextlib import suppress

import click

from lumabri.cli.guide.questions import ask, picked, say, show_menu
from lumabri.cli.shared.chat_options import ROLES
from lumabri.cli.shared.donation import DEFAULT_DONATE_GB
from lumabri.cli.shared.progress import show_progress
from lumabri.errors import BadInput, Unavailable
from lumabri.settings import Settings, is_machine_name, machine_name, typed_path
from lumabri.swarm.peers.directory import Directory
from lumabri.swarm.weights.versions import list_models
from lumabri.trust.ring import read_ring

_NONE = "none"
_ROLE_TEXTS = (
    "Just chat",
    "Chat, and lend disk to keep the model's files",
    "Chat, and run experts in spare RAM",
    "Chat, and lend both",
)
_MODELS_SHOWN = 20


def ask_pubkey(default: str | None) -> str:
    click.echo()
    say(
        "The operator's key proves that the weights are theirs. "
        "With none, the first key that the swarm shows is trusted from then on."
    )
    return ask("Operator's public key", default or _NONE, _pubkey)


def ask_role(default: str) -> str:
    show_menu(_ROLE_TEXTS)
    return ask("Role", str(ROLES.index(role_named(default)) + 1), role_named)


def ask_disk_gb(settings: Settings) -> str:
    return ask("Disk to lend, in GB", f"{settings.donate_gb or DEFAULT_DONATE_GB:g}", _size)


def ask_machine_name() -> str:
    host_name = socket.gethostname().partition(".")[0]
    click.echo()
    question = "This machine's name, which only its swarm sees"
    return ask(question, host_name if is_machine_name(host_name) else _NONE, _name)


def pick_model(settings: Settings) -> str | None:
    """`None` unless the operator offers several. Opening the model reports a swarm that is down."""
    names: list[str] = []
    with suppress(Unavailable), show_progress(), Directory(settings) as directory:
        names = [name for name in list_models(directory) if name not in directory.guest_names()]
    if len(names) < 2:
        return None

    def check(text: str) -> str:
        if text in names:
            return text
        if (index := picked(text, len(shown))) is None:
            raise BadInput("the swarm has no such model; give a number, or a whole name")
        return shown[index]

    show_menu(shown := names[:_MODELS_SHOWN])
    if len(names) > len(shown):
        click.echo(f"     and {len(names) - len(shown)} more, which `lumabri status` lists")
    return ask("Model", "1", check)


def role_named(text: str) -> str:
    for number, role in enumerate(ROLES, start=1):
        if text.lower() in (role, str(number)):
            return role
    raise BadInput(f"{text!r} is not a role; choose 1 to 4, or one of {', '.join(ROLES)}")


def _pubkey(text: str) -> str:
    if text.lower() == _NONE:
        return ""
    ring, path = read_ring(text), os.path.abspath(typed_path(text))  # noqa: PTH100
    return path if os.path.isfile(path) else ",".join(key.hex() for key in ring)  # noqa: PTH113


def _name(text: str) -> str:
    try:
        return "" if text.lower() == _NONE else machine_name(text)
    except ValueError as error:
        raise BadInput(f"that cannot be a name; {error}, or answer {_NONE}") from None


def _size(text: str) -> str:
    number = text.lower().removesuffix("gb").strip()
    with suppress(ValueError):
        if 0.001 <= float(number) <= 1e6:
            return number
    raise BadInput(f"{text!r} is not a size; write a number of gigabytes, such as 20")
