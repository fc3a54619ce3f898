"""DeepSeek V4, which has no template. Calls are written in its markup language, DSML."""

from collections.abc import Iterator
from itertools import groupby

from lumabri.engine.text.dialect import (
    SPACES,
    Call,
    Dialect,
    bare,
    elements,
    json_arguments,
    think_tags,
    to_json,
)
from lumabri.engine.text.loose_json import read_whole
from lumabri.engine.text.messages import Conversation, Message
from lumabri.engine.text.parameters import Schemas, parsed, typed

BEGIN, END = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"
OPEN, CLOSE = "<｜DSML｜", "</｜DSML｜"

# The model was trained on these very words.
_TOOLS = f"""## Tools

You have access to a set of tools to help answer the user's question. You can invoke tools by \
writing a "{OPEN}tool_calls>" block like the following:

{OPEN}tool_calls>
{OPEN}invoke name="$TOOL_NAME">
{OPEN}parameter name="$PARAMETER_NAME" string="true|false">$PARAMETER_VALUE{CLOSE}parameter>
...
{CLOSE}invoke>
{OPEN}invoke name="$TOOL_NAME2">
...
{CLOSE}invoke>
{CLOSE}tool_calls>

String parameters should be specified as is and set `string="true"`. For all other types \
(numbers, booleans, arrays, objects), pass the value in JSON format and set `string="false"`.

If thinking_mode is enabled (triggered by <think>), you MUST output your complete reasoning \
inside <think>...</think> BEFORE any tool calls or final response.

Otherwise, output directly after </think> with tool calls or final response.

### Available Tool Schemas

%s

You MUST strictly follow the above defined tool name and parameter schemas to invoke tool calls.
"""


def _write(conversation: Conversation) -> str:
    messages, thinking = conversation.messages, conversation.thinking is not False
    prompt = BEGIN
    if messages[0]["role"] == "system":
        prompt, messages = prompt + messages[0]["content"], messages[1:]
    if conversation.tools:
        prompt += "\n\n" + _TOOLS % "\n".join(to_json(t["function"]) for t in conversation.tools)
    # Earlier reasoning is kept only while there are tools.
    keeps_reasoning = thinking and bool(conversation.tools)
    for from_user, run in groupby(messages, key=lambda m: m["role"] in ("user", "tool")):
        if from_user:
            prompt += "<｜User｜>" + "\n\n".join(map(_user_block, run))
            continue
        for message in run:
            is_reply = message["role"] == "assistant"
            is_begun = conversation.continues and message is messages[-1]
            reasons = keeps_reasoning or (is_begun and "reasoning_content" in message)
            prompt += _reply(message, reasons) if is_reply else message["content"]
    return prompt + "<｜Assistant｜>" + ("<think>" if thinking else "</think>")


def _user_block(message: Message) -> str:
    content: str = message["content"]
    return f"<tool_result>{content}</tool_result>" if message["role"] == "tool" else content


def _reply(message: Message, with_reasoning: bool) -> str:
    reasoning = f"<think>{message.get('reasoning_content', '')}" if with_reasoning else ""
    text = f"<｜Assistant｜>{reasoning}</think>{message['content']}"
    return text + write_calls(message, "tool_calls") + END


def write_calls(message: Message, tag: str) -> str:
    calls = "".join(_invoke(**call["function"]) for call in message.get("tool_calls", ()))
    return f"\n\n{OPEN}{tag}>\n{calls}{CLOSE}{tag}>" if calls else ""


def _invoke(name: str, arguments: dict[str, object]) -> str:
    parameters = "\n".join(
        f'{OPEN}parameter name="{key}" string="{to_json(isinstance(value, str))}">'
        f"{bare(value)}{CLOSE}parameter>"
        for key, value in arguments.items()
    )
    return f'{OPEN}invoke name="{name}">\n{parameters}\n{CLOSE}invoke>\n'


def _read_calls(text: str, schemas: Schemas) -> Iterator[Call]:
    def element(tag: str, attributes: str) -> str:
        """Without its closing tag, it ends where the next begins."""
        end = rf"{CLOSE}{tag}>|{SPACES}(?={OPEN}{tag}|\Z)"
        return rf'{OPEN}{tag}\s+name="([^"]*)"{attributes}\s*>(.*?)(?:{end})'

    def value(tool: str, key: str, is_string: str | None, text: str) -> object:
        if is_string not in ("true", "false"):
            return typed(text, schemas, tool, key)
        return text if is_string == "true" else parsed(text, read_whole)

    parameter = element("parameter", r'(?:\s+string="([^"]*)")?')
    for name, body in elements(element("invoke", ""), text):
        if body.lstrip().startswith("{"):
            yield name, json_arguments(body)
        else:
            yield name, {found[0]: value(name, *found) for found in elements(parameter, body)}


DIALECT = Dialect(
    signature="｜DSML｜",
    turns=think_tags(f"{OPEN}tool_calls>", f"{CLOSE}tool_calls>"),
    read_calls=_read_calls,
    bare_call=f"{OPEN}invoke",
    slips={
        f"{side}{tag}>": f"{side}tool_calls>"
        for side in (OPEN, CLOSE)
        for tag in ("toolcalls", "tool")
    },
    write=_write,
    stops=(END,),
)
