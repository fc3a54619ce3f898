"""What any command writes to a terminal: inert text, and progress bars for long jobs."""

import re
import sys
import threading
import time
from typing import TYPE_CHECKING, Self

if TYPE_CHECKING:
    import rich.progress
    import rich.text

_PATIENCE_S = 0.3  # A job that ends sooner gets no bar.
_BAR_WIDTH = 20
_SMALLEST_BYTE_TOTAL = 1_000_000  # A job names no unit, and only bytes come in millions.

# C0 and C1 controls but for tab and newline, the overrides that reorder a line, and the lone
# surrogates that no encoding can write.
_ACTIVE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def inert(text: str) -> str:
    """Text from a model, a peer or a file, made unable to drive a terminal.

    Carriage returns are dropped, and other controls show as U+FFFD. Each character is judged
    alone, so it does not matter where a stream was cut.
    """
    return _ACTIVE.sub("\ufffd", text.replace("\r", ""))


def visible(text: str) -> str:
    """One line that hides nothing: each character that would not show is written as an escape."""
    return "".join(c if c.isprintable() or c == "\t" else ascii(c)[1:-1] for c in text)


def amount(done: int, total: int) -> str:
    if total < _SMALLEST_BYTE_TOTAL:
        return f"{done:,}/{total:,}"
    return f"{done / 1e6:,.0f}/{total / 1e6:,.0f} MB"


def bar_line(label: str, done: int, total: int) -> "rich.text.Text":
    """A job's bar, for whoever holds the screen and so cannot let `Bars` draw on it."""
    from rich.text import Text

    filled = _BAR_WIDTH * done // total
    bar = ("━" * filled, "cyan"), ("─" * (_BAR_WIDTH - filled), "dim")
    return Text.assemble(*bar, f" {amount(done, total)} ", (inert(label), "dim"))


class Bars:
    """A `Progress` with one bar per unfinished job; without a terminal, one line per job.

    rich is imported with the first bar, so a start with nothing to wait for does not pay for it.
    """

    def __init__(self, *, plain: bool = False) -> None:
        self._plain = plain or not sys.stderr.isatty()
        self._lock = threading.RLock()
        self._muted = False
        self._begun_at: dict[str, float] = {}
        self._announced: set[str] = set()
        self._tasks: dict[str, rich.progress.TaskID] = {}
        self._display: rich.progress.Progress | None = None

    def __call__(self, label: str, done: int, total: int) -> None:
        now = time.monotonic()
        with self._lock:
            if done >= total:
                self._finish(label)
            elif now - self._begun_at.setdefault(label, now) >= _PATIENCE_S and not self._muted:
                self._show(label, done, total)

    def __enter__(self) -> Self:
        self._muted = False
        return self

    def __exit__(self, *_: object) -> None:
        self.mute()

    def mute(self) -> None:
        """Give the screen back, and show nothing until the next `with`."""
        with self._lock:
            self._muted = True
            for label in list(self._begun_at):
                self._finish(label)

    def _show(self, label: str, done: int, total: int) -> None:
        if self._plain:
            if label not in self._announced:
                self._announced.add(label)
                print(f"{inert(label)} ({amount(done, total)})", file=sys.stderr)
            return
        display = self._display = self._display or _start_display()
        if label not in self._tasks:
            self._tasks[label] = display.add_task(inert(label), completed=done, amount="")
        display.update(self._tasks[label], completed=done, total=total, amount=amount(done, total))

    def _finish(self, label: str) -> None:
        self._begun_at.pop(label, None)
        if self._display and label in self._tasks:
            self._display.remove_task(self._tasks.pop(label))
            if not self._tasks:
                self._display.stop()
                self._display = None


def _start_display() -> "rich.progress.Progress":
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn
    from rich.table import Column

    display = Progress(
        TextColumn("{task.description}", markup=False, table_column=Column(overflow="fold")),
        BarColumn(_BAR_WIDTH, complete_style="cyan"),
        TextColumn("{task.fields[amount]}", style="dim"),
        TimeRemainingColumn(compact=True),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    )
    display.start()
    return display
