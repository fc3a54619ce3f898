"""Splits a reply, as it streams, into reasoning, answer and tool calls."""

import json
from collections.abc import Collection, Iterator, Sequence

from lumabri.engine.text.controls import MARK, QUOTE
from lumabri.engine.text.dialect import Part, Schemas
from lumabri.engine.text.events import Answer, Event, Reasoning, ToolCall
from lumabri.engine.text.format import ChatFormat
from lumabri.engine.text.vocabulary import Decoder


def split_at(text: str, needles: Collection[str]) -> tuple[str, str | None, str]:
    """Like `str.partition` at the needle that ends first.

    If there is none, the last item is the end of `text` that might yet grow into one.
    """
    if found := [(at + len(n), at, n) for n in needles if (at := text.find(n)) >= 0]:
        end, at, needle = min(found)
        return text[:at], needle, text[end:]
    for at in range(max(0, len(text) - max(map(len, needles), default=0)), len(text)):
        if any(needle.startswith(text[at:]) for needle in needles):
            return text[:at], None, text[at:]
    return text, None, ""


def first_part(format: ChatFormat, prompt: str | None) -> tuple[Part, bool]:
    """Where a reply to `prompt` begins, and whether that part is still empty."""
    controls, first = format.vocabulary.controls, (Part.ANSWER, False)
    for markers in format.dialect.turns.values():
        for marker, part in markers.items():
            _, found, rest = (prompt or "").rpartition(marker)
            if not found or MARK not in controls.mark(marker):
                continue
            if not rest.strip() and first[0] is not Part.REASONING:
                first = part, part is not Part.ANSWER
            elif part is Part.REASONING and len(controls.split(rest)) == 1:
                first = part, not rest.strip()
    return first


class Reader:
    """Reads one reply. Its events add up to the same whatever tokens the text came in."""

    def __init__(
        self,
        format: ChatFormat,
        stop: Sequence[str] = (),
        prompt: str | None = None,
        schemas: Schemas | None = None,
    ) -> None:
        """`prompt` is from `ChatFormat.write`. Without it, the reply continues raw text."""
        self.stop_string: str | None = None  # the one that has ended the reply
        self.vocabulary = format.vocabulary
        self._controls = format.vocabulary.controls
        self._decoder = Decoder(format.vocabulary, prompt is None or format.ends_in_text(prompt))
        self._stop_ids = format.stop_ids
        self._read_calls = format.dialect.read_calls
        self._schemas = schemas or {}
        self._stop = stop
        self._part, self._after_marker = first_part(format, prompt)
        self._turns: dict[Part, dict[str, Part]] = {part: {} for part in Part}
        for part, markers in format.dialect.turns.items() if prompt else ():
            for marker, following in markers.items():
                marked = self._controls.mark(marker)
                # Any model may write about tags, so only a control token leads out of the answer;
                # or the opening of a call, which comes back as text if it proves to be none.
                leads_out = bool(schemas) if following is Part.CALLS else MARK in marked
                if leads_out or part is not Part.ANSWER:
                    self._turns[part][marked] = following
        self._unread = ""  # what may be the beginning of a marker
        self._unsaid = ""  # answer that may be the beginning of a stop string
        self._calls: list[str] = []
        self._whole = False  # the model itself has ended the reply
        self._opening = ""  # the marker that began this part

    @property
    def stopped(self) -> bool:
        return self.stop_string is not None

    @property
    def is_reasoning(self) -> bool:
        return self._part is Part.REASONING

    def step(self, token: int) -> Iterator[Event]:
        if token in self._stop_ids:
            self._whole = True
            return
        self._unread += self._decoder.step(token)
        while not self.stopped:
            markers = self._turns[self._part]
            text, marker, self._unread = split_at(self._unread, markers)
            # The line breaks on either side of a marker belong to the markup.
            kept = text.rstrip("\n") if markers else text
            yield from self._take(kept)
            if marker is None:
                self._unread = text[len(kept) :] + self._unread
                return
            yield from self._end_part(whole=True)
            self._part, self._opening, self._after_marker = markers[marker], marker, True

    def finish(self) -> Iterator[Event]:
        """Give up whatever was held back."""
        if not self.stopped:
            yield from self._take(self._unread + self._decoder.flush())
            yield from self._end_part(self._whole)
        if self._unsaid and not self.stopped:
            yield Answer(self._unsaid)

    def _take(self, text: str) -> Iterator[Event]:
        if not (text := text.lstrip("\n") if self._after_marker else text):
            return
        self._after_marker = False
        if self._part is Part.CALLS:
            self._calls.append(text)
        elif self._part is Part.ANSWER:
            yield from self._answer(text)
        elif self._part is Part.REASONING and (shown := self._controls.show(text)):
            yield Reasoning(shown)

    def _answer(self, text: str) -> Iterator[Event]:
        said, stop, self._unsaid = split_at(self._unsaid + self._controls.show(text), self._stop)
        self.stop_string = stop
        if said:
            yield Answer(said)

    def _end_part(self, whole: bool) -> Iterator[Event]:
        """Parse the calls. One that is cut short, malformed or of no offered tool stays text."""
        text, self._calls = "".join(self._calls), []
        if self._part is Part.CALLS:
            yield from (whole and self._parse(text)) or self._answer(self._opening + text)

    def _parse(self, text: str) -> list[ToolCall]:
        assert self._read_calls
        calls = []
        try:
            for name, values in self._read_calls(
                self._controls.quote_unmarked(text), self._schemas
            ):
                if name not in self._schemas or not isinstance(values, dict):
                    return []
                arguments = json.dumps(values, ensure_ascii=False, allow_nan=False)
                # Encoding refuses a lone surrogate, which JSON's escapes can spell.
                calls.append(ToolCall(name, arguments.replace(QUOTE, "").encode().decode()))
        except (ValueError, RecursionError):
            return []
        return calls
