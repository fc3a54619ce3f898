"""A model's tokenizer, and the streaming decoder on top of it."""

import codecs
import re
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping

from lumabri.engine.text.controls import CUT, MARK, QUOTE, Controls
from lumabri.errors import BadInput


class Vocabulary(ABC):
    """Text to token ids, and each id to its bytes. Any thread may use it."""

    strips_first_space = False  # SentencePiece puts a space before the first word

    def __init__(self, control_ids: Mapping[str, int], hidden: Iterable[str]) -> None:
        self.control_ids = control_ids
        self.controls = Controls(control_ids, hidden)
        self.spellings = {token: spelling for spelling, token in control_ids.items()}

    @abstractmethod
    def piece(self, token: int) -> bytes:
        """A token's bytes; none for the ids with which models pad their vocabulary."""

    @abstractmethod
    def encode_text(self, text: str) -> list[int]:
        """Ids for `text`, with no control token among them."""

    def encode_document(self, text: str) -> list[int]:
        """Ids as the publisher's tokenizer gives them: its opening token, and controls as such."""
        return self.encode_prompt(text)

    def encode_prompt(self, prompt: str) -> list[int]:
        """Ids for a conversation that was written out of quoted messages."""
        ids = []
        for index, part in enumerate(self.controls.split(prompt)):
            if index % 2:
                ids.append(self.control_ids[part])
            else:
                for run in filter(None, part.replace(QUOTE, "").split(CUT)):
                    ids += self.encode_text(run)
        return ids


class Decoder:
    """Turns ids into text as they come, holding back a character until it is whole."""

    def __init__(self, vocabulary: Vocabulary, continues: bool = False) -> None:
        self._vocabulary = vocabulary
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._strip = vocabulary.strips_first_space and not continues

    def step(self, token: int) -> str:
        """The text that `token` completes. A control token comes with its `MARK`."""
        if spelling := self._vocabulary.spellings.get(token):
            return self.flush() + MARK + spelling
        piece = self._vocabulary.piece(token)
        strip, self._strip = self._strip, False
        return self._utf8.decode(piece.removeprefix(b" ") if strip else piece)

    def flush(self) -> str:
        return self._utf8.decode(b"", final=True)


# Byte-level BPE spells printable bytes as themselves, and the others from U+0100 upwards.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}

# Publishers leave some of their markup, such as `<think>`, without the `special` flag.
_MARKUP = re.compile(r"<.+>|｜.+｜")


class JsonVocabulary(Vocabulary):
    """`tokenizer.json`: byte-level BPE, or SentencePiece's with byte fallback."""

    def __init__(self, source: bytes) -> None:
        import tokenizers

        try:
            tokenizer = tokenizers.Tokenizer.from_str(source.decode())
            tokenizer.padding = tokenizer.truncation = None
            self._tokenizer = tokenizer.compile()
        except ValueError as error:
            raise BadInput(f"tokenizer.json is not valid: {error}; fetch it again") from None
        added = self._tokenizer.added_tokens
        self._added = {token: entry.content.encode() for token, entry in added.items()}
        special = {entry.content for entry in added.values() if entry.special}
        controls = {
            entry.content: token
            for token, entry in added.items()
            if entry.content and (entry.special or _MARKUP.fullmatch(entry.content))
        }
        super().__init__(controls, hidden=special)

        # Only special tokens can be encoded as text. Compiling again is slow, and seldom needed.
        self._unflagged = [spelling for spelling in controls if spelling not in special]
        self._editable = tokenizer if self._unflagged else None
        self._text_tokenizer = self._tokenizer
        self._lock = threading.Lock()

        decoder = repr(tokenizer.decoder)
        self._byte_level = "ByteLevel" in decoder
        # Gemma's tokenizer is the kind that puts no space there, and so takes none away.
        self.strips_first_space = bool(re.search(r'Strip|prepend_scheme="(first|always)"', decoder))
        if not self._byte_level and "▁" not in decoder:
            raise BadInput(
                f"tokenizer.json has the decoder {decoder[:80]}, which is not implemented; "
                "use a model with a byte-level or SentencePiece tokenizer"
            )

    def piece(self, token: int) -> bytes:
        if token in self._added:
            return self._added[token]
        spelling = self._tokenizer.id_to_token(token) or ""
        if self._byte_level:
            whole = all(character in BYTE_OF for character in spelling)
            return bytes(map(BYTE_OF.__getitem__, spelling)) if whole else spelling.encode()
        if byte := re.fullmatch("<0x([0-9A-F]{2})>", spelling):
            return bytes.fromhex(byte[1])
        return spelling.replace("▁", " ").encode()

    def encode_text(self, text: str) -> list[int]:
        with self._lock:
            if self._editable and any(spelling in text for spelling in self._unflagged):
                self._editable.add_special_tokens(self._unflagged)
                self._text_tokenizer, self._editable = self._editable.compile(), None
        return self._text_tokenizer.encode(
            text, add_special_tokens=False, encode_special_tokens=True
        ).ids

    def encode_document(self, text: str) -> list[int]:
        return self._tokenizer.encode(text).ids

    def encode_prompt(self, prompt: str) -> list[int]:
        if QUOTE in prompt or CUT in prompt:
            return super().encode_prompt(prompt)
        # In one piece, so that the tokenizer's own rules for the space around a token apply.
        return self._tokenizer.encode(prompt, add_special_tokens=False).ids
