"""gpt-oss: a reply is several messages, each with a header that names its channel or recipient."""

from collections.abc import Iterator
from dataclasses import replace

from lumabri.engine.text.dialect import Call, Dialect, Part, Schemas, elements, json_arguments
from lumabri.engine.text.dialects.harmony_tools import adapt_tool
from lumabri.engine.text.history import leading_systems
from lumabri.engine.text.messages import Conversation, Message

_END = {"<|end|>": Part.HEADER, "<|start|>assistant": Part.HEADER}


def _read_calls(text: str, schemas: Schemas) -> Iterator[Call]:
    for name, arguments in elements(r"(?:functions[./])?([^\s<]+).*?<\|message\|>(.*)", text):
        # The model sometimes runs the next word of the header into the name.
        shortened = name.removesuffix("json").removesuffix("commentary")
        yield name if name in schemas else shortened, json_arguments(arguments)


def _headed(header: str, text: str) -> Message:
    """A message with a header that the template never writes. `_mend` takes the user's off it."""
    return {"role": "user", "content": f"<|start|>{header}<|message|>{text}"}


def _mend(prompt: str) -> str:
    return prompt.replace("<|start|>user<|message|><|start|>", "<|start|>")


def _keeping_text(messages: list[Message]) -> Iterator[Message]:
    """The template would lose a later system message, and most words before a call."""
    first_turn = leading_systems(messages)
    answers = (
        i for i, m in enumerate(messages) if m["role"] == "assistant" and "tool_calls" not in m
    )
    last_answer = max(answers, default=-1)
    for index, message in enumerate(messages):
        content, reasoning = message["content"], message.get("reasoning_content")
        if message["role"] == "system" and index > first_turn and content.strip():
            yield _headed("developer", f"# Instructions\n\n{content}")
        elif "tool_calls" in message and content.strip() and (reasoning or index < last_answer):
            if index > last_answer:
                yield _headed("assistant<|channel|>analysis", str(reasoning))
            yield _headed("assistant<|channel|>commentary", content)
            yield message | {"content": "", "reasoning_content": ""}
        else:
            yield message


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
    messages = list(_one_call_each(list(_keeping_text(conversation.messages))))
    return replace(conversation, messages=messages, tools=list(map(adapt_tool, conversation.tools)))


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
    # gpt-oss-20b sometimes puts this empty header before the real one.
    slips={"<|channel|>commentary to=assistant<|channel|>": "<|channel|>"},
    adapt=_adapt,
    mend=_mend,
    stops=("<|return|>", "<|call|>"),
    efforts=("low", "medium", "high"),
)
