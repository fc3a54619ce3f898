"""Gemma 4: reasoning in a channel, and calls like JSON with bare keys and a token for quotes."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from lumabri.engine.text.dialect import Call, Dialect, Part, bare, elements, json_arguments, to_json
from lumabri.engine.text.messages import Conversation, Message, Tool
from lumabri.engine.text.parameters import Schemas

QUOTATION_MARK = '<|"|>'

_CALL = r"(?:call)?:?([^\s{:]+)\s*(\{.*?)(?:<\|tool_call>|\Z)"
# A string of Gemma's, one of JSON's, or a bare key.
_WORD = re.compile(
    r'<\|"\|>(.*?)<\|"\|>|"(?:[^"\\]|\\.)*+"|(?<=[{,])([^][{},:"<]++)(?=:)', re.DOTALL
)


def _read_calls(text: str, schemas: Schemas) -> Iterator[Call]:
    def as_json(word: re.Match[str]) -> str:
        if word[1] is not None:
            return to_json(word[1])
        return to_json(word[2].strip()) if word[2] else word[0]

    for name, arguments in elements(_CALL, text):
        yield name, json_arguments(_WORD.sub(as_json, arguments))


def _adapt(conversation: Conversation) -> Conversation:
    messages = [part for message in conversation.messages for part in _words_first(message)]
    return replace(conversation, messages=messages, tools=list(map(_tool, conversation.tools)))


def _words_first(message: Message) -> list[Message]:
    """The template would write a message's words after the results of its calls."""
    if not (message["content"].strip() and "tool_calls" in message):
        return [message]
    words = {key: value for key, value in message.items() if key != "tool_calls"}
    return [words, {"role": "assistant", "content": "", "tool_calls": message["tool_calls"]}]


def _tool(tool: Tool) -> Tool:
    """What the template would lose of a schema, or fail on, goes into a description."""
    function = tool["function"]
    parameters = given if isinstance(given := function.get("parameters"), dict) else {}
    properties, required = parameters.get("properties"), parameters.get("required")
    shown = {
        "type": "object",
        "properties": {
            name: part if _is_shown(part) else _described(part)
            for name, part in (properties.items() if isinstance(properties, dict) else ())
        },
        "required": required if isinstance(required, list) else [],
    }
    rest = {key: value for key, value in _telling(parameters).items() if key not in shown}
    return tool | {
        "function": function | {"description": _note(function, rest), "parameters": shown}
    }


def _is_shown(schema: Any) -> bool:
    if not isinstance(schema, dict) or not isinstance(kind := schema.get("type"), str):
        return False
    keywords = _telling(schema).keys() - {"type", "nullable"}
    match schema:
        case {"type": "string", "enum": list()}:
            return keywords == {"enum"}
        case {"type": "array", "items": items}:
            return keywords == {"items"} and _is_shown(items)
        case {"type": "object", "properties": dict(properties)}:
            is_simple = keywords <= {"properties", "required"}
            has_list = isinstance(schema.get("required", []), list)
            return is_simple and has_list and all(map(_is_shown, properties.values()))
    # The template takes the other keywords of an object that has no properties for properties.
    return not keywords and (kind != "object" or schema.keys() <= {"type", "description"})


def _described(schema: Any) -> dict[str, Any]:
    schema = schema if isinstance(schema, dict) else {}
    kind = schema.get("type") if isinstance(schema.get("type"), str) else "any"
    rest = {key: value for key, value in _telling(schema).items() if (key, value) != ("type", kind)}
    return {"type": kind, "description": _note(schema, rest)}


def _telling(schema: dict[str, Any]) -> dict[str, Any]:
    """The keywords that the model needs, apart from the description."""
    return {
        key: value
        for key, value in schema.items()
        if key not in ("description", "title", "$schema")
        if key != "additionalProperties" or isinstance(value, dict)
    }


def _note(described: dict[str, Any], rest: dict[str, Any]) -> str:
    lines = described.get("description"), rest and f"JSON Schema: {to_json(rest)}"
    return "\n".join(bare(line) for line in lines if line)


_THOUGHT = {"<|channel>thought": Part.REASONING, "<channel|>": Part.ANSWER}

DIALECT = Dialect(
    signature="<|tool_call>",
    turns={
        Part.ANSWER: _THOUGHT | {"<|tool_call>": Part.CALLS},
        Part.REASONING: _THOUGHT,
        Part.CALLS: {"<tool_call|>": Part.ANSWER},
    },
    read_calls=_read_calls,
    adapt=_adapt,
    stops=("<turn|>", "<|tool_response>"),
)
