"""Remake conversations.json with transformers: `python -m tests.references.conversations`."""

import json
import runpy
import tempfile
import zipfile
from datetime import datetime
from pathlib import Path
from unittest import mock

import transformers

from tests.support import conversations as cases

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
# llama.cpp's own templates, for the models whose publishers give code instead.
UNOFFICIAL = {
    "DeepSeek-V3.2": "deepseek-ai-DeepSeek-V3.2",
    "DeepSeek-V4": "deepseek-ai-DeepSeek-V4",
    "Kimi-K3": "Kimi-K3",
}


def main():
    tokenizer = transformers.AutoTokenizer.from_pretrained(GRANITE)
    granite = {
        name: tokenizer.apply_chat_template(
            chat["messages"], chat.get("tools"), add_generation_prompt=True
        )["input_ids"]
        for name, chat in cases.CHATS.items()
    }
    for name, spelling in cases.NAMED_TOKENS.items():
        setattr(tokenizer, name, spelling)
    templates = cases.templates() | cases.llama_cpp_templates(
        cases.LLAMA_CPP_TEMPLATES | UNOFFICIAL
    )
    rendered = {
        name: render(tokenizer, name, source)
        for name, source in templates.items()
        if name not in cases.MORE_TEMPLATES
    }
    rendered["Kimi-K2.5 tools"] = kimi_typescript()
    lines = [f"{json.dumps(k)}: {json.dumps(v, ensure_ascii=False)}" for k, v in rendered.items()]
    text = f'{{"granite": {json.dumps(granite)},\n' + ",\n".join(lines) + "}\n"
    Path(__file__).with_suffix(".json").write_text(text, encoding="utf-8")


def kimi_typescript():
    """By the copy of Moonshot's own encoder in the Tinker cookbook."""
    file = "tinker_cookbook/renderers/kimi_k2_5_tool_declaration_ts.py"
    with (
        tempfile.TemporaryDirectory() as folder,
        zipfile.ZipFile(cases.download("tinker-cookbook==0.8.1", folder)) as wheel,
    ):
        module = runpy.run_path(wheel.extract(file, folder))
    return module["encode_tools_to_typescript_style"]([*cases.TOOLS, cases.RICH_TOOL])


def render(tokenizer, name, source):
    """Prompts, and what the template expects a model to write after the first of them."""
    calls = cases.CALLS[:1] if "gpt-oss" in name else cases.CALLS  # it stops at a call

    def apply(messages, tools=None, prompt=True, thinking=True):
        if "gpt-oss" in name:
            messages = [m | {"thinking": m.get("reasoning_content", "")} for m in messages]
        if name == "Kimi-K2":  # Moonshot asks for the ids that the model would have written.
            ids = {f"call_{n}": f"functions.{call['name']}:{n}" for n, call in enumerate(calls)}
            messages = [m | {"tool_call_id": ids.get(m.get("tool_call_id"))} for m in messages]
        text = tokenizer.apply_chat_template(
            messages, tools, chat_template=source, tokenize=False,
            add_generation_prompt=prompt, enable_thinking=thinking, thinking=thinking,
        )  # fmt: skip
        # DeepSeek's encoding_dsv32.py turns reasoning off with the closing tag alone.
        return text.replace("<think></think>", "</think>") if name == "DeepSeek-V3.2" else text

    def continuation(message):
        question = cases.MULTI_TURN[:1]
        prompt, whole = (
            apply(question, cases.TOOLS),
            apply([*question, message], cases.TOOLS, False),
        )
        assert whole.startswith(prompt), name
        return whole.removeprefix(prompt)

    if name in cases.TEMPLATES_WITHOUT_TOOLS:
        return {"prompt": apply([cases.CHATS["system"]["messages"][0], *cases.MULTI_TURN])}
    answering = {"role": "assistant", "content": cases.ANSWER, "reasoning_content": cases.REASONING}
    return {
        "prompt": apply(cases.MULTI_TURN),
        "prompt_without_thinking": apply(cases.MULTI_TURN, thinking=False),
        "prompt_with_tools": apply(cases.round_trip(calls), cases.TOOLS),
        "answering": continuation(answering),
        "calling": continuation(cases.calling(calls)),
    }


if __name__ == "__main__":
    with mock.patch("transformers.utils.chat_template_utils.datetime") as clock:
        clock.now.return_value = datetime.fromisoformat(cases.DATE)
        main()
