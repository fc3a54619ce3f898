"""Where a reply goes. This file has the ways that need no cursor; `live` has the other."""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TextIO

from lumabri.chat.models import FinishedReply
from lumabri.engine.text.events import Answer, Reasoning
from lumabri.terminal import Bars, inert


class Display:
    """The answer as it is on standard output, and all else on standard error."""

    is_live = False

    def __init__(self, bars: Bars) -> None:
        self.is_stopping = False  # The reply was cancelled, and has yet to end.
        self._bars = bars
        self._open_line: TextIO | None = None

    def progress(self, label: str, done: int, total: int) -> None:
        """The `Progress` to give a model. It shows only while `loading` or `replying`."""
        self._bars(label, done, total)

    @contextmanager
    def loading(self) -> Iterator[None]:
        with self._bars:
            yield

    @contextmanager
    def replying(self) -> Iterator[None]:
        with self._bars:
            try:
                yield
            finally:
                self._end_line()

    def add(self, event: Answer | Reasoning) -> None:
        self._bars.mute()
        file = sys.stdout if isinstance(event, Answer) else sys.stderr
        if file is not self._open_line:
            self._end_line()
        print(inert(event.text), end="", file=file, flush=True)
        self._open_line = file

    def refresh(self, unchecked_text: Callable[[], str] = str) -> None:
        """Called many times a second while `replying`.

        `unchecked_text` gives what follows the events so far, and may be taken back. Only a display
        that can erase it again may show it.
        """

    def conclude(self, reply: FinishedReply, footer: str) -> None:
        self.note(footer)

    def note(self, text: str) -> None:
        print(inert(text), file=sys.stderr)

    def error(self, text: str) -> None:
        self.note(f"error: {text}")

    def _end_line(self) -> None:
        if self._open_line:
            print(file=self._open_line, flush=True)
        self._open_line = None


class JsonDisplay(Display):
    """One object per reply, on one line."""

    def add(self, event: Answer | Reasoning) -> None:
        pass

    def conclude(self, reply: FinishedReply, footer: str) -> None:
        print(json.dumps(reply.record), flush=True)
