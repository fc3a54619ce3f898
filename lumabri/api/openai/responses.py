"""A reply in OpenAI's words: as one object, or as a stream of chunks."""

import json
import secrets
import time
from abc import abstractmethod
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import asdict
from itertools import accumulate

from lumabri.api.bodies import Json
from lumabri.api.dialect import Output, Writer
from lumabri.api.errors import ApiError
from lumabri.api.openai.requests import Style
from lumabri.engine.reply import Summary
from lumabri.engine.text.events import Answer, Event, Logprob, Reasoning, Scored, ToolCall

_DONE = "data: [DONE]\n\n"


class _ChoiceWriter(Writer):
    """Writes one response. The two endpoints differ only in their names, and in a choice."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, style: Style) -> None:
        self.style = style
        self._head = {
            "id": f"{self.id_prefix}-{secrets.token_hex(12)}",
            "created": int(time.time()),
        }

    @abstractmethod
    def choice(self, events: Sequence[Event]) -> Json:
        """The events since the last call, as a choice."""

    async def whole(self, output: Output) -> Json:
        self._name_model(output)
        *events, summary = [item async for item in output.items]
        assert isinstance(summary, Summary)
        choice = self.choice([event for event in events if not isinstance(event, Summary)])
        return self._wrap(choice, summary) | {"usage": _usage(summary)}

    async def stream(self, output: Output) -> AsyncIterator[str]:
        self._name_model(output)
        pending: list[Event] = []  # scores wait for the text that their tokens make
        async for item in output.items:
            if isinstance(item, Summary):
                for chunk in self._last_chunks(pending, item):
                    yield _data(chunk)
                continue
            pending.append(item)
            if not isinstance(item, Scored):
                yield _data(self._wrap(self.choice(pending)))
                pending = []
        yield _DONE

    def failure(self, error: ApiError) -> str:
        return _data(error.body()) + _DONE

    def _name_model(self, output: Output) -> None:
        self._head |= {"model": output.model, "system_fingerprint": output.fingerprint}

    def _last_chunks(self, pending: list[Event], summary: Summary) -> Iterator[Json]:
        yield self._wrap(self.choice(pending), summary)
        if self.style.include_usage:
            yield self._wrap({}) | {"choices": [], "usage": _usage(summary)}

    def _wrap(self, choice: Json, summary: Summary | None = None) -> Json:
        kind = self.chunk_object if self.style.stream else self.whole_object
        choice = {"index": 0, **choice, "finish_reason": summary and summary.finish_reason}
        wrapped = self._head | {"object": kind, "choices": [choice]}
        if summary:
            ids = () if self.style.token_ids else ("prompt_ids", "token_ids", "tools")
            omitted = ("text", "reasoning", "tool_calls", "finish_reason", *ids)
            wrapped["lumabri"] = {k: v for k, v in asdict(summary).items() if k not in omitted}
        return wrapped


class ChatWriter(_ChoiceWriter):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"
    _calls = 0
    _begun = False

    def choice(self, events: Sequence[Event]) -> Json:
        stream, calls = self.style.stream, []
        for event in events:
            if isinstance(event, ToolCall) and (self.style.parallel_tool_calls or not self._calls):
                calls.append(event.to_openai() | ({"index": self._calls} if stream else {}))
                self._calls += 1
        fields = {
            # Clients join the strings of a stream, so the role must come only once.
            "role": None if self._begun else "assistant",
            "content": _join(events, Answer),
            "reasoning_content": _join(events, Reasoning),
            "tool_calls": calls,
        }
        self._begun = True
        message = {name: value for name, value in fields.items() if value}
        scores = [
            _entry(event.token) | {"top_logprobs": [_entry(rival) for rival in event.top]}
            for event in events
            if isinstance(event, Scored)
        ]
        logprobs = {"content": scores} if scores else None
        if stream:
            return {"delta": message, "logprobs": logprobs}
        return {"message": {"content": None if calls else ""} | message, "logprobs": logprobs}


class CompletionWriter(_ChoiceWriter):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"
    _offset = 0

    def choice(self, events: Sequence[Event]) -> Json:
        scores = [event for event in events if isinstance(event, Scored)]
        # A character belongs to the token that holds its first byte.
        lengths = (sum(byte & 0xC0 != 0x80 for byte in score.token.piece) for score in scores)
        *offsets, self._offset = accumulate(lengths, initial=self._offset)
        logprobs = {
            "tokens": [_spelling(score.token) for score in scores],
            "token_logprobs": [score.token.logprob for score in scores],
            "top_logprobs": [
                {_spelling(each): each.logprob for each in (*score.top, score.token)}
                for score in scores
            ],
            "text_offset": offsets,
        }
        return {"text": _join(events, Answer), "logprobs": logprobs if scores else None}


def _join(events: Sequence[Event], kind: type[Answer | Reasoning]) -> str:
    return "".join(event.text for event in events if isinstance(event, kind))


def _spelling(token: Logprob) -> str:
    return token.piece.decode(errors="backslashreplace")


def _entry(token: Logprob) -> Json:
    return {"token": _spelling(token), "logprob": token.logprob, "bytes": list(token.piece)}


def _usage(summary: Summary) -> Json:
    prompt, completion = len(summary.prompt_ids), len(summary.token_ids)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": summary.reused},
    }


def _data(value: Json) -> str:
    return f"data: {json.dumps(value)}\n\n"
