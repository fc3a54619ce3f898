"""A reply as Ollama's one object, or as its lines of JSON."""

import datetime
import json
import time
from collections.abc import AsyncIterator, Sequence

from lumabri.api.bodies import Json
from lumabri.api.errors import ApiError
from lumabri.api.ollama.requests import OllamaChat, OllamaGenerate, OllamaRequest
from lumabri.api.translation import Item, Output, Writer
from lumabri.api.wording import describe_score, describe_summary
from lumabri.engine.reply import Summary
from lumabri.engine.text.events import Answer, Reasoning, Scored, ToolCall


def error_body(error: ApiError) -> Json:
    return {"error": error.message}


def timestamp(seconds: float) -> str:
    return datetime.datetime.fromtimestamp(seconds, datetime.UTC).isoformat()


class OllamaWriter(Writer):
    media_type = "application/x-ndjson"

    def __init__(self, asked: OllamaRequest) -> None:
        self._is_chat, self._with_ids = isinstance(asked, OllamaChat), asked.return_token_ids
        self._with_context = isinstance(asked, OllamaGenerate) and not asked.raw
        self._model = ""
        self._began_ns = time.monotonic_ns()
        self._call_count = 0

    def loaded(self, model: str) -> Json:
        """The whole response to a request that is empty."""
        self._model = model
        return self._chunk([]) | {"done": True, "done_reason": "load"}

    async def whole(self, output: Output) -> Json:
        self._model = output.model
        return self._chunk([item async for item in output.items])

    async def stream(self, output: Output) -> AsyncIterator[str]:
        self._model = output.model
        pending: list[Item] = []  # Scores wait for the text that their tokens make.
        async for item in output.items:
            pending.append(item)
            if not isinstance(item, Scored):
                yield _line(self._chunk(pending))
                pending = []

    def keep_alive(self) -> str:
        """Clients parse every line, even an empty one."""
        return _line(self._chunk([]))

    def failure(self, error: ApiError) -> str:
        return _line(error_body(error))

    def _chunk(self, items: Sequence[Item]) -> Json:
        text = "".join(item.text for item in items if isinstance(item, Answer))
        optional = {
            "thinking": "".join(item.text for item in items if isinstance(item, Reasoning)),
            "tool_calls": [self._call(item) for item in items if isinstance(item, ToolCall)],
        }
        said = {name: value for name, value in optional.items() if value}
        chunk: Json = {"model": self._model, "created_at": timestamp(time.time()), "done": False}
        if self._is_chat:
            chunk["message"] = {"role": "assistant", "content": text, **said}
        else:
            chunk |= {"response": text, **said}
        if scores := [describe_score(item) for item in items if isinstance(item, Scored)]:
            chunk["logprobs"] = scores
        if items and isinstance(items[-1], Summary):
            chunk |= self._totals(items[-1])
        return chunk

    def _call(self, call: ToolCall) -> Json:
        function = {"name": call.name, "arguments": json.loads(call.arguments)}
        self._call_count += 1
        return {"id": call.id, "function": {"index": self._call_count - 1, **function}}

    def _totals(self, summary: Summary) -> Json:
        context = {"context": summary.prompt_ids + summary.token_ids} if self._with_context else {}
        return context | {
            "done": True,
            "done_reason": "length" if summary.finish_reason == "length" else "stop",
            "total_duration": time.monotonic_ns() - self._began_ns,
            "load_duration": 0,
            "prompt_eval_count": len(summary.prompt_ids),
            "prompt_eval_duration": round(summary.prefill_s * 1e9),
            "eval_count": len(summary.token_ids),
            "eval_duration": round(summary.decode_s * 1e9),
            "lumabri": describe_summary(summary, self._with_ids),
        }


def _line(value: Json) -> str:
    return json.dumps(value) + "\n"
