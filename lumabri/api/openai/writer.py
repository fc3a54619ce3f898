"""A reply in OpenAI's words: as one object, or as a stream of chunks."""

import json
import secrets
import time
from abc import abstractmethod
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Sequence
from itertools import accumulate

from lumabri.api.bodies import Json
from lumabri.api.errors import ApiError
from lumabri.api.openai.requests import Style
from lumabri.api.translation import Output, Writer
from lumabri.api.wording import describe_score, describe_summary, spelling
from lumabri.engine.reply import Summary
from lumabri.engine.text.events import Answer, Echo, Event, Reasoning, Scored, ToolCall

_DONE = "data: [DONE]\n\n"


class _ChoiceWriter(Writer):
    """Writes one response. The two endpoints differ only in their names, and in a choice."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, style: Style) -> None:
        self.style = style
        self._tokens = Counter[str]()
        self._head = {
            "id": f"{self.id_prefix}-{secrets.token_hex(12)}",
            "created": int(time.time()),
        }

    @abstractmethod
    def choice(self, index: int, events: Sequence[Event]) -> Json:
        """One reply's events since the last call, as a choice."""

    async def whole(self, output: Output) -> Json:
        self._name_model(output)
        events, choices = defaultdict[int, list[Event]](list), {}
        async for index, item in output.choices:
            if isinstance(item, Summary):
                choices[index] = self._finish(index, events.pop(index, []), item)
            else:
                events[index].append(item)
        ordered = [choices[index] for index in sorted(choices)]
        # A response describes its reply, and where there are several, each choice does its own.
        summary = ordered[0]["lumabri"] if len(ordered) > 1 else ordered[0].pop("lumabri")
        return self._wrap(ordered) | {"lumabri": summary, "usage": self._usage()}

    async def stream(self, output: Output) -> AsyncIterator[str]:
        self._name_model(output)
        pending = defaultdict[int, list[Event]](list)  # Scores wait for the text of their tokens.
        progress = output.progress if self.style.progress else None
        async for coming in progress.among(output.choices) if progress else output.choices:
            if isinstance(coming, dict):
                nothing = {"index": 0, **self.choice(0, []), "finish_reason": None}
                yield _data(self._wrap([nothing]) | coming)
                continue
            index, item = coming
            if isinstance(item, Summary):
                last = self._finish(index, pending.pop(index, []), item)
                summary = last.pop("lumabri")
                yield _data(self._wrap([last]) | {"lumabri": summary})
                continue
            pending[index].append(item)
            if not isinstance(item, Scored):
                choice = self.choice(index, pending.pop(index))
                yield _data(self._wrap([{"index": index, **choice, "finish_reason": None}]))
        if self.style.include_usage:
            yield _data(self._wrap([]) | {"usage": self._usage()})
        yield _DONE

    def failure(self, error: ApiError) -> str:
        return _data(error.body()) + _DONE

    def _name_model(self, output: Output) -> None:
        self._head |= {"model": output.model, "system_fingerprint": output.fingerprint}

    def _finish(self, index: int, events: list[Event], summary: Summary) -> Json:
        """A reply's last choice, with its summary. A prompt counts once, whatever `n` is."""
        self._tokens["completion"] += len(summary.token_ids)
        if index % self.style.n == 0:
            self._tokens.update(prompt=len(summary.prompt_ids), cached=summary.reused)
        shown = describe_summary(summary, self.style.token_ids)
        choice = self.choice(index, events)
        return {"index": index, **choice, "finish_reason": summary.finish_reason, "lumabri": shown}

    def _wrap(self, choices: list[Json]) -> Json:
        kind = self.chunk_object if self.style.stream else self.whole_object
        return self._head | {"object": kind, "choices": choices}

    def _usage(self) -> Json:
        prompt, completion = self._tokens["prompt"], self._tokens["completion"]
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": self._tokens["cached"]},
        }


class ChatWriter(_ChoiceWriter):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, style: Style) -> None:
        super().__init__(style)
        self._calls = dict[int, int]()  # Each reply that has begun has made so many.

    def choice(self, index: int, events: Sequence[Event]) -> Json:
        stream, calls = self.style.stream, []
        has_begun, count = index in self._calls, self._calls.get(index, 0)
        for event in events:
            if isinstance(event, ToolCall):
                calls.append(event.to_openai() | ({"index": count} if stream else {}))
                count += 1
        self._calls[index] = count
        fields = {
            # Clients join the strings of a stream, so the role must come only once.
            "role": None if has_begun else "assistant",
            "content": _join(events, Answer),
            "reasoning_content": _join(events, Reasoning),
            "tool_calls": calls,
        }
        message = {name: value for name, value in fields.items() if value}
        scores = [describe_score(event) for event in events if isinstance(event, Scored)]
        logprobs = {"content": scores} if scores else None
        if stream:
            return {"delta": message, "logprobs": logprobs}
        return {"message": {"content": None if calls else ""} | message, "logprobs": logprobs}


class CompletionWriter(_ChoiceWriter):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, style: Style) -> None:
        super().__init__(style)
        self._offsets = Counter[int]()  # Each reply's next token begins at this character.

    def choice(self, index: int, events: Sequence[Event]) -> Json:
        tokens = [event for event in events if isinstance(event, Scored | Echo)]
        *offsets, self._offsets[index] = accumulate(
            map(_chars, tokens), initial=self._offsets[index]
        )
        scores = [token.score if isinstance(token, Echo) else token for token in tokens]
        pieces = (token if isinstance(token, Echo) else token.token for token in tokens)
        logprobs = {
            "tokens": list(map(spelling, pieces)),
            "token_logprobs": [score and score.token.logprob for score in scores],
            "top_logprobs": [score and _likeliest(score) for score in scores],
            "text_offset": offsets,
        }
        text = _join(events, Echo) + _join(events, Answer)
        return {"text": text, "logprobs": logprobs if tokens and self.style.logprobs else None}


def _chars(token: Scored | Echo) -> int:
    if isinstance(token, Echo):
        return len(token.text)
    # A character belongs to the token that holds its first byte.
    return sum(byte & 0xC0 != 0x80 for byte in token.token.piece)


def _likeliest(score: Scored) -> dict[str, float]:
    """Where two tokens are spelled alike, the likelier stands for both."""
    likeliest = dict[str, float]()
    for each in (*score.top, score.token):
        likeliest.setdefault(spelling(each), each.logprob)
    return likeliest


def _join(events: Sequence[Event], kind: type[Answer | Reasoning | Echo]) -> str:
    return "".join(event.text for event in events if isinstance(event, kind))


def _data(value: Json) -> str:
    return f"data: {json.dumps(value)}\n\n"
