"""What a request demands of a reply's form, read from OpenAI's shapes."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from lumabri.engine.grammar.schemas import SchemaLimits, refusing
from lumabri.engine.text.messages import Conversation, Tool, Unsupported, check_text, map_strings
from lumabri.errors import BadInput

DEMAND_OPTIONS = ("response_format", "tool_choice", "parallel_tool_calls")


@dataclass(frozen=True)
class Demand:
    answer_schema: Any  # This is None if the answer may be any text.
    functions: list[dict[str, Any]]  # These may be called.
    must_call: bool
    one_call: bool
    options: dict[str, Any]  # These of `DEMAND_OPTIONS` make the same demand again.


def read_demand(
    tools: Sequence[Tool],
    response_format: Mapping[str, Any] | None = None,
    tool_choice: str | Mapping[str, Any] | None = None,
    parallel_tool_calls: bool = True,
) -> Demand | None:
    """None if any reply will do. `tools` are those that the prompt offers."""
    if not isinstance(parallel_tool_calls, bool):
        raise Unsupported("parallel_tool_calls", "parallel calls are on or off; give true or false")
    response_format = _plain_json("response_format", response_format)
    tool_choice = _plain_json("tool_choice", "auto" if tool_choice is None else tool_choice)
    answer_schema = _answer_schema(response_format)
    offered = {tool["function"]["name"]: tool["function"] for tool in tools}
    names, mode = _chosen(tool_choice, list(offered))
    if unknown := [name for name in names if name not in offered]:
        cause = f"the choice names {unknown[0]!r:.140}, which is not among the tools"
        raise Unsupported("tool_choice", f"{cause}; name one that is")
    if mode != "auto" and not names:
        raise Unsupported("tool_choice", "a call is demanded, but there are no tools; give some")
    functions = [offered[name] for name in dict.fromkeys(names)]
    is_free = mode == "auto" and len(functions) == len(offered) and answer_schema is None
    if is_free and not any(function.get("strict") for function in functions):
        return None
    options = {"tool_choice": tool_choice, "parallel_tool_calls": parallel_tool_calls}
    if answer_schema is not None:
        options["response_format"] = response_format
    one_call = mode == "named" or not parallel_tool_calls
    return Demand(answer_schema, functions, mode != "auto", one_call, options)


def show_schema(
    conversation: Conversation, response_format: Mapping[str, Any] | None
) -> Conversation:
    """Tell the model the schema of its answer, whose descriptions no grammar can convey.

    It follows the last user's message, so the system prompt and the earlier turns stay cached.
    """
    response_format = _plain_json("response_format", response_format)
    if (schema := _answer_schema(response_format)) in (None, {"type": "object"}):
        return conversation
    with refusing("response_format", "the schema"):
        SchemaLimits().tidy(schema)  # Otherwise one too large would be called a long prompt.
    note = "Give your final answer as JSON that follows this JSON Schema."
    match response_format:
        case {"json_schema": {"description": str(purpose)}}:
            note += f" {purpose}"
    note += f"\n{json.dumps(schema, ensure_ascii=False)}"
    messages = list(conversation.messages)
    last = max((at for at, m in enumerate(messages) if m["role"] == "user"), default=0)
    messages[last] = messages[last] | {"content": f"{messages[last]['content']}\n\n{note}"}
    return replace(conversation, messages=messages)


def _plain_json(option: str, value: object) -> Any:
    try:
        return map_strings(value, check_text)
    except BadInput as error:
        raise Unsupported(option, str(error).replace("a message or tool", option)) from None


def _answer_schema(response_format: Any) -> Any:
    match response_format:
        case None | {"type": "text"}:
            return None
        case {"type": "json_schema", "json_schema": {"schema": dict() | bool() as schema}}:
            return schema
        case {"type": "json_object", "schema": dict() as schema}:  # This is llama.cpp's shape.
            return schema
        case {"type": "json_object"}:
            return {"type": "object"}
    raise Unsupported(
        "response_format",
        'the format is not known; give {"type": "json_object"}, '
        'or {"type": "json_schema", "json_schema": {"schema": …}}',
    )


def _chosen(tool_choice: Any, offered: list[str]) -> tuple[list[str], str]:
    """The names that may be called, and whether the choice is auto, required or named."""
    match tool_choice:
        case "none":
            return [], "auto"
        case "auto" | "required":
            return offered, tool_choice
        case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": list(tools)}}:
            return list(map(_name, tools)), mode
    return [_name(tool_choice)], "named"


def _name(choice: Any) -> str:
    match choice:
        case {"type": "function", "function": {"name": str(name)}}:
            return name
    raise Unsupported(
        "tool_choice",
        'the choice of tool is not known; give "auto", "none", "required", '
        'or {"type": "function", "function": {"name": …}}',
    )
