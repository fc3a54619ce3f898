"""`lumabri chat`. Imports wait until they are needed, since scripts start it once per question."""

import functools
import io
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

import click

from lumabri.chat.current_model import CurrentModel
from lumabri.chat.display import Display, JsonDisplay
from lumabri.chat.keyboard import INTERRUPTED
from lumabri.chat.models import ChatModel, ColibriModel, LumabriModel
from lumabri.chat.privacy import PrivacyNotice
from lumabri.chat.receipts import save_receipt
from lumabri.chat.transcript import Transcript
from lumabri.chat.turn import take_turn
from lumabri.cli.shared.chat_options import ChatOptions, Extras, chat_options, extra_options
from lumabri.cli.shared.options import ModelChoice, model_options
from lumabri.cli.shared.progress import show_progress
from lumabri.disk import read_stream
from lumabri.errors import BadInput
from lumabri.limits import MAX_CONVERSATION_BYTES
from lumabri.terminal import Bars

_ENGINE_SAMPLING = ("max_new", "temperature", "top_p", "thinking")


@click.command()
@model_options
@chat_options
@extra_options
def command(choice: ModelChoice, options: ChatOptions, extras: Extras) -> None:
    """Chat with a model on a swarm, or on this machine."""
    run(choice, options, extras)


def run(
    choice: ModelChoice,
    options: ChatOptions,
    extras: Extras,
    *,
    home: Path | None = None,
    on_open: Callable[[], None] = lambda: None,
) -> None:
    """`home` keeps the history and the saved chats, if not the home of `choice`."""
    _check(choice, options, extras)
    question = _question(options.prompt)
    exit_on_signals()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a model does not keep to the locale's alphabet
    with ExitStack() as stack:
        display = _display(options, stack.enter_context(show_progress(plain=options.plain)))
        if not extras.uses_engine:
            choice = choice.with_consent()
        privacy = PrivacyNotice(choice.uses_peers)
        current = stack.enter_context(
            CurrentModel(functools.partial(_open, choice, options, extras, display, privacy))
        )
        on_open()
        if extras.role not in (None, "chat"):
            from lumabri.cli.shared.donation import donating

            stack.enter_context(donating(choice.settings, current.model.name, extras, display.note))
        if question is None:
            from lumabri.chat.session import Session

            Session(current, display, options.system, home or choice.settings.home).run()
        else:
            reply = take_turn(current.model, Transcript(options.system).ask(question), display)
            if options.receipt:
                display.note(save_receipt(reply, options.receipt))
            if reply.finish_reason == "cancelled":
                sys.exit(INTERRUPTED)


def exit_on_signals() -> None:
    """Leave through the `with` blocks, which give the terminal back and stop the children."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, lambda caught, _: sys.exit(128 + caught))


def _check(choice: ModelChoice, options: ChatOptions, extras: Extras) -> None:
    if choice.local is not None and extras.role not in (None, "chat"):
        raise BadInput("--role lends to a swarm; leave out either it or --local")
    if (extras.donate or extras.model_dir) and extras.role not in ("disk", "all"):
        raise BadInput("--donate and --model-dir are for lending disk; add --role disk or all")
    if extras.uses_engine:
        ours = {
            "quant": choice.quant,
            "experts": choice.experts,
            "spans": choice.spans,
            "receipt": options.receipt,
        }
        for name, value in (ours | options.sampling).items():
            if value is not None and name not in _ENGINE_SAMPLING:
                flag = name.replace("_", "-")
                raise BadInput(f"an external engine cannot honour --{flag}; leave it out")
    elif extras.cap:
        raise BadInput("--cap is for an external engine; add --engine, or set LUMABRI_RAM_GB")
    if options.receipt:
        if options.prompt is None:
            raise BadInput("--receipt is for the reply to --prompt; in a chat, type /receipt")
        from lumabri.engine.receipt import check_replaceable

        check_replaceable(options.receipt)


def _question(prompt: str | None) -> str | None:
    if prompt == "-":
        data = read_stream(sys.stdin.buffer, "the prompt", MAX_CONVERSATION_BYTES, "shorten it")
        prompt = data.decode("utf-8-sig", "replace")
    if prompt is not None and not prompt.strip():
        raise BadInput("the prompt is empty; give --prompt some text")
    return prompt


def _display(options: ChatOptions, bars: Bars) -> Display:
    if options.json:
        return JsonDisplay(bars)
    if options.plain or not sys.stdout.isatty() or os.environ.get("TERM") in ("dumb", "unknown"):
        return Display(bars)
    from lumabri.chat.live import LiveDisplay

    return LiveDisplay(bars)


@contextmanager
def _open(
    choice: ModelChoice,
    options: ChatOptions,
    extras: Extras,
    display: Display,
    privacy: PrivacyNotice,
    name: str | None,
) -> Iterator[ChatModel]:
    """The model of the flags, or the one called `name` in the same place."""
    if name and choice.local is not None:
        choice = replace(choice, local=os.path.expanduser(name))  # noqa: PTH111
    elif name:
        choice = replace(choice, settings=replace(choice.settings, model=name))
    with ExitStack() as stack:
        model: ChatModel | None = None
        if extras.uses_engine and not (model := _engine(stack, choice, options, extras, display)):
            choice = choice.with_consent()
        if not model:
            with display.loading():
                opened = stack.enter_context(choice.open(display.progress))
                model = LumabriModel(opened, options.sampling, display.progress, privacy)
        yield model


def _engine(
    stack: ExitStack, choice: ModelChoice, options: ChatOptions, extras: Extras, display: Display
) -> ChatModel | None:
    """`None` for a model that its server has packed."""
    from lumabri.mount.colibri import AlreadyPacked, open_engine

    opening = open_engine(
        choice.settings,
        local=None if choice.local is None else Path(choice.local),
        binary=None if extras.engine in (None, "auto") else Path(extras.engine),
        engines_dir=extras.engines_dir,
        cap=extras.cap,
        context=choice.ctx,
        progress=display.progress,
    )
    try:
        with display.loading():
            engine = stack.enter_context(opening)
    except AlreadyPacked as reason:
        display.note(f"Lumabri's own engine answers, since {reason}.")
        return None
    display.note("This engine streams weights and computes here; no expert runs on peers.")
    return ColibriModel(engine, options.sampling)
