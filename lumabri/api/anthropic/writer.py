"""A reply as Anthropic's message, or as the events that build one."""

import json
import secrets
from collections.abc import AsyncIterator, Iterator

from lumabri.api.anthropic.requests import MessageRequest
from lumabri.api.bodies import Json
from lumabri.api.errors import ApiError
from lumabri.api.opaque import wrap_reasoning
from lumabri.api.translation import Output, Writer
from lumabri.api.wording import describe_summary, named_event
from lumabri.engine.reply import Summary
from lumabri.engine.text.events import Answer, Reasoning, ToolCall

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


def error_body(error: ApiError) -> Json:
    # Clients know a full context by these words, and then shorten the conversation.
    opening = "prompt is too long: " if error.code == "context_length_exceeded" else ""
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": opening + error.message}}


class MessageWriter(Writer):
    def __init__(self, asked: MessageRequest) -> None:
        self._max_tokens, self._with_ids = asked.max_tokens, asked.return_token_ids
        self._shows_thinking = asked.shows_thinking
        self._message: Json = {}
        self._blocks: list[Json] = []  # These are finished.
        self._open_type: str | None = None
        self._pieces: list[str] = []  # of the open block's text

    async def whole(self, output: Output) -> Json:
        async for _ in self._events(output):
            pass
        return self._message

    async def stream(self, output: Output) -> AsyncIterator[str]:
        async for event in self._events(output):
            yield named_event(event)

    def keep_alive(self) -> str:
        return named_event({"type": "ping"})

    def failure(self, error: ApiError) -> str:
        return named_event(error_body(error))

    async def _events(self, output: Output) -> AsyncIterator[Json]:
        self._message = {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": output.model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": {"input_tokens": output.prompt_tokens, "output_tokens": 0},
        }
        yield {"type": "message_start", "message": self._message}
        async for item in output.items:
            match item:
                case Answer(text):
                    events = self._extend("text", text)
                case Reasoning(text):
                    events = self._extend("thinking", text)
                case ToolCall():
                    events = self._call(item)
                case Summary():
                    events = self._finish(item)
                case _:
                    continue
            for event in events:
                yield event

    def _extend(self, kind: str, text: str) -> Iterator[Json]:
        if kind != self._open_type:
            yield from self._close()
            self._open_type, self._pieces = kind, []
            signature = {"signature": ""} if kind == "thinking" else {}
            yield self._event("start", content_block={"type": kind, kind: ""} | signature)
        self._pieces.append(text)
        if kind == "text" or self._shows_thinking:
            yield self._event("delta", delta={"type": f"{kind}_delta", kind: text})

    def _close(self) -> Iterator[Json]:
        kind, self._open_type, text = self._open_type, None, "".join(self._pieces)
        if kind == "text":
            yield self._stop({"type": "text", "text": text})
        elif kind == "thinking":
            shown, hidden = (text, "") if self._shows_thinking else ("", text)
            signature = wrap_reasoning(hidden)
            yield self._event("delta", delta={"type": "signature_delta", "signature": signature})
            yield self._stop({"type": "thinking", "thinking": shown, "signature": signature})

    def _call(self, call: ToolCall) -> Iterator[Json]:
        yield from self._close()
        block = {"type": "tool_use", "id": call.id, "name": call.name}
        yield self._event("start", content_block=block | {"input": {}})
        yield self._event(
            "delta", delta={"type": "input_json_delta", "partial_json": call.arguments}
        )
        yield self._stop(block | {"input": json.loads(call.arguments)})

    def _finish(self, summary: Summary) -> Iterator[Json]:
        yield from self._close()
        reason = self._stop_reason(summary)
        sequence = summary.stop_string if reason == "stop_sequence" else None
        delta = {"stop_reason": reason, "stop_sequence": sequence}
        usage = {
            "input_tokens": len(summary.prompt_ids) - summary.reused,
            "cache_read_input_tokens": summary.reused,
            "cache_creation_input_tokens": 0,
            "output_tokens": len(summary.token_ids),
            "output_tokens_details": {"thinking_tokens": summary.reasoning_tokens},
        }
        totals = {"usage": usage, "lumabri": describe_summary(summary, self._with_ids)}
        self._message |= {"content": self._blocks, **delta, **totals}
        yield {"type": "message_delta", "delta": delta, **totals}
        yield {"type": "message_stop"}

    def _stop_reason(self, summary: Summary) -> str:
        if summary.finish_reason == "length":
            is_all = len(summary.token_ids) == self._max_tokens
            return "max_tokens" if is_all else "model_context_window_exceeded"
        if summary.finish_reason == "tool_calls":
            return "tool_use"
        return "stop_sequence" if summary.stop_string else "end_turn"

    def _stop(self, block: Json) -> Json:
        event = self._event("stop")
        self._blocks.append(block)
        return event

    def _event(self, step: str, **fields: Json) -> Json:
        return {"type": f"content_block_{step}", "index": len(self._blocks), **fields}
