"""The prompt: line editing, history, pasting and completion."""

from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.application import get_app
from prompt_toolkit.completion import CompleteEvent, Completer, Completion
from prompt_toolkit.document import Document
from prompt_toolkit.filters import Condition, is_searching
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.patch_stdout import patch_stdout
from prompt_toolkit.styles import Style

from lumabri.chat.history import open_history
from lumabri.chat.keyboard import HOW_TO_LEAVE
from lumabri.terminal import inert

Suggestions = Callable[[str], Mapping[str, str]]
"""From the command typed so far ("" for none) to the words that may follow, with a hint each."""

_QUOTES = '"""'
_MARK = ">>> "
_PLACEHOLDERS = ("Send a message (/help for commands)", "Send a message")
_MENU_HEIGHT = 11
_STYLE = Style.from_dict(
    {
        "mark": "ansicyan bold",
        "hint": "ansibrightblack",
        "scrollbar.background": "bg:default",
        "scrollbar.button": "bg:default",
        "completion-menu": "bg:default fg:default",
        "completion-menu.completion.current": "bg:default fg:ansicyan reverse",
        "completion-menu.meta.completion": "bg:default fg:ansibrightblack",
        "completion-menu.meta.completion.current": "bg:default fg:default",
    }
)


class _Commands(Completer):
    def __init__(self, suggestions: Suggestions) -> None:
        self._suggestions = suggestions

    def get_completions(
        self, document: Document, complete_event: CompleteEvent
    ) -> Iterator[Completion]:
        if document.text.startswith("/"):
            command, _, typed = document.text_before_cursor.rpartition(" ")
            for word, hint in self._suggestions(command).items():
                if word.lower().startswith(typed.lower()) and word != typed:
                    yield Completion(inert(word), -len(typed), display_meta=hint)


def _is_quoted(text: str) -> bool:
    return text.startswith(_QUOTES) and text[len(_QUOTES) :].rstrip().endswith(_QUOTES)


def _placeholder() -> str:
    app = get_app()
    room = 0 if app.is_done else app.output.get_size().columns - len(_MARK)
    return next((text for text in _PLACEHOLDERS if len(text) < room), "")


def _bindings() -> KeyBindings:
    keys = KeyBindings()

    @keys.add("escape", "enter")
    def _new_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    @keys.add("enter", filter=~is_searching)
    def _send(event: KeyPressEvent) -> None:
        buffer = event.current_buffer
        if buffer.text.startswith(_QUOTES) and _QUOTES not in buffer.text[len(_QUOTES) :]:
            buffer.insert_text("\n")
        else:
            buffer.validate_and_handle()

    return keys


class Editor:
    def __init__(self, history: Path, suggestions: Suggestions) -> None:
        self._session: PromptSession[str] = PromptSession(
            [("class:mark", _MARK)],
            multiline=True,
            prompt_continuation=[("class:hint", "... ")],
            placeholder=lambda: [("class:hint", _placeholder())],
            history=open_history(history),
            completer=_Commands(suggestions),
            complete_in_thread=True,  # the list of models comes over the network
            complete_while_typing=Condition(lambda: get_app().current_buffer.text.startswith("/")),
            reserve_space_for_menu=_MENU_HEIGHT,
            key_bindings=_bindings(),
            style=_STYLE,
        )

    def __iter__(self) -> Iterator[str]:
        """What the user sends, until Ctrl-D. Ctrl-C clears the line."""
        while True:
            try:
                with patch_stdout():
                    text = self._session.prompt()
            except EOFError:
                return
            except KeyboardInterrupt:
                if not self._session.default_buffer.text:
                    print(HOW_TO_LEAVE)
                continue
            yield text.rstrip()[3:-3].strip("\n") if _is_quoted(text) else text
