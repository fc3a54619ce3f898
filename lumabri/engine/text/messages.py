"""Conversations in OpenAI's shape: checked, and brought to the one form that templates expect."""

import datetime
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from lumabri.engine.text.json_size import count_json_values
from lumabri.errors import BadInput
from lumabri.limits import MAX_CONVERSATION_BYTES, MAX_JSON_VALUES, MAX_NESTING, MIB
from lumabri.settings import iso_date

Message = dict[str, Any]
Tool = dict[str, Any]


_ROLES = {role: role for role in ("system", "user", "assistant", "tool")} | {"developer": "system"}
_TOOL_NAME = re.compile(r"[\w.-]{1,128}", re.ASCII)


class Unsupported(BadInput):
    """An option of `Model.chat` cannot be honoured, for this model or this conversation."""

    def __init__(self, option: str, message: str) -> None:
        super().__init__(message)
        self.option = option


@dataclass(frozen=True)
class Conversation:
    """Everything that decides a prompt.

    Every `content` is a string, and every call's `arguments` a dict. Tool results have the
    `name` of their call, and stand in the order of the calls.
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
    if not isinstance(text, str):
        raise BadInput(f"the text is {text!r:.40}; give a string")
    try:
        # In slices, since encoding takes up to four bytes a character while it works.
        slices = (text[at : at + MIB] for at in range(0, len(text), MIB))
        size_bytes = len(text) if text.isascii() else sum(len(part.encode()) for part in slices)
    except UnicodeEncodeError:
        raise BadInput("the text is not valid Unicode; send it as UTF-8") from None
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
        _function(tool, f"tools[{index}]")
    return checked


def check_messages(messages: Sequence[Mapping[str, Any]]) -> list[Message]:
    if not isinstance(messages, list | tuple) or not messages:
        raise BadInput('there are no messages; give a list like [{"role": "user", "content": …}]')
    checked: list[Message] = []
    calls: dict[str, tuple[int, str]] = {}  # of the latest assistant: id to place and name
    results: list[Message] = []
    arguments = _ArgumentsParser()
    for index, given in enumerate(messages):
        message = _message(map_strings(given, check_text, 1), f"messages[{index}]", arguments)
        if message["role"] == "tool":
            if message.get("tool_call_id") not in calls:
                raise BadInput(
                    f"messages[{index}] answers no call; give it the tool_call_id of a call "
                    "in the assistant's message before it"
                )
            results.append(message | {"name": calls[message["tool_call_id"]][1]})
            continue
        checked += [*sorted(results, key=lambda result: calls[result["tool_call_id"]]), message]
        made = enumerate(message.get("tool_calls", ()))
        calls, results = {call["id"]: (i, call["function"]["name"]) for i, call in made}, []
    return checked + sorted(results, key=lambda result: calls[result["tool_call_id"]])


class _ArgumentsParser:
    """Parses the arguments of one conversation's calls, which are JSON inside strings."""

    def __init__(self) -> None:
        self._value_count = 0

    def __call__(self, text: str) -> Any:
        """None if it is not JSON."""
        self._value_count += count_json_values(text.encode())
        if self._value_count > MAX_JSON_VALUES:
            raise BadInput(
                f"the calls' arguments have over {MAX_JSON_VALUES} JSON values; "
                "shorten the conversation"
            )
        try:
            return map_strings(json.loads(text), check_text)
        except (ValueError, RecursionError):
            return None


def _message(given: Any, where: str, parse: _ArgumentsParser) -> Message:
    role = given.get("role") if isinstance(given, dict) else None
    if not isinstance(role, str) or role not in _ROLES:
        raise BadInput(f"{where} has no known role; use one of: {', '.join(_ROLES)}")
    message = {"role": _ROLES[role], "content": _content(given.get("content"), where)}
    for key in ("name", "reasoning_content", "tool_call_id"):
        if value := given.get(key):
            if not isinstance(value, str):
                raise BadInput(f"{where}.{key} is not text; give a string")
            message[key] = value
    if not (calls := given.get("tool_calls")):
        return message
    if message["role"] != "assistant" or not isinstance(calls, list):
        raise BadInput(f"{where}.tool_calls is misplaced; give a list, in an assistant's message")
    checked = [_call(call, f"{where}.tool_calls[{i}]", parse) for i, call in enumerate(calls)]
    return message | {"tool_calls": checked}


def _content(content: Any, where: str) -> str:
    texts = []
    for part in content if isinstance(content, list) else [content]:
        match part:
            case str(text) | {"type": "text", "text": str(text)}:
                texts.append(text)
            case None:
                pass
            case _:
                kind = part.get("type") if isinstance(part, dict) else type(part).__name__
                raise BadInput(f"{where} has content of type {kind!s:.40}; only text is supported")
    return "".join(texts)


def _function(holder: Any, where: str) -> dict[str, Any]:
    match holder:
        case {"function": {"name": str(name)} as function} if _TOOL_NAME.fullmatch(name):
            return dict(function)
    raise BadInput(f"{where} is not a named function; give function.name in letters, digits, _.-")


def _call(call: Any, where: str, parse: _ArgumentsParser) -> dict[str, Any]:
    function = _function(call, where)
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        arguments = parse(arguments)
    if not isinstance(arguments, dict):
        raise BadInput(f"{where} has arguments that are not a JSON object; send them as they came")
    function = {"name": function["name"], "arguments": arguments}
    return {"id": str(call.get("id", "")), "type": "function", "function": function}
