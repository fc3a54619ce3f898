"""Markdown that is still arriving, cut into lines that are final and lines that may change."""

from collections.abc import Iterator
from typing import ClassVar

from markdown_it import MarkdownIt
from markdown_it.token import Token
from rich import markdown
from rich.console import Console, ConsoleOptions, RenderResult
from rich.segment import Segment
from rich.syntax import Syntax
from rich.table import Table
from rich.text import Text
from rich.theme import Theme

from lumabri.chat.canvas import render
from lumabri.terminal import inert

# rich shows nothing for HTML, link definitions or an image's address, and a reply must lose no
# word. Underlined headings are off so that a later line cannot change an earlier one. Line
# breaks are left as text, so that a poem keeps its lines and unfenced code its indents.
_PARSER = (
    MarkdownIt("commonmark", {"html": False})
    .enable(["strikethrough", "table"])
    .disable(["reference", "image", "lheading", "newline"])
)
_UNFINISHED_CODE_LINES = 3
_WIDEST_INDENT = 4

THEME = Theme({"markdown.code": "cyan"})  # rich's has a black background, whatever the terminal's


class _Heading(markdown.Heading):
    LEVEL_ALIGN: ClassVar = {}


class _Code(markdown.CodeBlock):
    """In the terminal's own colours and with no margin, so that it can be copied."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        yield Text("╭─" if self.lexer_name == "text" else f"╭─ {self.lexer_name}", "dim")
        yield Syntax(str(self.text).rstrip(), self.lexer_name, theme="ansi_dark", word_wrap=True)
        yield Text("╰─", "dim")


class _Item(markdown.ListItem):
    """Indents by its own number, because the items that follow are not known yet."""

    def render_number(
        self, console: Console, options: ConsoleOptions, number: int, last_number: int
    ) -> RenderResult:
        marker = f"{number:>2}. "
        inside = options.update(width=max(1, options.max_width - len(marker)))
        for line in console.render_lines(self.elements, inside, style=self.style):
            yield from (Segment(marker, console.get_style("cyan")), *line, Segment.line())
            marker = " " * len(marker)


class _Table(markdown.TableElement):
    """Folds a word that is wider than its column, where rich would cut it."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for table in super().__rich_console__(console, options):
            assert isinstance(table, Table)
            for column in table.columns:
                column.overflow = "fold"
            yield table


class Block(markdown.Markdown):
    """Markdown that hides nothing. Show it through `render`, which makes it inert."""

    elements: ClassVar = markdown.Markdown.elements | {
        "heading_open": _Heading,
        "fence": _Code,
        "code_block": _Code,
        "list_item_open": _Item,
        "table_open": _Table,
    }

    def __init__(self, source: str) -> None:
        super().__init__("", hyperlinks=False)  # A link shows where it leads.
        self.parsed = _PARSER.parse(source)
        self._source = source

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        # Text would vanish below the parser's depth, or once the indents have used up the width.
        deepest = min(_PARSER.options["maxNesting"] - 1, options.max_width // _WIDEST_INDENT)
        if any(token.level >= deepest for token in self.parsed):
            yield Text(self._source)
        else:
            yield from super().__rich_console__(console, options)


def _block_starts(tokens: list[Token]) -> Iterator[int]:
    """The first line of each top-level block. An item of a list counts as a block."""
    for token in tokens:
        is_block = token.level == 0 and not token.type.endswith("list_open")
        if token.map and (is_block or (token.level == 1 and token.type == "list_item_open")):
            yield token.map[0]


class MarkdownStream:
    """A block is final once a whole line of the next has arrived, and is not rendered again.

    The settled lines are the same however the text was cut.
    """

    def __init__(self, console: Console, width: int, style: str = "") -> None:
        self._console, self._width, self._style = console, width, style
        self._source = ""  # It begins at the first block that is not final.
        self._settled_count = 0  # This many lines of that block were settled ahead of it.
        self._needs_gap = False

    def add(self, text: str) -> None:
        self._source += inert(text)

    def advance(self, height: int) -> tuple[list[str], list[str]]:
        """The lines that have become final, and the rest as they look now."""
        settled = self._settle(self._source[: self._source.rfind("\n") + 1])
        live = self._render(self._source)
        # Later text leaves a line of code as it is, so long code may scroll away while it grows.
        if [token.type for token in _PARSER.parse(self._source)] == ["fence"]:
            overflow = max(0, len(live) - max(height, _UNFINISHED_CODE_LINES + self._tail_height()))
            settled, live = settled + live[:overflow], live[overflow:]
            self._settled_count += overflow
        return settled, live

    def preview(self, text: str) -> list[str]:
        """How the lines that are not final would look if `text` came next. Nothing is kept."""
        return self._render(self._source + inert(text))

    def finish(self) -> list[str]:
        """All the lines that are left."""
        settled = self._settle(self._source)
        return settled + self._render(self._source)

    def _tail_height(self) -> int:
        """A bound on the rendered lines of the last line of source."""
        return 4 * len(self._source.rpartition("\n")[2]) // self._width

    def _settle(self, source: str) -> list[str]:
        lines, settled, start = self._source.split("\n"), [], 0
        tokens = _PARSER.parse(source)
        items = {token.map[0] for token in tokens if token.map and token.type == "list_item_open"}
        for end in list(_block_starts(tokens))[1:]:
            settled += self._render("\n".join(lines[start:end]))
            self._needs_gap = not (end in items and lines[end - 1].strip())
            self._settled_count, start = 0, end
        self._source = "\n".join(lines[start:])
        return settled

    def _render(self, source: str) -> list[str]:
        lines = render(self._console, Block(source), self._width, self._style)
        filled = [index for index, line in enumerate(lines) if line]
        if not filled:
            return []
        return ([""] * self._needs_gap + lines[filled[0] : filled[-1] + 1])[self._settled_count :]
