"""A reply as a response, or as the events that build one."""

import secrets
import time
from collections.abc import AsyncIterator, Iterator
from itertools import count

from pydantic_core import from_json, to_json

from lumabri.api.bodies import Json
from lumabri.api.errors import ApiError
from lumabri.api.opaque import wrap_reasoning
from lumabri.api.responses.items import full_name, item_id
from lumabri.api.responses.requests import ResponseRequest
from lumabri.api.responses.store import Access, StoredResponse
from lumabri.api.translation import Output, Writer
from lumabri.api.wording import describe_score, describe_summary, named_event
from lumabri.engine.reply import Summary
from lumabri.engine.text.events import Answer, Reasoning, Scored, ToolCall

_MESSAGE, _REASONING = "output_text", "reasoning_text"  # An item is known by the type of its part.


class ResponseWriter(Writer):
    def __init__(self, asked: ResponseRequest, history: list[Json], access: Access) -> None:
        self._echo = to_json(asked.echo())
        self._history = to_json(history) if asked.store else None
        access.store.hold(access, len(self._echo) + len(self._history or b""))
        self._access = access
        self._with_ids = asked.return_token_ids
        self._wraps_reasoning = "reasoning.encrypted_content" in asked.include
        self._grouped_tools = {
            full_name(tool.namespace, tool.name): {"namespace": tool.namespace, "name": tool.name}
            for tool in asked.offered_tools()
            if tool.namespace
        }
        self._id, self._created, self._model = f"resp_{secrets.token_hex(16)}", int(time.time()), ""
        self._numbers = count()
        self._items: list[Json] = []  # These are finished.
        self._open_part: str | None = None
        self._pieces: list[str] = []  # of the open item's text
        self._scores: list[Json] = []  # of the open item's tokens
        self._unsent_scores: list[Json] = []  # These wait for the text that their tokens make.

    async def whole(self, output: Output) -> Json:
        async for event in self._events(output):
            last = event
        return dict(last["response"])

    async def stream(self, output: Output) -> AsyncIterator[str]:
        async for event in self._events(output):
            yield self._frame(event)

    def keep_alive(self) -> str:
        """Codex gives up on a stream without events, whatever comments it has."""
        return self._frame(self._status_event("in_progress"))

    def failure(self, error: ApiError) -> str:
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        cause = {"code": code, "message": error.message}
        return self._frame(self._status_event("failed", error=cause))

    def _frame(self, event: Json) -> str:
        return named_event(event | {"sequence_number": next(self._numbers)})

    async def _events(self, output: Output) -> AsyncIterator[Json]:
        self._model = output.model
        yield self._status_event("in_progress") | {"type": "response.created"}
        yield self._status_event("in_progress")
        async for item in output.items:
            match item:
                case Scored():
                    self._unsent_scores.append(describe_score(item))
                    continue
                case Answer(text):
                    events = self._extend(_MESSAGE, text)
                case Reasoning(text):
                    events = self._extend(_REASONING, text)
                case ToolCall():
                    events = self._call(item)
                case Summary():
                    events = self._finish(item)
            for event in events:
                yield event

    def _extend(self, part: str, text: str) -> Iterator[Json]:
        if part != self._open_part:
            yield from self._close()
            self._open_part, self._pieces, self._scores = part, [], []
            yield self._item_event("added", self._text_item("in_progress", []))
            yield self._part_event("content_part.added", part=self._part(""))
        scores, self._unsent_scores = self._unsent_scores, []
        self._pieces.append(text)
        self._scores += scores
        yield self._part_event(f"{part}.delta", delta=text, **self._logprobs(scores))

    def _close(self, status: str = "completed") -> Iterator[Json]:
        if not self._open_part:
            return
        text = "".join(self._pieces)
        part = self._part(text)
        item = self._text_item(status, [part])
        if self._open_part == _REASONING and self._wraps_reasoning:
            item["encrypted_content"] = wrap_reasoning(text)
        yield self._part_event(f"{self._open_part}.done", text=text, **self._logprobs(self._scores))
        yield self._part_event("content_part.done", part=part)
        yield self._item_event("done", item)
        self._items.append(item)
        self._open_part = None

    def _call(self, call: ToolCall) -> Iterator[Json]:
        yield from self._close()
        self._unsent_scores = []
        item = {"type": "function_call", "id": self._item_id("fc"), "call_id": call.id}
        item |= self._grouped_tools.get(call.name, {"name": call.name})
        yield self._item_event("added", item | {"arguments": "", "status": "in_progress"})
        place = {"item_id": item["id"], "output_index": len(self._items)}
        kind = "response.function_call_arguments"
        yield {"type": f"{kind}.delta", **place, "delta": call.arguments}
        yield {"type": f"{kind}.done", **place, "name": item["name"], "arguments": call.arguments}
        item |= {"arguments": call.arguments, "status": "completed"}
        yield self._item_event("done", item)
        self._items.append(item)

    def _finish(self, summary: Summary) -> Iterator[Json]:
        is_cut = summary.finish_reason == "length"
        if not (summary.text or summary.tool_calls or (is_cut and summary.reasoning)):
            yield from self._extend(_MESSAGE, "")  # Agents go on asking until there is a message.
        status = "incomplete" if is_cut else "completed"
        yield from self._close(status)
        event = self._status_event(
            status,
            incomplete_details={"reason": "max_output_tokens"} if is_cut else None,
            completed_at=None if is_cut else int(time.time()),
            usage=_usage(summary),
            lumabri=describe_summary(summary, self._with_ids),
        )
        if self._history is not None:
            output = tuple(to_json(_without_scores(item)) for item in self._items)
            stored = StoredResponse(to_json(event["response"]), self._history, output)
            self._access.store.put(self._access.user, self._id, stored)
        yield event

    def _status_event(self, status: str, **fields: object) -> Json:
        response = {
            "id": self._id,
            "object": "response",
            "created_at": self._created,
            "model": self._model,
            "status": status,
            "output": list(self._items),
            **dict.fromkeys(("error", "incomplete_details", "usage")),
            **from_json(self._echo),
        }
        return {"type": f"response.{status}", "response": response | fields}

    def _item_id(self, prefix: str) -> str:
        return item_id(prefix, self._id, len(self._items))

    def _open_id(self) -> str:
        return self._item_id("msg" if self._open_part == _MESSAGE else "rs")

    def _text_item(self, status: str, content: list[Json]) -> Json:
        item = {"id": self._open_id(), "status": status, "content": content}
        if self._open_part == _MESSAGE:
            return {"type": "message", "role": "assistant", **item}
        return {"type": "reasoning", "summary": [], **item}

    def _part(self, text: str) -> Json:
        notes: Json = {"annotations": []} if self._open_part == _MESSAGE else {}
        return {"type": self._open_part, "text": text, **notes, **self._logprobs(self._scores)}

    def _logprobs(self, scores: list[Json]) -> Json:
        return {"logprobs": list(scores)} if self._open_part == _MESSAGE else {}

    def _item_event(self, step: str, item: Json) -> Json:
        kind = f"response.output_item.{step}"
        return {"type": kind, "output_index": len(self._items), "item": item}

    def _part_event(self, name: str, **fields: object) -> Json:
        place = {"item_id": self._open_id(), "output_index": len(self._items), "content_index": 0}
        return {"type": f"response.{name}", **place, **fields}


def _without_scores(item: Json) -> Json:
    if item["type"] != "message":
        return item
    return item | {"content": [part | {"logprobs": []} for part in item["content"]]}


def _usage(summary: Summary) -> Json:
    prompt, reply = len(summary.prompt_ids), len(summary.token_ids)
    return {
        "input_tokens": prompt,
        "input_tokens_details": {"cached_tokens": summary.reused, "cache_write_tokens": 0},
        "output_tokens": reply,
        "output_tokens_details": {"reasoning_tokens": summary.reasoning_tokens},
        "total_tokens": prompt + reply,
    }
