"""A reply on a terminal: Markdown as it arrives, with a line of status below it."""

import io
import queue
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr

from rich.console import Console
from rich.spinner import Spinner
from rich.text import Text

from lumabri.chat.canvas import Canvas, dim_additions, render
from lumabri.chat.display import Display
from lumabri.chat.keyboard import unechoed
from lumabri.chat.markdown import THEME, MarkdownStream
from lumabri.engine.text.events import Answer, Reasoning
from lumabri.terminal import Bars, bar_line, inert

_WIDEST = 120
_FRAME_S = 1 / 25
# Drawing rests this many times as long as a frame took, to leave the processor to the model.
_REST_PER_FRAME = 10


class _HeldStderr(io.StringIO):
    """Stands in for standard error, where a line from another thread would move the cursor."""

    def __init__(self) -> None:
        super().__init__()
        self._written: queue.SimpleQueue[str] = queue.SimpleQueue()

    def write(self, text: str) -> int:
        self._written.put(text)
        return len(text)

    def take(self) -> str:
        return "".join(self._written.get() for _ in range(self._written.qsize())).strip("\n")


class LiveDisplay(Display):
    is_live = True

    def __init__(self, bars: Bars) -> None:
        super().__init__(bars)
        self._console = Console(theme=THEME)
        self._canvas = Canvas(self._console)
        self._spinner = Spinner("dots", style="cyan")
        self._stderr = _HeldStderr()
        self._jobs: dict[str, tuple[int, int]] = {}
        self._passage: MarkdownStream | None = None
        self._kind: type[Answer | Reasoning] | None = None
        self._next_frame_at = 0.0

    def progress(self, label: str, done: int, total: int) -> None:
        super().progress(label, done, total)
        self._jobs[label] = done, total

    @contextmanager
    def replying(self) -> Iterator[None]:
        self._kind = None
        self._jobs.clear()  # A job that was interrupted never reports its end.
        self._console.line()
        with unechoed(), redirect_stderr(self._stderr):
            self._console.show_cursor(False)
            try:
                yield
            finally:
                self._end_passage()
                self._console.show_cursor(True)

    def add(self, event: Answer | Reasoning) -> None:
        if self._passage is None or type(event) is not self._kind:
            self._end_passage()
            self._passage = self._new_passage("dim italic" if isinstance(event, Reasoning) else "")
            self._kind = type(event)
        self._passage.add(event.text)

    def refresh(self, unchecked_text: Callable[[], str] = str) -> None:
        began_at = time.monotonic()
        if began_at < self._next_frame_at:
            return
        work_s = time.thread_time()
        unchecked = "" if self.is_stopping else unchecked_text().rstrip()
        passage = self._passage or self._new_passage()
        settled, live = passage.advance(self._canvas.height - 2)
        if unchecked:
            # Only settled lines ever scroll away, so this leaves no trace if it is taken back.
            live = dim_additions(self._console, live, passage.preview(unchecked))
        gap = [""] if self._passage or unchecked else []
        status = self._status(is_checking=bool(unchecked))
        self._canvas.paint([*settled, *self._notice_lines()], [*live, *gap, *status])
        work_s = time.thread_time() - work_s
        self._next_frame_at = began_at + max(_FRAME_S, work_s * _REST_PER_FRAME)

    def note(self, text: str) -> None:
        self._console.print(Text(inert(text), "dim"))

    def error(self, text: str) -> None:
        self._console.print(Text.assemble(("error: ", "bold red"), inert(text)))

    def _new_passage(self, style: str = "") -> MarkdownStream:
        return MarkdownStream(self._console, min(self._console.width, _WIDEST), style)

    def _end_passage(self) -> None:
        lines = self._passage.finish() if self._passage else []
        self._canvas.paint([*lines, *([""] if lines else []), *self._notice_lines()], [])
        self._passage = None

    def _notice_lines(self) -> list[str]:
        text = self._stderr.take()
        return render(self._console, Text(text, "yellow"), self._console.width) if text else []

    def _status(self, is_checking: bool) -> list[str]:
        jobs = self._jobs.copy().items()
        unfinished = [(label, done, total) for label, (done, total) in jobs if done < total]
        if self.is_stopping:
            self._spinner.text = Text("Stopping · another Ctrl-C leaves the chat", "dim")
        elif unfinished:
            self._spinner.text = bar_line(*unfinished[-1])
        else:
            thinking = "Thinking · " if self._kind is Reasoning else ""
            checking = "Checking the last words · " if is_checking else ""
            self._spinner.text = Text(f"{thinking}{checking}Ctrl-C stops the reply", "dim")
        return render(self._console, self._spinner, self._console.width)[:1]
