"""The foot of the screen: a few lines that keep changing, below lines that never will."""

from collections.abc import Iterable, Sequence
from itertools import takewhile
from operator import eq

from rich.console import Console, RenderableType
from rich.segment import Segment, Segments
from rich.text import Text

from lumabri.terminal import inert

# The terminal shows all that comes between these two at once.
_BEGIN_FRAME, _END_FRAME = "\x1b[?2026h", "\x1b[?2026l"
_WRAP_OFF, _WRAP_ON = "\x1b[?7l", "\x1b[?7h"
_ERASE_LINE, _ERASE_BELOW = "\x1b[2K", "\x1b[J"


def render(console: Console, renderable: RenderableType, width: int, style: str = "") -> list[str]:
    """Lines ready for the terminal, whose only escape sequences are rich's own styles."""
    lines = []
    for segments in console.render_lines(
        renderable, console.options.update(width=width), pad=False
    ):
        while segments and not segments[-1].text.strip():
            segments.pop()
        segments[-1:] = [last._replace(text=last.text.rstrip()) for last in segments[-1:]]
        # Markdown can spell a control as an entity, so the source being inert is not enough.
        safe = [Segment(inert(segment.text), segment.style) for segment in segments]
        with console.capture() as capture:
            console.print(Segments(safe), style=style or None, end="", crop=False)
        lines.append(capture.get())
    return lines


def dim_additions(console: Console, before: Sequence[str], after: Sequence[str]) -> list[str]:
    """The rendered lines `after`, dimmed from the first character that differs from `before`."""
    same = _same_count(before, after)
    texts = [Text.from_ansi(line, no_wrap=True) for line in after[same:]]
    old = "\n".join(Text.from_ansi(line).plain for line in before[same:])
    new = Text("\n", no_wrap=True).join(texts)
    new.stylize("dim not bold", _same_count(old, new.plain))
    return [*after[:same], *(render(console, new, console.width) if texts else [])]


def _same_count(first: Iterable[str], second: Iterable[str]) -> int:
    """How many items, from the start, are equal."""
    return len(list(takewhile(bool, map(eq, first, second))))


class Canvas:
    """Rewrites only the lines that changed.

    The cursor cannot reach a line that has scrolled away, so a redraw that is taller than the
    screen would repeat it. Live lines therefore never wrap, and only those that fit are shown.
    """

    def __init__(self, console: Console) -> None:
        self._console = console
        self._live: list[str] = []

    @property
    def height(self) -> int:
        """How many live lines fit."""
        return max(1, self._console.height - 1)

    def paint(self, settled: Sequence[str], live: Sequence[str]) -> None:
        """Put `settled` on the screen for good, and `live` below it until the next call."""
        live = list(live[-self.height :])
        lines = [*settled, *live]
        if lines != self._live:
            same = _same_count(self._live, lines)
            up = len(self._live) - same
            frame = [_BEGIN_FRAME, f"\x1b[{up}A\r" if up else "\r"]
            frame += [f"{_ERASE_LINE}{line}\n" for line in settled[same:]]
            frame += [_WRAP_OFF]
            frame += [f"{_ERASE_LINE}{line}\n" for line in lines[max(same, len(settled)) :]]
            frame += [_WRAP_ON, _ERASE_BELOW, _END_FRAME]
            self._console.file.write("".join(frame))
            self._console.file.flush()
        self._live = live
