"""gpt-oss: a reply is several messages, each with a header that names its channel or recipient."""

import json
from collections.abc import Iterator
from dataclasses import replace

from lumabri.engine.text.dialect import Call, Dialect, Part, Schemas, elements
from lumabri.engine.text.messages import Conversation, Message

_END = {"<|end|>": Part.HEADER, "<|start|>assistant": Part.HEADER}


def _read_calls(text: str, schemas: Schemas) -> Iterator[Call]:
    for name, arguments in elements(r"functions\.([^\s<]+).*?<\|message\|>(.*)", text):
        yield name, json.loads(arguments)


def _one_call_each(messages: list[Message]) -> Iterator[Message]:
    """The template shows only a message's first call, and gives results to the latest call."""
    waiting: list[Message] = []  # each goes before its result, or in its turn if it has none
    for message in messages:
        if thinking := message.get("reasoning_content"):
            message = message | {"thinking": thinking}
        due = len(waiting)
        if message["role"] == "tool":
            ids = [held["tool_calls"][0]["id"] for held in waiting]
            due = ids.index(message["tool_call_id"]) + 1 if message["tool_call_id"] in ids else 0
        yield from waiting[:due]
        del waiting[:due]
        if "tool_calls" not in message:
            yield message
            continue
        # Before a call it takes reasoning or content, but not both.
        said = {"thinking": thinking} if thinking else {"content": message["content"]}
        for call in message["tool_calls"]:
            waiting.append({"role": "assistant", "tool_calls": [call]} | said)
            said = {}
    yield from waiting


def _adapt(conversation: Conversation) -> Conversation:
    tools = [t | {"function": {"description": ""} | t["function"]} for t in conversation.tools]
    return replace(conversation, messages=list(_one_call_each(conversation.messages)), tools=tools)


DIALECT = Dialect(
    signature="<|channel|>",
    turns={
        Part.HEADER: {
            "<|channel|>analysis<|message|>": Part.REASONING,
            "<|message|>": Part.ANSWER,  # `final`, and the `commentary` that announces a call
            "to=": Part.CALLS,
        },
        Part.REASONING: _END,
        Part.ANSWER: _END,
        Part.CALLS: _END,
    },
    read_calls=_read_calls,
    adapt=_adapt,
    stops=("<|return|>", "<|call|>"),
    efforts=("low", "medium", "high"),
)
