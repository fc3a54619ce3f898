"""`lumabri` alone: a few questions, whose answers are remembered, and then the chat."""

import functools
import os
import shutil
import sys
from collections.abc import Callable
from dataclasses import replace

import click

from lumabri.cli import chat
from lumabri.cli.shared.chat_options import ROLES, ChatOptions, Extras, chat_options, extra_options
from lumabri.cli.shared.donation import DEFAULT_DONATE_GB
from lumabri.cli.shared.options import ModelChoice, model_options
from lumabri.config_file import remember
from lumabri.errors import BadInput
from lumabri.rpc.credentials import accept_invitations
from lumabri.rpc.invitation import parse_trackers
from lumabri.settings import Settings, typed_path
from lumabri.terminal import inert
from lumabri.trust.ring import read_ring

_NO_KEY = "none"
_ROLE_TEXTS = (
    "Just chat",
    "Chat, and lend disk to keep the model's files",
    "Chat, and run experts in spare RAM",
    "Chat, and lend both",
)


@click.command()
@model_options
@chat_options
@extra_options
def command(choice: ModelChoice, options: ChatOptions, extras: Extras) -> None:
    """Ask for a swarm and a role, and chat. A flag or a variable answers its question."""
    is_attended = sys.stdin.isatty() and sys.stdout.isatty()
    if choice.local is not None or options.prompt is not None or options.json or not is_attended:
        chat.run(choice, options, extras)
        return

    settings = choice.settings
    answers: dict[str, str] = {}
    # `--role` asks for a start without questions, which a remembered swarm makes possible.
    if not (_is_given("tracker") or (extras.role and settings.tracker)):
        answers |= _ask_swarm(settings)
    if not _is_given("role"):
        answers |= _ask_role(settings, extras)
    if answers:
        click.echo()
    kept = {name: answer or None for name, answer in answers.items() if name != "donate_gb"}
    settings = replace(settings, **kept)  # type: ignore[arg-type]
    size_gb = float(answers["donate_gb"]) if "donate_gb" in answers else extras.donate
    extras = replace(extras, role=extras.role or _role(settings.role or "chat"), donate=size_gb)
    # Only answers that led to a chat are kept, so a mistyped key is asked for again.
    keep = functools.partial(remember, settings.home / "config", answers)
    chat.run(replace(choice, settings=settings), options, extras, on_open=keep)


def _is_given(name: str) -> bool:
    flag = click.get_current_context().params[name]
    return flag is not None or bool(os.environ.get(f"LUMABRI_{name.upper()}", "").strip())


def _say(text: str) -> None:
    click.echo(click.wrap_text(text, min(shutil.get_terminal_size().columns, 80)))


def _ask(question: str, default: str | None, check: Callable[[str], str]) -> str:
    """Ask until `check` accepts the answer, and return what it makes of it."""
    while True:
        answer = click.prompt(question, default, type=str)
        try:
            return check(answer.strip())
        except BadInput as error:
            click.echo(f"error: {inert(str(error))}")


def _ask_swarm(settings: Settings) -> dict[str, str]:
    known = settings.tracker and _addresses(settings.tracker)  # an invitation may hold a token
    if not known:
        _say("Welcome to Lumabri. To try it with no swarm, run `lumabri demo`.")
        click.echo()
    tracker = _ask("Swarm (an address or an invitation)", known, _tracker)
    if tracker == known:
        return {}
    if _is_given("pubkey"):
        return {"tracker": tracker}
    if accept_invitations(replace(settings, tracker=tracker, pubkey=None)).pubkey:
        return {"tracker": tracker, "pubkey": ""}
    click.echo()
    _say(
        "The operator's key proves that the weights are theirs. "
        "With none, the first key that the swarm shows is trusted from then on."
    )
    pubkey = _ask("Operator's public key", settings.pubkey or _NO_KEY, _pubkey)
    return {"tracker": tracker, "pubkey": pubkey}


def _ask_role(settings: Settings, extras: Extras) -> dict[str, str]:
    click.echo()
    for number, text in enumerate(_ROLE_TEXTS, start=1):
        click.echo(f"  {number}  {text}")
    known = _role(settings.role or "chat")
    role = _ask("Role", str(ROLES.index(known) + 1), _role)
    if role not in ("disk", "all") or extras.donate or (role == known and settings.donate_gb):
        return {"role": role}
    size_gb = _ask("Disk to lend, in GB", f"{settings.donate_gb or DEFAULT_DONATE_GB:g}", _size)
    return {"role": role, "donate_gb": size_gb}


def _addresses(trackers: str) -> str | None:
    try:
        return ",".join(str(invitation.address) for invitation in parse_trackers(trackers))
    except BadInput:
        return None


def _tracker(text: str) -> str:
    parse_trackers(text)
    return f"@{typed_path(text[1:]).absolute()}" if text.startswith("@") else text


def _pubkey(text: str) -> str:
    if text.lower() == _NO_KEY:
        return ""
    ring, path = read_ring(text), os.path.abspath(typed_path(text))  # noqa: PTH100
    return path if os.path.isfile(path) else ",".join(key.hex() for key in ring)  # noqa: PTH113


def _role(text: str) -> str:
    for number, role in enumerate(ROLES, start=1):
        if text.lower() in (role, str(number)):
            return role
    raise BadInput(f"{text!r} is not a role; choose 1 to 4, or one of {', '.join(ROLES)}")


def _size(text: str) -> str:
    number = text.lower().removesuffix("gb").strip()
    try:
        if 0.001 <= float(number) <= 1e6:
            return number
    except ValueError:
        pass
    raise BadInput(f"{text!r} is not a size; write a number of gigabytes, such as 20")
