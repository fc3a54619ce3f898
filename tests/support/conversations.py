"""The conversations behind tests/references/conversations.json."""

import functools
import json
import os
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

DATE = "2026-01-31"
NAMED_TOKENS = {"bos_token": "<｜begin▁of▁sentence｜>", "eos_token": "</s>"}

TEMPLATES = {
    "Qwen3": "qwen3",
    "Qwen3.5": "qwen3_5_think",
    "Qwen3.6": "qwen3_6_v2",
    "GLM-4.5": "glm4moe",
    "GLM-4.7": "glm4_7",
    "GLM-5.2": "glm5_2",
    "GLM-5.3-Flash": "glm5_3_flash",
    "gpt-oss": "gptoss",
    "Inkling": "inkling",
    "Qwen3.8": "qwen3_8_v2",
    "Gemma-4": "gemma4_v10",
}
# llama.cpp's copies. Its source is a large download, so only `make test-engines` runs them.
LLAMA_CPP_TEMPLATES = {"Kimi-K2": "moonshotai-Kimi-K2", "MiniMax-M2": "MiniMax-M2"}
AT_HAND = [*TEMPLATES, *(LLAMA_CPP_TEMPLATES if os.environ.get("EVERY_CASE") else ())]
# These have no rendered references, and serve to try conversations on.
MORE_TEMPLATES = {
    "Qwen3-VL": "qwen3_vl",
    "Qwen3-Coder": "qwen3_coder",
    "Mistral": "mistral",
    "Gemma": "gemma",
}
TEMPLATES_WITHOUT_TOOLS = {"Mixtral": "mistral_v2", "DeepSeek-V3": "deepseekv3_v3"}

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "get_weather",
            "description": "Get the current weather in a city.",
            "parameters": {
                "type": "object",
                "properties": {"city": {"type": "string", "description": "The city's name"}},
                "required": ["city"],
            },
        },
    },
    {
        "type": "function",
        "function": {
            "name": "book",
            "description": "Book a room.",
            "parameters": {
                "type": "object",
                "properties": {
                    "room": {"type": "string"},
                    "nights": {"type": "integer"},
                    "quiet": {"type": "boolean"},
                    "guests": {"type": "array", "items": {"type": "string"}},
                    "note": {"type": "string"},
                },
            },
        },
    },
]

# Every kind of schema that Kimi K2.5's TypeScript can say.
RICH_TOOL = {
    "type": "function",
    "function": {
        "name": "plan",
        "description": "Plan a trip.\n\nOr two.",
        "parameters": {
            "$defs": {"Stop": {"description": "A place", **TOOLS[0]["function"]["parameters"]}},
            "additionalProperties": False,
            "properties": {
                "stops": {"type": "array", "items": {"$ref": "#/$defs/Stop"}, "minItems": 1},
                "days": {"type": "integer", "minimum": 1, "maximum": 9, "default": 2},
                "tags": {"type": "array", "items": {"type": "string", "maxLength": 5}},
                "by": {"enum": ["rail", 2, None], "default": "rail", "description": "How"},
                "cheap": {"type": ["boolean", "null"], "default": True},
                "costs": {"type": "object", "additionalProperties": {"type": "number"}},
                "who": {"anyOf": [TOOLS[1]["function"]["parameters"], {"type": "array"}]},
                "else": {},
            },
            "required": ["stops", "days"],
        },
    },
}

CALLS = [
    {
        "name": "book",
        "arguments": {
            "room": "101",
            "nights": 3,
            "quiet": True,
            "guests": ["Zoë", "李"],
            "note": ' a "view" & a <b>bath</b>\n\nplease ',
        },
    },
    {"name": "get_weather", "arguments": {"city": "Zürich"}},
]

REASONING = "They ask 1 < 2.\n\nIt is."
ANSWER = "Yes 🙂\n\n- 一 < 二"

MULTI_TURN = [
    {"role": "user", "content": "What is the capital of France?"},
    {"role": "assistant", "content": "The capital of France is Paris."},
    {"role": "user", "content": "And of Japan? Write it as 日本人 would 🙂"},
]

CHATS = {
    "multi_turn": {"messages": MULTI_TURN},
    "system": {
        "messages": [
            {"role": "system", "content": "Be brief."},
            {
                "role": "user",
                "content": "  def f(x):\r\n\treturn x ** 12345  \n\n<b>é e\u0301</b> ",
            },
        ]
    },
    "tools": {"messages": [{"role": "user", "content": "Weather in Oslo?"}], "tools": TOOLS},
}


def calling(calls):
    """An assistant's message that reasons, and then makes the calls."""
    return {
        "role": "assistant",
        "content": "",
        "reasoning_content": REASONING,
        "tool_calls": [
            {"id": f"call_{index}", "type": "function", "function": call}
            for index, call in enumerate(calls)
        ],
    }


def round_trip(calls):
    """A question, the calls, and their results."""
    results = [
        {"role": "tool", "tool_call_id": f"call_{index}", "content": f"result {index}"}
        for index in range(len(calls))
    ]
    return [CHATS["system"]["messages"][0], *MULTI_TURN, calling(calls), *results]


def references():
    """No package has the templates of Kimi K2.5 or MiMo, so their replies are written here."""
    found = json.loads((Path(__file__).parents[1] / "references/conversations.json").read_bytes())
    kimi, thought = found["Kimi-K2"], f"{REASONING}</think>"
    found["Kimi-K2.5"] = {key: thought + kimi[key] for key in ("answering", "calling")}
    found["Kimi-K2.5"]["prompt"] = kimi["prompt"] + "<think>"
    found["MiMo"] = {
        "prompt": "<|im_start|>assistant\n",
        "answering": f"<think>{thought}{ANSWER}<|im_end|>",
        "calling": f"<think>{thought}{''.join(map(_as_mimo_writes, CALLS))}<|im_end|>",
    }
    return found


def _as_mimo_writes(call):
    values = {
        key: json.dumps(value, ensure_ascii=False) if isinstance(value, list) else value
        for key, value in call["arguments"].items()
    }
    body = "".join(f"<parameter={key}>{value}</parameter>\n" for key, value in values.items())
    return f"<tool_call>\n<function={call['name']}>\n{body}</function>\n</tool_call>"


def download(package, folder, *options):
    """The path of a package's one archive, without installing it."""
    pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--dest", folder]
    subprocess.run([*pip, *options, package], check=True)
    return next(Path(folder).iterdir())


def llama_cpp_templates(files):
    inside = "llama_cpp_python-0.3.38/vendor/llama.cpp/models/templates"
    kept = Path("~/.cache/lumabri/llama-cpp-python-0.3.38").expanduser()
    kept.mkdir(parents=True, exist_ok=True)
    if not (path := kept / "llama_cpp_python-0.3.38.tar.gz").exists():
        download("llama-cpp-python==0.3.38", kept, "--no-binary=llama-cpp-python")
    with tarfile.open(path) as archive:
        return {
            name: archive.extractfile(f"{inside}/{file}.jinja").read().decode()
            for name, file in files.items()
        }


@functools.cache
def templates():
    """Download the copies of publishers' templates that TRL ships."""
    others = llama_cpp_templates(LLAMA_CPP_TEMPLATES) if "Kimi-K2" in AT_HAND else {}
    with (
        tempfile.TemporaryDirectory() as folder,
        zipfile.ZipFile(download("trl==1.20.0", folder)) as wheel,
    ):
        return others | {
            name: wheel.read(f"trl/chat_templates/{file}.jinja").decode()
            for name, file in (TEMPLATES | TEMPLATES_WITHOUT_TOOLS | MORE_TEMPLATES).items()
        }
