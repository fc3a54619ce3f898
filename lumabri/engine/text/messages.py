"""Conversations in OpenAI's shape: checked, and brought to the one form that templates expect."""

import datetime
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from lumabri.engine.text.json_size import count_json_values
from lumabri.engine.text.results import order_results
from lumabri.errors import BadInput
from lumabri.limits import MAX_CONVERSATION_BYTES, MAX_JSON_VALUES, MAX_NESTING, MIB
from lumabri.settings import iso_date

Message = dict[str, Any]
Tool = dict[str, Any]


_ROLES = {role: role for role in ("system", "user", "assistant", "tool")}
_ROLES |= {"developer": "system", "function": "tool"}
_LONE_SURROGATE = re.compile("[\ud800-\udfff]")
_TOOL_NAME = re.compile(r"[\w.-]{1,128}", re.ASCII)

# A client may send one reasoning under several of these names, so the first that it has counts.
_REASONING_KEYS = (
    *("reasoning_content", "reasoning", "thinking"),
    *("reasoning_details", "thinking_blocks"),
)
_READ_KEYS = {"role", "content", "refusal", "name", "tool_call_id", "tool_calls", "function_call"}
_READ_KEYS |= {"tool_name", "prefix", "partial", *_REASONING_KEYS}
# These are for a client's or a provider's own books, and say nothing to a model.
_IGNORED_KEYS = {
    *("id", "type", "index", "status", "phase", "model", "timestamp", "created_at", "metadata"),
    *("annotations", "parsed", "cache_control", "provider_specific_fields", "extra_content"),
    *("finish_reason", "logprobs", "usage", "weight"),
}


class Unsupported(BadInput):
    """An option of `Model.chat` cannot be honoured, for this model or this conversation."""

    def __init__(self, option: str, message: str) -> None:
        super().__init__(message)
        self.option = option


@dataclass(frozen=True)
class Conversation:
    """Everything that decides a prompt.

    Every `content` is a string, and every call's `arguments` a dict. Tool results have the
    `name` of their call, and follow it, in the order of the calls.
    """

    messages: list[Message]
    tools: list[Tool]
    date: str
    thinking: bool | None = None  # None is the model's default
    effort: str | None = None
    continues: bool = False  # The last message is the beginning of the reply.
    options: dict[str, Any] = field(default_factory=dict)  # These are the template's variables.


def check_date(date: str | None) -> str:
    """By default, today in UTC."""
    try:
        return iso_date(str(date or datetime.datetime.now(datetime.UTC).date()))
    except ValueError as error:
        raise BadInput(f"the date is {date!r:.40}; {error}") from None


def check_text(text: str) -> str:
    """Half of a character, which JavaScript leaves when it cuts a string, becomes U+FFFD."""
    if not isinstance(text, str):
        raise BadInput(f"the text is {text!r:.40}; give a string")
    try:
        # In slices, since encoding takes up to four bytes a character while it works.
        slices = (text[at : at + MIB] for at in range(0, len(text), MIB))
        size_bytes = len(text) if text.isascii() else sum(len(part.encode()) for part in slices)
    except UnicodeEncodeError:
        return check_text(_LONE_SURROGATE.sub("\ufffd", text))
    if size_bytes > MAX_CONVERSATION_BYTES:
        raise BadInput(f"the text is over {MAX_CONVERSATION_BYTES >> 20} MiB; shorten it")
    return text


def map_strings(value: Any, change: Callable[[str], str], depth: int = 0) -> Any:
    """A copy of JSON-like data, with `change` applied to its keys and strings."""
    if depth > MAX_NESTING:
        raise BadInput(f"a message or tool is nested over {MAX_NESTING} deep; flatten it")
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {change(str(k)): map_strings(v, change, depth + 1) for k, v in value.items()}
    if isinstance(value, list | tuple):
        return [map_strings(item, change, depth + 1) for item in value]
    if value is None or isinstance(value, int | float):
        return value
    raise BadInput(f"a message or tool holds a {type(value).__name__}; use JSON's types")


def check_tools(tools: Sequence[Mapping[str, Any]]) -> list[Tool]:
    if not isinstance(tools, list | tuple):
        raise BadInput('tools is not a list; give a list like [{"function": {"name": …}}]')
    checked: list[Tool] = map_strings(tools, check_text)
    for index, tool in enumerate(checked):
        match tool:
            case {"function": {"name": str(name)}} if _TOOL_NAME.fullmatch(name):
                continue
        raise BadInput(
            f"tools[{index}] is not a named function; give function.name in letters, digits, _.-"
        )
    return checked


def check_messages(messages: Sequence[Mapping[str, Any]]) -> list[Message]:
    if not isinstance(messages, list | tuple) or not messages:
        raise BadInput('there are no messages; give a list like [{"role": "user", "content": …}]')
    arguments = _ArgumentsParser()
    checked = (
        _message(map_strings(given, check_text, 1), f"messages[{index}]", arguments)
        for index, given in enumerate(messages)
    )
    return list(order_results(checked))


class _ArgumentsParser:
    """Parses the arguments of one conversation's calls, which are JSON inside strings."""

    def __init__(self) -> None:
        self._value_count = 0

    def __call__(self, text: str) -> Any:
        """The text itself if it is not JSON."""
        self._value_count += count_json_values(text.encode())
        if self._value_count > MAX_JSON_VALUES:
            raise BadInput(
                f"the calls' arguments have over {MAX_JSON_VALUES} JSON values; "
                "shorten the conversation"
            )
        try:
            return map_strings(json.loads(text), check_text)
        except (ValueError, RecursionError):
            return text


def _message(given: Any, where: str, parse: _ArgumentsParser) -> Message:
    role = given.get("role") if isinstance(given, dict) else None
    if not isinstance(role, str) or role not in _ROLES:
        raise BadInput(f"{where} has no known role; use one of: {', '.join(_ROLES)}")
    for key, value in given.items():
        if value and key not in _READ_KEYS and key not in _IGNORED_KEYS:
            raise BadInput(f"{where}.{key:.40} is not supported; put it in the content, as text")
    content, reasoning = _texts([given.get("content"), given.get("refusal")], where)
    if key := next((key for key in _REASONING_KEYS if given.get(key)), ""):
        reasoning = "".join(_texts([given[key]], f"{where}.{key}")) or reasoning
    if reasoning and role != "assistant":
        raise BadInput(f"{where} has reasoning, which only an assistant's may; make it content")
    message = {"role": _ROLES[role], "content": content}
    labels = {"name": given.get("name") or given.get("tool_name"), "reasoning_content": reasoning}
    for key, value in (labels | {"tool_call_id": _call_id(given.get("tool_call_id"))}).items():
        if value and not isinstance(value, str):
            raise BadInput(f"{where}.{key} is not text; give a string")
        message |= {key: value} if value else {}
    older_calls = [{"function": given["function_call"]}] if given.get("function_call") else []
    if not (calls := given.get("tool_calls") or older_calls):
        return message
    if role != "assistant" or not isinstance(calls, list):
        raise BadInput(f"{where}.tool_calls is misplaced; give a list, in an assistant's message")
    checked = [_call(call, f"{where}.tool_calls[{i}]", parse) for i, call in enumerate(calls)]
    return message | {"tool_calls": checked}


def _texts(values: list[Any], where: str) -> tuple[str, str]:
    """The content and the reasoning in `values`, each of which is a part or a list of parts."""
    content, reasoning = [], []
    for part in (part for v in values for part in (v if isinstance(v, list) else [v])):
        match part:
            case (
                str(text)
                | {"type": "text" | "input_text" | "output_text", "text": str(text)}
                | {"type": "refusal", "refusal": str(text)}
            ):
                content.append(text)
            case (
                {"type": "thinking", "thinking": str(text)}
                | {"type": "reasoning" | "reasoning.text", "text": str(text)}
                | {"type": "reasoning.summary", "summary": str(text)}
            ):
                reasoning.append(text)
            case None:
                pass
            case _:
                kind = part.get("type") if isinstance(part, dict) else type(part).__name__
                raise BadInput(f"{where} has content of type {kind!s:.40}; only text is supported")
    return "".join(content), "".join(reasoning)


def _call_id(given: Any) -> str:
    return "" if given is None else str(given)


def _call(call: Any, where: str, parse: _ArgumentsParser) -> dict[str, Any]:
    """A client sends back whatever a model once wrote, so neither name nor arguments is judged."""
    match call:
        case {"function": {"name": str(name)} as function}:
            arguments = _arguments(function.get("arguments"), parse)
        case _:
            raise BadInput(f"{where} is not a named function; give function.name")
    function = {"name": name, "arguments": arguments}
    return {"id": _call_id(call.get("id")), "type": "function", "function": function}


def _arguments(given: Any, parse: _ArgumentsParser) -> dict[str, Any]:
    """Templates need an object. Anything else is wrapped in one, so the model sees its slip."""
    value = given
    for _ in range(2):  # Some clients encode them twice.
        value = parse(value) if isinstance(value, str) and value.strip() else value
    if isinstance(value, dict):
        return value
    is_empty = not value.strip() if isinstance(value, str) else value in (None, [])
    return {} if is_empty else {"INVALID_JSON": given}
