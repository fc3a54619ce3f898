"""What an engine is sent, and how its reply divides into reasoning and answer."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from lumabri.engine.packing.colibri.conversation import TEMPLATE_FILES, missing_files
from lumabri.engine.text.controls import CUT, QUOTE
from lumabri.engine.text.dialect import Part, Turns, think_tags
from lumabri.engine.text.events import Answer, Reasoning
from lumabri.engine.text.format import ChatFormat, Unsupported
from lumabri.engine.text.messages import Conversation
from lumabri.engine.text.reader import first_part, split_at
from lumabri.limits import MAX_HEADER_BYTES
from lumabri.store.source import ByteSource, Extent


class Prompt(NamedTuple):
    data: bytes
    turns: Turns
    first_part: Part

    def divide(self, pieces: Iterable[str]) -> Iterator[Answer | Reasoning]:
        """The engine gives text and no tokens, so any text that spells a marker is taken for it."""
        part, unread, is_empty = self.first_part, "", False
        for piece in pieces:
            unread += piece
            while True:
                markers = {m: to for m, to in self.turns.get(part, {}).items() if to != Part.CALLS}
                text, marker, unread = split_at(unread, markers)
                if text := text.lstrip("\n") if is_empty else text:
                    is_empty = False
                    yield from _events(part, text)
                if marker is None:
                    break
                part, is_empty = markers[marker], True
        yield from _events(part, unread)


def open_format(files: ByteSource, config: Mapping[str, Any]) -> ChatFormat:
    """With the family's template, if the container has none."""
    sizes = {name: files.sizes[name] for name in TEMPLATE_FILES if name in files.sizes}
    found = {n: files.read(Extent(n, 0, min(size, MAX_HEADER_BYTES))) for n, size in sizes.items()}
    completed = _WithFiles(files, missing_files(config["model_type"], found))
    return ChatFormat(completed, config["model_type"], config)


def from_template(text_format: ChatFormat, conversation: Conversation) -> Prompt:
    prompt = text_format.write(conversation)
    # The engine tokenises for itself. Only a character inside it, here a zero-width space,
    # can keep text that spells a control token from becoming one.
    data = prompt.replace(QUOTE, "\u200b").replace(CUT, "").encode()
    return Prompt(data, text_format.dialect.turns, first_part(text_format, prompt)[0])


def as_records(conversation: Conversation) -> Prompt:
    """For Kimi's engine. The last says whether to reason, which it ends with `</think>`."""
    if conversation.effort:
        raise Unsupported("thinking", "Kimi's engine has no reasoning efforts; use on or off")
    texts = ((m["role"].encode(), m["content"].encode()) for m in conversation.messages)
    records = b"".join(b"M %s %d\n%s" % (role, len(text), text) for role, text in texts)
    reasons = bool(conversation.thinking)
    data = b"K3CHAT1\n%sG %d\n" % (records, reasons)
    return Prompt(data, think_tags(), Part.REASONING if reasons else Part.ANSWER)


def _events(part: Part, text: str) -> Iterator[Answer | Reasoning]:
    if text and part is not Part.HEADER:
        yield Reasoning(text) if part is Part.REASONING else Answer(text)


class _WithFiles:
    """A `ByteSource` with a few more files."""

    def __init__(self, files: ByteSource, more: Mapping[str, bytes]) -> None:
        self._files, self._more = files, more
        self.sizes = {**files.sizes, **{name: len(data) for name, data in more.items()}}

    @property
    def root(self) -> bytes:
        return self._files.root

    def read(self, extent: Extent) -> bytes:
        if extent.file in self._more:
            return self._more[extent.file][extent.offset : extent.offset + extent.size]
        return self._files.read(extent)

    def close(self) -> None:
        """The files are their opener's to close."""
