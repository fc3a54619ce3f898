"""`lumabri` alone: a few questions, whose answers are remembered, and then the chat."""

import functools
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import click

from lumabri.cli import chat
from lumabri.cli.guide import membership, origin
from lumabri.cli.guide.questions import say
from lumabri.cli.guide.swarms import SwarmChoice, Way, ask_swarm, last_swarm, own_tracker
from lumabri.cli.shared.chat_options import ChatOptions, Extras, chat_options, extra_options
from lumabri.cli.shared.options import ModelChoice, model_options
from lumabri.cli.shared.showing import ShownCode, why_no_code
from lumabri.config_file import remember
from lumabri.errors import LumabriError
from lumabri.rpc.credentials import accept_invitations, own_invitations
from lumabri.settings import SavedPubkey, Settings

Answers = dict[str, str]
"""Lines for the config file, by name. An empty one removes its line."""

_STARTS_ORIGIN = (Way.MAKE, Way.RESTART, Way.RESTART_WITH_CODE)

log = logging.getLogger(__name__)


@click.command()
@model_options
@chat_options
@extra_options
def command(choice: ModelChoice, options: ChatOptions, extras: Extras) -> None:
    """Join a swarm or make one, and chat. A flag or a variable answers its question."""
    is_attended = sys.stdin.isatty() and sys.stdout.isatty()
    if choice.local is not None or options.prompt is not None or options.json or not is_attended:
        chat.run(choice, options, extras)
        return

    chat.exit_on_signals()
    settings = choice.settings
    if _is_given("tracker"):
        swarm = SwarmChoice(Way.STAY)
    elif extras.role and settings.tracker:  # `--role` asks for a start without questions.
        swarm = last_swarm(settings)
    else:
        swarm = ask_swarm(settings)
    with ExitStack() as stack:
        if swarm.way in (*_STARTS_ORIGIN, Way.SERVED_HERE):
            answers = _as_origin(settings, swarm.way)
            extras = replace(extras, role="chat", donate=None, model_dir=None)  # It lends already.
        else:
            answers = _as_member(settings, swarm, extras)
        settings = _with_answers(settings, answers)
        # Only answers that led somewhere are kept, so a mistyped key is asked for again.
        keep = functools.partial(remember, settings.home / "config", answers)
        if swarm.way in _STARTS_ORIGIN:
            stack.enter_context(origin.running_origin(settings))
            keep()
            stack.enter_context(_inviting(settings, swarm.way))
        elif not settings.model and not extras.role:
            settings = replace(settings, model=membership.pick_model(settings))
        if answers:
            click.echo()
        role = extras.role or membership.role_named(settings.role or "chat")
        chat.run(
            replace(choice, settings=settings), options, replace(extras, role=role), on_open=keep
        )


def _as_origin(settings: Settings, way: Way) -> Answers:
    if way in _STARTS_ORIGIN:
        origin.refuse_anothers_token(settings)
    answers = {"tracker": own_tracker(settings)}
    if isinstance(settings.pubkey, SavedPubkey) and settings.tracker != answers["tracker"]:
        answers["pubkey"] = ""
    if way is Way.MAKE:
        answers["origin_flags"] = origin.flags_for(origin.ask_model(settings), settings)
        answers["model"] = ""
        members_stay = origin.ask_whether_members_stay(settings)
        are_all_own = origin.ask_whether_all_are_own(settings)
        if not settings.machine_name:
            answers["machine_name"] = membership.ask_machine_name()
        if not members_stay:
            origin.shut_out_members(settings)
        origin.vouch(settings, for_all_members=are_all_own)
    return answers


def _as_member(settings: Settings, swarm: SwarmChoice, extras: Extras) -> Answers:
    answers: Answers = {}
    if swarm.tracker:
        answers["tracker"] = swarm.tracker
        if not _is_given("pubkey"):
            named = accept_invitations(replace(settings, tracker=swarm.tracker, pubkey=None)).pubkey
            own = accept_invitations(replace(settings, tracker=swarm.tracker)).pubkey
            answers["pubkey"] = "" if named else membership.ask_pubkey(own)
    if swarm.way is Way.PAIRED:  # A code does not last, so this is kept whatever follows.
        remember(settings.home / "config", answers)
        say("This machine has joined the swarm.")
    if _is_given("role"):
        return answers

    # Whoever pairs has a machine beside the origin, most likely for the sake of its RAM.
    known = settings.role or ("compute" if swarm.way is Way.PAIRED else "chat")
    answers["role"] = role = membership.ask_role(known)
    is_new = role != settings.role
    if role in ("disk", "all") and not extras.donate and (is_new or not settings.donate_gb):
        answers["donate_gb"] = membership.ask_disk_gb(settings)
    lacks_name = role != "chat" and (is_new or swarm.tracker) and not settings.machine_name
    if lacks_name and accept_invitations(_with_answers(settings, answers)).token:
        answers["machine_name"] = membership.ask_machine_name()
    return answers


def _with_answers(settings: Settings, answers: Answers) -> Settings:
    values: dict[str, object] = {name: answer or None for name, answer in answers.items()}
    if "donate_gb" in answers:
        values["donate_gb"] = float(answers["donate_gb"])
    return replace(settings, **values)  # type: ignore[arg-type]


@contextmanager
def _inviting(settings: Settings, way: Way) -> Iterator[None]:
    """Say how others join. A chat is worth having even if no code can be shown."""
    invitations = own_invitations(settings)
    click.echo()
    say(
        "The swarm runs until this chat ends. To run it without a chat:\n\n"
        f"    lumabri serve {settings.origin_flags}"
    )
    click.echo()
    with ExitStack() as stack:
        if reason := why_no_code(settings, invitations):
            say(f"There is no code, since {reason}. `lumabri invite` prints the invitation.")
        elif way is Way.RESTART:
            say("`lumabri invite --code`, in another terminal, lets another machine join.")
        else:
            report = functools.partial(log.warning, "%s")  # The chat prints these above its prompt.
            try:
                say(stack.enter_context(ShownCode(settings, invitations, report)).instructions)
            except LumabriError as error:
                say(f"error: {error}")
        yield


def _is_given(name: str) -> bool:
    flag = click.get_current_context().params[name]
    return flag is not None or bool(os.environ.get(f"LUMABRI_{name.upper()}", "").strip())
