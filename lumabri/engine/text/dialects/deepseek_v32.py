"""DeepSeek V3.2, which has no template. It has V4's calls, in another frame."""

from dataclasses import replace
from itertools import groupby

from lumabri.engine.text.dialect import think_tags, to_json
from lumabri.engine.text.dialects import deepseek
from lumabri.engine.text.dialects.deepseek import BEGIN, CLOSE, END, OPEN, write_calls
from lumabri.engine.text.messages import Conversation

# The model was trained on these very words.
_TOOLS = f"""## Tools

You have access to a set of tools you can use to answer the user's question.
You can invoke functions by writing a "{OPEN}function_calls>" block like the following as part of \
your reply to the user:
{OPEN}function_calls>
{OPEN}invoke name="$FUNCTION_NAME">
{OPEN}parameter name="$PARAMETER_NAME" string="true|false">$PARAMETER_VALUE{CLOSE}parameter>
...
{CLOSE}invoke>
{OPEN}invoke name="$FUNCTION_NAME2">
...
{CLOSE}invoke>
{CLOSE}function_calls>

String and scalar parameters should be specified as is without any escaping or quotes, while lists \
and objects should use JSON format. The "string" attribute should be set to "true" for string type \
parameters and "false" for other types (numbers, booleans, arrays, objects).

If the thinking_mode is enabled, then after function results you should strongly consider \
outputting a thinking block. Here is an example:

{OPEN}function_calls>
...
{CLOSE}function_calls>

<function_results>
...
</function_results>

<think>...thinking about results</think>

Here are the functions available in JSONSchema format:
<functions>
%s
</functions>
"""


def _write(conversation: Conversation) -> str:
    messages, thinking, prompt = conversation.messages, conversation.thinking is not False, BEGIN
    if messages[0]["role"] == "system":
        prompt, messages = prompt + messages[0]["content"], messages[1:]
    if conversation.tools:
        prompt += "\n\n" + _TOOLS % "\n".join(to_json(t["function"]) for t in conversation.tools)
    asked_at = max((at for at, m in enumerate(messages) if m["role"] == "user"), default=-1)
    opening = "<｜Assistant｜>"  # of the next reply; after results it goes on with the same turn
    for role, run in groupby(enumerate(messages), key=lambda pair: pair[1]["role"]):
        if role == "tool":
            results = "".join(f"\n<result>{message['content']}</result>" for _, message in run)
            prompt, opening = (
                f"{prompt}\n\n<function_results>{results}\n</function_results>",
                "\n\n",
            )
            continue
        for at, message in run:
            if role == "assistant":
                is_begun = conversation.continues and message is messages[-1]
                reasons = "reasoning_content" in message if is_begun else thinking and at > asked_at
                reasoning = f"<think>{message.get('reasoning_content', '')}" if reasons else ""
                prompt += f"{opening}{reasoning}</think>{message['content']}"
                prompt += write_calls(message, "function_calls") + END
            else:
                prompt += ("<｜User｜>" if role == "user" else "") + message["content"]
            opening = "<｜Assistant｜>"
    return prompt + opening + ("<think>" if thinking else "</think>")


DIALECT = replace(
    deepseek.DIALECT,
    signature="<function_results>",
    turns=think_tags(f"{OPEN}function_calls>", f"{CLOSE}function_calls>"),
    slips={},
    write=_write,
)
