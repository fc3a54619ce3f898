"""Kimi K2 and K2.5: a section of calls, each an id that names its tool and then JSON."""

from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import replace
from itertools import count

from lumabri.engine.text.dialect import Call, Dialect, elements, json_arguments, think_tags
from lumabri.engine.text.dialects.kimi_k2_tools import as_typescript
from lumabri.engine.text.messages import Conversation
from lumabri.engine.text.parameters import Schemas

_CALL = (
    r"<\|tool_call_begin\|>\s*([^\s<]+?)(?::\d+)?\s*<\|tool_call_argument_begin\|>"
    r"(.*?)(?:<\|tool_call_end\|>|(?=<\|tool_call_begin\|>)|\Z)"
)


def _read_calls(text: str, schemas: Schemas) -> Iterator[Call]:
    for name, arguments in elements(_CALL, text):
        yield name, json_arguments(arguments)


def _number_calls(conversation: Conversation) -> Conversation:
    """The template writes only a call's id, so that must be as the model would have written it.

    A client may give several calls one id, or none. Their results come in the calls' order.
    """
    numbers, messages, last_role = count(), [], ""
    unanswered = defaultdict[tuple[str, str], deque[str]](deque)  # by the client's id and the tool
    for message in conversation.messages:
        if message["role"] == "assistant" != last_role:
            unanswered.clear()
        calls, last_role = [], message["role"]
        for call in message.get("tool_calls", ()):
            name = call["function"]["name"]
            calls.append(call | {"id": f"functions.{name}:{next(numbers)}"})
            unanswered[call["id"], name].append(calls[-1]["id"])
        if message["role"] == "tool":
            ids = unanswered[message["tool_call_id"], message["name"]]
            message = message | {"tool_call_id": ids.popleft() if len(ids) > 1 else ids[0]}
        messages.append(message | {"tool_calls": calls} if calls else message)
    return replace(conversation, messages=messages)


def _declare_tools(conversation: Conversation) -> Conversation:
    """Moonshot's tokenizer gives the template this variable. Without it, that writes JSON."""
    options = {**conversation.options, "tools_ts_str": as_typescript(conversation.tools)}
    return replace(_number_calls(conversation), options=options)


DIALECT = Dialect(
    signature="<|tool_calls_section_begin|>",
    turns=think_tags("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),
    read_calls=_read_calls,
    bare_call="<|tool_call_begin|>",
    adapt=_number_calls,
    stops=("<|im_end|>",),
)
DIALECT_2_5 = replace(DIALECT, signature="tools_ts_str", adapt=_declare_tools)
