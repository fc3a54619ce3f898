"""A chat of many turns, and its commands."""

import copy
import difflib
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from rich.console import Console, Group, RenderableType
from rich.text import Text

from lumabri.chat import pages, swarm
from lumabri.chat.canvas import render
from lumabri.chat.current_model import CurrentModel
from lumabri.chat.display import Display
from lumabri.chat.keyboard import HOW_TO_LEAVE, INTERRUPTED
from lumabri.chat.markdown import THEME
from lumabri.chat.models import FinishedReply
from lumabri.chat.receipts import save_receipt
from lumabri.chat.report import count
from lumabri.chat.saved import SavedChats
from lumabri.chat.transcript import Transcript
from lumabri.chat.turn import take_turn
from lumabri.errors import BadInput, LumabriError
from lumabri.limits import MAX_CONVERSATION_BYTES
from lumabri.settings import typed_path

_ALIASES = {"/exit": "/quit", "/bye": "/quit", "/clear": "/reset", "/?": "/help"}


class _Command(NamedTuple):
    argument: str
    purpose: str
    run: Callable[[str], None]


class Session:
    def __init__(
        self, current: CurrentModel, display: Display, system: str | None, home: Path
    ) -> None:
        self._current, self._display, self._home = current, display, home
        self._is_live = display.is_live
        self._console = (
            Console(theme=THEME) if self._is_live else Console(stderr=True, color_system=None)
        )
        self._transcript = Transcript(system)
        self._saved = SavedChats(home / "chats")
        self._last: FinishedReply | None = None
        self._commands = {
            "/swarm": _Command("", "Watch the peers and their coverage", self._swarm),
            "/stats": _Command("", "See what the last reply cost", self._stats),
            "/model": _Command("[NAME]", "List the models, or switch to one", self._model),
            "/system": _Command("[TEXT|off]", "Show or set the system message", self._system),
            "/retry": _Command("", "Answer the last message again", self._retry),
            "/reset": _Command("", "Forget the conversation", self._reset),
            "/save": _Command("NAME", "Save the conversation", self._save),
            "/load": _Command("[NAME]", "List saved conversations, or resume one", self._load),
            "/receipt": _Command(
                "[FILE]", "Save the last reply for `lumabri verify`", self._receipt
            ),
            "/help": _Command("", "Show the commands and keys", self._help),
            "/quit": _Command("", "Leave", self._quit),
        }

    def run(self) -> None:
        """Chat until told to leave. Errors and Ctrl-C end only a script."""
        is_attended = sys.stdin.isatty()
        if is_attended:
            self._greet()
        for line in self._lines():
            try:
                self._take(line)
            except EOFError:
                return
            except KeyboardInterrupt:
                if not is_attended:
                    sys.exit(INTERRUPTED)
                self._display.note("Stopped.")
            except LumabriError as error:
                if not is_attended:
                    raise
                self._display.error(str(error))
            if is_attended and line.strip():
                self._console.line()

    def _lines(self) -> Iterable[str]:
        if self._is_live and sys.stdin.isatty():
            from lumabri.chat.editor import Editor

            return Editor(self._home / "history", self._suggestions)
        return _plain_lines()

    def _take(self, line: str) -> None:
        if line.lstrip().startswith("//"):
            self._ask(re.sub(r"^\s*/(?=/[^/\s])", "", line))  # A pasted `// comment` stays whole.
        elif line.lstrip().startswith("/"):
            self._obey(*line.strip().split(maxsplit=1))
        elif line.strip():
            self._ask(line)

    def _ask(self, question: str) -> None:
        messages = self._transcript.ask(question)
        self._last = take_turn(self._current.model, messages, self._display)
        self._transcript.answer(self._last)
        if self._last.finish_reason == "cancelled" and not sys.stdin.isatty():
            sys.exit(INTERRUPTED)

    def _obey(self, word: str, argument: str = "") -> None:
        name = _ALIASES.get(word.lower(), word.lower())
        if name not in self._commands:
            guess = difflib.get_close_matches(name, self._commands, n=1, cutoff=0.7)
            remedy = f"did you mean {guess[0]}?" if guess else "see /help, or send it as /" + word
            raise BadInput(f"{word} is not a command, and was not sent; {remedy}")
        if argument and not self._commands[name].argument:
            raise BadInput(f"{name} takes nothing after it; type it alone")
        self._commands[name].run(argument)

    def _suggestions(self, command: str) -> Mapping[str, str]:
        if not command:
            return {name: entry.purpose for name, entry in self._commands.items()}
        if command.lower() == "/model":
            with suppress(LumabriError):
                return dict.fromkeys(self._current.names(), "")
        return dict.fromkeys(self._saved.names() if command.lower() == "/load" else (), "")

    def _show(self, page: RenderableType) -> None:
        print(*render(self._console, page, self._console.width), sep="\n", file=self._console.file)

    def _greet(self) -> None:
        model = self._current.model
        self._show(Text.assemble((model.name, "bold"), (f" · {model.description}\n", "dim")))

    def _swarm(self, _: str) -> None:
        joined = self._current.model.swarm
        if joined is None:
            self._display.note("No peer computes for this chat: it all runs on this machine.")
        elif self._is_live and sys.stdin.isatty():
            swarm.watch(self._console, joined.view)
        else:
            self._show(swarm.picture(joined.view(), self._console.width))

    def _stats(self, _: str) -> None:
        if self._last is None:
            self._display.note("There is no reply to measure yet.")
        else:
            self._show(pages.stats_page(self._last))

    def _model(self, name: str) -> None:
        if name:
            self._current.switch(name)
            self._transcript.dropped = 0
            model = self._current.model
            self._display.note(f"Chatting with {model.name} · {model.description}")
        else:
            self._show(pages.choices_page(self._current.names(), self._current.model.name))

    def _system(self, text: str) -> None:
        if text:
            self._transcript.system = None if text.lower() == "off" else text
        system = self._transcript.system
        self._display.note(f"System message: {system or 'the default of the model'}")

    def _retry(self, _: str) -> None:
        before = copy.deepcopy(self._transcript)
        try:
            question = self._transcript.take_back()
            if question is None:
                raise BadInput("there is nothing to retry; send a message first")
            self._ask(question)
        finally:
            if self._transcript.unanswered is not None:  # The old answer is better than none.
                self._transcript = before

    def _reset(self, _: str) -> None:
        self._transcript, self._last = Transcript(self._transcript.system), None
        self._display.note("The conversation is forgotten.")

    def _save(self, name: str) -> None:
        if not name:
            raise BadInput("the conversation needs a name; type /save NAME")
        messages = self._transcript.messages()
        # A slip for /load would otherwise empty the saved conversation.
        if all(message["role"] == "system" for message in messages):
            raise BadInput("there is nothing to save yet; send a message, or /load a conversation")
        kept = self._saved.save(name, self._current.model.name, messages, self._transcript.saved)
        self._transcript.saved = messages
        self._display.note(f"Saved {count(len(messages), 'message')} in {self._saved.path(name)}")
        if kept:
            self._display.note(f"The other conversation that had this name is now {kept}")

    def _receipt(self, name: str) -> None:
        if self._last is None:
            raise BadInput("there is no reply to make a receipt of; send a message first")
        unnamed = self._home / "receipts" / time.strftime("%Y-%m-%d-%H%M%S.json")
        self._display.note(save_receipt(self._last, typed_path(name) if name else unnamed))

    def _load(self, name: str) -> None:
        if name:
            messages = self._saved.load(name)
            self._transcript, self._last = Transcript.of(messages), None
            self._show(Group(*pages.transcript(messages)))
            self._display.note(f"Loaded {count(len(messages), 'message')}.")
        elif names := self._saved.names():
            self._show(pages.choices_page(names, None))
        else:
            self._display.note("No conversation is saved yet; /save NAME saves this one.")

    def _help(self, _: str) -> None:
        rows = {f"{name} {c.argument}": c.purpose for name, c in self._commands.items()}
        self._show(pages.help_page(rows))

    def _quit(self, _: str) -> None:
        raise EOFError


def _plain_lines() -> Iterator[str]:
    while True:
        try:
            if sys.stdin.isatty():
                print(">>> ", end="", file=sys.stderr, flush=True)
            line = sys.stdin.buffer.readline(MAX_CONVERSATION_BYTES + 1)
        except KeyboardInterrupt:
            if not sys.stdin.isatty():
                sys.exit(INTERRUPTED)
            print(f"\n{HOW_TO_LEAVE}", file=sys.stderr)
            continue
        if not line:
            return
        if len(line) > MAX_CONVERSATION_BYTES:
            raise BadInput(f"a line is over {MAX_CONVERSATION_BYTES >> 20} MiB; shorten it")
        yield line.decode("utf-8-sig", "replace").rstrip("\r\n")
