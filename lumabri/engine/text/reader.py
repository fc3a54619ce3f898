"""Splits a reply, as it streams, into reasoning, answer and tool calls."""

import copy
import json
from collections.abc import Collection, Iterator, Sequence

from lumabri.engine.text.controls import MARK, QUOTE
from lumabri.engine.text.dialect import Call, Part, Schemas
from lumabri.engine.text.events import Answer, Event, Reasoning, ToolCall
from lumabri.engine.text.format import ChatFormat
from lumabri.engine.text.parameters import conformed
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


def _marked_turns(format: ChatFormat, has_tools: bool) -> dict[Part, dict[str, Part]]:
    """The dialect's markers as they look in a reply, and the slips that models make with them."""
    mark, dialect = format.vocabulary.controls.mark, format.dialect
    turns = {
        part: {mark(marker): to for marker, to in dialect.turns.get(part, {}).items()}
        for part in Part
    }
    if dialect.bare_call:
        turns[Part.ANSWER][mark(dialect.bare_call)] = Part.CALLS
    # Any model may write about tags, so only a control token leads out of the answer; or the
    # opening of a call, which comes back as text if it proves to be none.
    turns[Part.ANSWER] = {
        marker: to
        for marker, to in turns[Part.ANSWER].items()
        if (has_tools if to is Part.CALLS else MARK in marker)
    }
    openings = [marker for marker, to in turns[Part.ANSWER].items() if to is Part.CALLS]
    turns[Part.UNSURE] = turns[Part.REASONING]
    turns[Part.REASONING] = dict.fromkeys(openings, Part.UNSURE) | turns[Part.UNSURE]
    return turns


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
        self._turns = _marked_turns(format, bool(schemas)) if prompt else {Part.ANSWER: {}}
        self._bare_call = self._controls.mark(format.dialect.bare_call)
        # A control token is no part of the answer, so these are looked for in the whole reply.
        marked = {self._controls.mark(string): string for string in stop}
        self._markup_stops = {key: string for key, string in marked.items() if key != string}
        self._undecided = ""  # what may be the beginning of one of those
        mark, slips = self._controls.mark, format.dialect.slips if prompt else {}
        self._slips = {mark(slip): mark(meant) for slip, meant in slips.items()}
        self._unmended = ""  # what may be the beginning of a slip
        self._unread = ""  # what may be the beginning of a marker
        self._unsaid = ""  # answer that may be the beginning of a stop string
        self._calls: list[str] = []
        self._whole = False  # the model itself has ended the reply
        self._gap = self._opening = ""  # the line breaks and the marker that began this part

    @property
    def stopped(self) -> bool:
        return self.stop_string is not None

    @property
    def is_reasoning(self) -> bool:
        return self._part in (Part.REASONING, Part.UNSURE)

    def step(self, token: int) -> Iterator[Event]:
        if token in self._stop_ids:
            self._whole = True
            return
        decoded = self._undecided + self._decoder.step(token)
        text, stop, self._undecided = split_at(decoded, self._markup_stops)
        yield from self._read(text)
        if stop:
            self._whole = True
            yield from self._flush()
            self.stop_string = self.stop_string or self._markup_stops[stop]

    def finish(self) -> Iterator[Event]:
        """Give up whatever was held back."""
        yield from self._read(self._undecided + self._decoder.flush())
        yield from self._flush()

    def _read(self, more: str) -> Iterator[Event]:
        self._unread += self._mended(more)
        while not self.stopped:
            markers = self._turns[self._part]
            text, marker, self._unread = split_at(self._unread, markers)
            # The line breaks on either side of a marker belong to the markup.
            kept = text.rstrip("\n") if markers else text
            yield from self._take(kept)
            if marker is None:
                self._unread = text[len(kept) :] + self._unread
                return
            yield from self._end_part(whole=self._part is Part.CALLS)
            self._gap = "" if self._after_marker else text[len(kept) :]
            self._part, self._opening = markers[marker], marker
            self._after_marker = self._part not in (Part.CALLS, Part.UNSURE)

    def _mended(self, more: str) -> str:
        text, slip, rest = split_at(self._unmended + more, self._slips)
        self._unmended = "" if slip else rest
        return text + self._slips[slip] + self._mended(rest) if slip else text

    def _flush(self) -> Iterator[Event]:
        self._unread, self._unmended = self._unread + self._unmended, ""
        if not self.stopped:
            yield from self._take(self._unread)
            yield from self._end_part(self._whole)
        if self._unsaid and not self.stopped:
            yield Answer(self._unsaid)

    def _take(self, text: str) -> Iterator[Event]:
        if not (text := text.lstrip("\n") if self._after_marker else text):
            return
        self._after_marker = False
        if self._part in (Part.CALLS, Part.UNSURE):
            self._calls.append(text)
        elif self._part is Part.ANSWER:
            yield from self._answer(text)
        elif self._part is Part.REASONING and (shown := self._controls.show(text)):
            yield Reasoning(shown)

    def _answer(self, text: str) -> Iterator[Event]:
        if self.stopped:
            return
        said, stop, self._unsaid = split_at(self._unsaid + self._controls.show(text), self._stop)
        self.stop_string = stop
        if said:
            yield Answer(said)

    def _end_part(self, whole: bool) -> Iterator[Event]:
        """Parse the calls. One that is cut short, unreadable or of no offered tool stays text."""
        text, self._calls = "".join(self._calls), []
        written = self._gap + self._opening + text
        if self._part is Part.CALLS:
            for found in (whole and self._find_calls(text)) or [written]:
                yield from self._answer(found) if isinstance(found, str) else [found]
        elif self._part is Part.UNSURE:
            yield from self._settle(written, whole)

    def _settle(self, text: str, whole: bool) -> Iterator[Event]:
        """A model that ends its reply with calls has forgotten to close its reasoning."""
        events: list[Event] = []
        if whole:
            other = copy.copy(self)
            other._part, other._unread, other._unsaid = Part.ANSWER, "", ""
            other._calls, other._stop = [], ()
            events = [*other._read(text), *other._flush()]
        first = next((at for at, event in enumerate(events) if isinstance(event, ToolCall)), None)
        if first is None:
            yield Reasoning(self._controls.show(text))
            return
        for at, event in enumerate(events):
            if isinstance(event, Answer):
                yield from [Reasoning(event.text)] if at < first else self._answer(event.text)
            else:
                yield event

    def _find_calls(self, text: str) -> list[ToolCall | str]:
        """The calls, with any answer around them. The model may have only mentioned the marker."""
        if found := self._parse(self._opening, text):
            return found
        for opening, part in self._turns[Part.ANSWER].items():
            before, is_found, after = text.rpartition(opening)
            if part is Part.CALLS and is_found and (found := self._parse(opening, after)):
                return [self._gap + self._opening + before.rstrip("\n"), *found]
        return []

    def _parse(self, opening: str, text: str) -> list[ToolCall | str]:
        assert self._read_calls
        text = self._controls.quote_unmarked(opening + text if opening == self._bare_call else text)
        try:
            found = [self._deliverable(item) for item in self._read_calls(text, self._schemas)]
        except (ValueError, RecursionError):
            return []
        return found if any(isinstance(item, ToolCall) for item in found) else []

    def _deliverable(self, item: Call | str) -> ToolCall | str:
        if isinstance(item, str):
            return self._controls.mark(item).replace(QUOTE, "")
        name, values = item
        if name not in self._schemas:
            name = name.strip().removeprefix("functions.")
        if name not in self._schemas or not isinstance(values, dict):
            raise ValueError("no such call was offered")
        values = conformed(values, self._schemas, name)
        arguments = json.dumps(values, ensure_ascii=False, allow_nan=False)
        # Encoding refuses a lone surrogate, which JSON's escapes can spell.
        return ToolCall(name, arguments.replace(QUOTE, "").encode().decode())
