"""One request to a Colibri engine, from SUBMIT to DONE."""

import codecs
from collections.abc import Iterator
from dataclasses import dataclass

from lumabri.engine.text.events import Answer, Reasoning
from lumabri.mount.colibri.process import EngineProcess, Frame
from lumabri.mount.colibri.prompts import Prompt


@dataclass(frozen=True)
class EngineStats:
    tokens: int
    tok_s: float
    prompt_tokens: int


class EngineReply:
    """Iterate for the text as it comes. It is raw: a terminal must make it inert."""

    def __init__(self, process: EngineProcess, request: int, prompt: Prompt) -> None:
        self.text = ""
        self.finish_reason = "cancelled"  # until the engine says "stop" or "length"
        self.stats: EngineStats | None = None
        self._process = process
        self._request = request
        self._prompt = prompt
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._cancelled = False
        self._ended = False

    def __iter__(self) -> Iterator[str]:
        while not (self._ended or self._cancelled):
            frame = self._receive()
            if frame.kind == "DONE":
                self._finish(frame.body)
            elif frame.kind == "ERROR" and not self._cancelled:
                raise self._process.failure(f"answered {frame.body.decode(errors='replace')}")
            data = frame.body if frame.kind == "DATA" else b""
            if text := self._utf8.decode(data, final=frame.kind == "DONE"):
                self.text += text
                yield text

    def events(self) -> Iterator[Answer | Reasoning]:
        """The same text, without its markup."""
        return self._prompt.divide(self)

    def cancel(self) -> None:
        """From any thread. Iteration ends at once, even if the engine is busy with the prompt."""
        if not (self._ended or self._cancelled):
            self._cancelled = True
            self._process.wake()
            self._process.send(b"CANCEL %d\n" % self._request)

    close = cancel

    def drain(self) -> None:
        """Wait until the engine has left this request, and so can take another."""
        self.cancel()
        while not self._ended:
            self._receive()

    def _receive(self) -> Frame:
        frame = self._process.receive()
        # An engine that cannot parse a request does not know its number, and answers for 0.
        if frame.request != self._request and (frame.kind, frame.request) != ("ERROR", 0):
            return Frame("WAKE")
        self._ended = frame.kind in ("DONE", "ERROR")
        return frame

    def _finish(self, line: bytes) -> None:
        try:
            _, tokens, tok_s, _, _, prompt_tokens, limited, *_ = line.split()
            self.stats = EngineStats(int(tokens), float(tok_s), int(prompt_tokens))
        except ValueError:
            raise self._process.failure("ended its reply with a malformed DONE line") from None
        self.finish_reason = "stop" if limited == b"0" else "length"
