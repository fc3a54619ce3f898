"""Kimi K3, which has no template. Its format is like XML, with tokens for the brackets."""

import json
from collections.abc import Iterator
from typing import Any

from lumabri.engine.text.controls import CUT
from lumabri.engine.text.dialect import Call, Dialect, Part, bare, elements, json_arguments
from lumabri.engine.text.loose_json import read_whole
from lumabri.engine.text.messages import Conversation, Message
from lumabri.engine.text.parameters import Schemas, parsed, typed

# The model was trained on these very words.
_TOOLS = "# Tools\nHere are the available tools, described in JSONSchema.\n\n```json\n%s\n```"
_EFFORT = (
    "`thinking_effort` guides on how much to think in your thinking channel (not including the "
    "response channel), supported values include `low`, `medium`, `high`, and `max`.\n"
    "Now the system is invoked with `thinking_effort=%s`."
)

_TYPES = {str: "string", bool: "boolean", type(None): "null", dict: "object", list: "array"}


def _open(tag: str, **attributes: object) -> str:
    """The publisher encodes each of an attribute's four pieces alone, which shows in the ids."""
    pieces = [tag]
    for key, value in attributes.items():
        pieces += [f" {key}", '="', str(value).replace("&", "&amp;").replace('"', "&quot;"), '"']
    return f"<|open|>{CUT.join(pieces)}<|sep|>"


def _close(tag: str) -> str:
    return f"<|close|>{tag}<|sep|>"


def _element(tag: str, body: str, **attributes: object) -> str:
    return _open(tag, **attributes) + body + _close(tag)


def _message(body: str, **attributes: object) -> str:
    return _element("message", body, **attributes) + "<|end_of_msg|>"


def _write(conversation: Conversation) -> str:
    thinking, parts, results = conversation.thinking is not False, [], 0
    if tools := conversation.tools:
        schemas = json.dumps(tools, ensure_ascii=False, separators=(",", ":"), sort_keys=True)
        parts.append(_message(_TOOLS % schemas, role="system", type="tool-declare"))
    if thinking:
        effort = _EFFORT % (conversation.effort or "max")
        parts.append(_message(effort, role="system", type="thinking-effort"))
    for message in conversation.messages:
        role, body = message["role"], message["content"]
        results = results + 1 if role == "tool" else 0
        if role == "tool":
            parts.append(_message(body, role=role, tool=message["name"], index=results))
            continue
        name = {"name": message["name"]} if "name" in message else {}
        body = _reply(message, thinking) if role == "assistant" else body
        parts.append(_message(body, role=role, **name))
    parts += [_open("message", role="assistant"), _open("think" if thinking else "response")]
    return "".join(parts)


def _reply(message: Message, thinking: bool) -> str:
    reasoning = message.get("reasoning_content", "")
    text = _element("think", reasoning if reasoning.strip() else "") if thinking else ""
    text += _element("response", message["content"])
    calls = enumerate(message.get("tool_calls", ()), start=1)
    written = "".join(_call(index, **call["function"]) for index, call in calls)
    return text + _element("tools", written) if written else text


def _call(index: int, name: str, arguments: dict[str, Any]) -> str:
    body = "".join(
        _element("argument", bare(value), key=key, type=_TYPES.get(type(value), "number"))
        for key, value in arguments.items()
    )
    return _element("call", body, tool=name, index=index)


def _pattern(tag: str, attributes: str) -> str:
    """Without its closing tag, an element ends where the next begins."""
    end = rf"<\|close\|>{tag}<\|sep\|>|(?=<\|open\|>{tag})|\Z"
    return rf"<\|open\|>{tag}{attributes}[^<]*<\|sep\|>(.*?)(?:{end})"


def _read_calls(text: str, schemas: Schemas) -> Iterator[Call]:
    for name, body in elements(_pattern("call", ' tool="([^"]*)"'), text):
        if body.startswith("<|open|>json"):
            [(whole,)] = elements(_pattern("json", ""), body)
            yield name, json_arguments(whole)
            continue
        arguments = {}
        argument = _pattern("argument", r' key="([^"]*)"(?: type="(\w+)")?')
        for key, kind, value in elements(argument, body):
            key = key.replace("&quot;", '"').replace("&amp;", "&")
            if not kind:
                arguments[key] = typed(value, schemas, name, key)
            else:
                arguments[key] = value if kind == "string" else parsed(value, read_whole)
        yield name, arguments


_OPENERS = {
    _open("think"): Part.REASONING,
    _open("response"): Part.ANSWER,
    _open("tools"): Part.CALLS,
}

DIALECT = Dialect(
    signature="<|end_of_msg|>",
    turns={
        Part.HEADER: _OPENERS,
        Part.REASONING: _OPENERS | {_close("think"): Part.HEADER},
        Part.ANSWER: _OPENERS | {_close("response"): Part.HEADER, _close("message"): Part.HEADER},
        Part.CALLS: {_close("tools"): Part.HEADER, _close("message"): Part.HEADER},
    },
    read_calls=_read_calls,
    write=_write,
    stops=("<|end_of_msg|>",),
    efforts=("low", "high", "max"),
)
