"""Each dialect against what transformers rendered from a template that we did not write."""

import json
import re

import pytest

from lumabri.engine.text.controls import CUT, QUOTE
from lumabri.engine.text.dialect import Part
from lumabri.engine.text.dialects import (
    deepseek,
    deepseek_v32,
    gemma,
    glm,
    granite,
    harmony,
    inkling,
    kimi,
    kimi_k2,
    minimax,
    qwen,
)
from lumabri.engine.text.events import Answer, Reasoning, ToolCall
from lumabri.errors import BadInput
from tests.support import conversations as cases
from tests.support.formats import byte_tokenizer, joined, open_format, read, write

REFERENCES = cases.references()

TAGS = "<think> </think> <tool_call> </tool_call> <tool_response> </tool_response>"
QWEN = "<|im_end|> <|im_start|>", TAGS
GLM = "<|user|> <|assistant|> <|system|> <|observation|>", f"{TAGS} <arg_key> </arg_key>"
DEEPSEEK = (
    "<｜end▁of▁sentence｜> <｜begin▁of▁sentence｜>",
    "<｜User｜> <｜Assistant｜> <think> </think> ｜DSML｜",
)
KIMI_K2 = (
    "<|im_end|> <|im_user|> <|im_assistant|> <|im_system|> <|im_middle|>",
    "<|tool_calls_section_begin|> <|tool_calls_section_end|> <|tool_call_begin|> "
    "<|tool_call_argument_begin|> <|tool_call_end|> <think> </think>",
)
# The dialect, its special tokens with the end first, and the tokens that lack that flag.
MODELS = {
    "Qwen3": (qwen.JSON_DIALECT, *QWEN),
    "Qwen3.5": (qwen.XML_DIALECT, *QWEN),
    "Qwen3.6": (qwen.XML_DIALECT, *QWEN),
    "GLM-4.5": (glm.DIALECT, *GLM),
    "GLM-4.7": (glm.DIALECT, *GLM),
    "GLM-5.2": (glm.DIALECT_5_2, *GLM),
    "GLM-5.3-Flash": (glm.DIALECT_5_3, *GLM),
    "gpt-oss": (
        harmony.DIALECT,
        "<|return|> <|call|> <|start|> <|end|> <|message|> <|channel|> <|constrain|>",
        "",
    ),
    "Inkling": (
        inkling.DIALECT,
        "<|content_model_end_sampling|> <|message_model|> <|end_message|> <|content_text|> "
        "<|content_thinking|> <|content_invoke_tool_json|>",
        "",
    ),
    "DeepSeek-V4": (deepseek.DIALECT, *DEEPSEEK),
    "Kimi-K3": (kimi.DIALECT, "<|end_of_msg|>", "<|open|> <|close|> <|sep|>"),
    "Qwen3.8": (qwen.DIALECT_3_8, *QWEN),
    "MiMo": (qwen.MIMO_DIALECT, *QWEN),
    "DeepSeek-V3.2": (deepseek_v32.DIALECT, *DEEPSEEK),
    "Kimi-K2": (kimi_k2.DIALECT, *KIMI_K2),
    "Kimi-K2.5": (kimi_k2.DIALECT_2_5, *KIMI_K2),
    "MiniMax-M2": (
        minimax.DIALECT,
        "[e~[ ]~b] ]~!b[",
        "<think> </think> <minimax:tool_call> </minimax:tool_call>",
    ),
    "Gemma-4": (
        gemma.DIALECT,
        '<turn|> <|turn> <|think|> <|channel> <channel|> <|tool> <tool|> <|"|> <|tool_call> '
        "<tool_call|> <|tool_response> <tool_response|>",
        "",
    ),
}
WITHOUT_TEMPLATE = {
    "DeepSeek-V3.2": "deepseek_v32",
    "DeepSeek-V4": "deepseek_v4",
    "Kimi-K3": "kimi_k3",
}
WRITABLE = [*WITHOUT_TEMPLATE, *cases.AT_HAND]  # the models whose real prompts the tests can write
VARIANTS = {"Qwen3.8", "DeepSeek-V3.2", "Kimi-K2.5"}  # whose calls are read as another model's are
GPT_OSS = "gpt-oss"


def open_model(folder, name, template=None):
    """Unless it is given, the template is only enough to be recognised."""
    dialect, special, unflagged = MODELS[name]
    files = {
        "tokenizer.json": byte_tokenizer(special.split(), unflagged.split()),
        "tokenizer_config.json": {"eos_token": special.split()[0]},
    }
    if name not in WITHOUT_TEMPLATE:
        files["chat_template.jinja"] = template or dialect.signature
    return open_format(folder, files, WITHOUT_TEMPLATE.get(name, "olmoe"))


def read_text(format, name, text, tools=cases.TOOLS):
    ids = format.vocabulary.encode_prompt(text)
    end = next((at for at, token in enumerate(ids) if token in format.stop_ids), len(ids))
    return read(format, ids[: end + 1], REFERENCES[name]["prompt"], tools)


def calls_of(events):
    calls = [event for event in events if isinstance(event, ToolCall)]
    return [{"name": call.name, "arguments": json.loads(call.arguments)} for call in calls]


def expected_calls(name):
    return cases.CALLS[:1] if name == GPT_OSS else cases.CALLS


def check_prompts(format, name):
    def written(*conversation, **wishes):
        usual = {"thinking": True} if name == "Gemma-4" else {}  # It reasons only when asked to.
        text = write(format, *conversation, **usual | wishes).replace(CUT, "")
        return cases.NAMED_TOKENS["bos_token"] + text if name == "Gemma-4" else text

    reference = REFERENCES[name]
    assert written(cases.MULTI_TURN) == reference["prompt"]
    messages = cases.round_trip(expected_calls(name))
    if name == "Kimi-K2":  # It has no reasoning of its own, and is shown another model's as text.
        messages = [message | {"reasoning_content": None} for message in messages]
    with_tools = written(messages, cases.TOOLS)
    assert with_tools == reference["prompt_with_tools"]
    if name in (GPT_OSS, "GLM-5.3-Flash", "MiniMax-M2"):
        with pytest.raises(BadInput, match="cannot be turned off"):
            written(cases.MULTI_TURN, thinking=False)
    elif name == "Inkling":
        assert "effort level: 0<" in written(cases.MULTI_TURN, thinking=False)
    elif name != "Kimi-K2":  # It never reasons.
        assert written(cases.MULTI_TURN, thinking=False) == reference["prompt_without_thinking"]
        assert reference["prompt_without_thinking"] != reference["prompt"]
    efforts = format.dialect.efforts
    assert len({written(cases.MULTI_TURN, effort=effort) for effort in efforts}) == len(efforts)


@pytest.fixture(scope="module")
def templates():
    return cases.templates()


@pytest.mark.system
@pytest.mark.parametrize("name", cases.AT_HAND)
def test_published_templates_are_recognised_and_render_as_in_transformers(
    tmp_path, templates, name
):
    with open_model(tmp_path, name, templates[name]) as format:
        assert format.dialect is MODELS[name][0]
        check_prompts(format, name)


@pytest.mark.system
@pytest.mark.parametrize("name", cases.TEMPLATES_WITHOUT_TOOLS)
def test_other_templates_render_as_in_transformers_and_refuse_tools(tmp_path, templates, name):
    files = {
        "tokenizer.json": byte_tokenizer(list(cases.NAMED_TOKENS.values())),
        "tokenizer_config.json": cases.NAMED_TOKENS | {"chat_template": templates[name]},
    }
    messages = [cases.CHATS["system"]["messages"][0], *cases.MULTI_TURN]
    with open_format(tmp_path, files) as format:
        assert write(format, messages) == REFERENCES[name]["prompt"]
        with pytest.raises(BadInput, match="tools are not supported"):
            write(format, messages, cases.TOOLS)


@pytest.mark.system
def test_gpt_oss_sees_every_one_of_several_calls(tmp_path, templates):
    with open_model(tmp_path, GPT_OSS, templates[GPT_OSS]) as format:
        prompt = write(format, cases.round_trip(cases.CALLS), cases.TOOLS)
    order = ["to=functions.book", "functions.book to=", "result 0", "to=functions.get_weather"]
    places = [prompt.index(text) for text in [*order, "functions.get_weather to=", "result 1"]]
    assert places == sorted(places)


@pytest.mark.parametrize("name", WITHOUT_TEMPLATE)
def test_formats_without_a_template_are_written_alike(tmp_path, name):
    with open_model(tmp_path, name) as format:
        check_prompts(format, name)


@pytest.mark.parametrize("name", MODELS)
def test_reasoning_answer_and_calls_are_kept_apart(tmp_path, name):
    with open_model(tmp_path, name) as format:
        answering = read_text(format, name, REFERENCES[name]["answering"])
        calling = read_text(format, name, REFERENCES[name]["calling"])
    reasoning = "" if name == "Kimi-K2" else cases.REASONING
    assert (joined(answering, Reasoning), joined(answering, Answer)) == (reasoning, cases.ANSWER)
    assert (joined(calling, Reasoning), joined(calling, Answer)) == (reasoning, "")
    assert calls_of(calling) == expected_calls(name)


@pytest.mark.parametrize("name", [name for name in MODELS if name not in VARIANTS])
def test_a_reply_cut_anywhere_gives_whole_calls_or_none(tmp_path, name):
    with open_model(tmp_path, name) as format:
        ids = format.vocabulary.encode_prompt(REFERENCES[name]["calling"])
        for end in range(len(ids)):
            events = read(format, ids[:end], REFERENCES[name]["prompt"], cases.TOOLS)
            for call in calls_of(events):
                whole = next(c["arguments"] for c in cases.CALLS if c["name"] == call["name"])
                assert call["arguments"] == whole, end
            (joined(events, Reasoning) + joined(events, Answer)).encode()  # no marks are left


@pytest.mark.parametrize("name", MODELS)
def test_a_call_of_a_tool_that_was_not_offered_stays_text(tmp_path, name):
    with open_model(tmp_path, name) as format:
        events = read_text(format, name, REFERENCES[name]["calling"], cases.TOOLS[:1])
    assert "book" not in [call["name"] for call in calls_of(events)]
    assert "please" in joined(events, Answer)


def test_markup_that_the_model_only_spells_is_text(tmp_path):
    spelled = f"<{QUOTE}|close|>argument<{QUOTE}|sep|>"
    reply = REFERENCES["Kimi-K3"]["calling"].replace("Zürich", spelled)
    with open_model(tmp_path, "Kimi-K3") as format:
        events = read_text(format, "Kimi-K3", f"<{QUOTE}|close|>think<{QUOTE}|sep|>{reply}")
    assert joined(events, Reasoning) == "<|close|>think<|sep|>" + cases.REASONING
    assert calls_of(events)[1]["arguments"] == {"city": "<|close|>argument<|sep|>"}


def test_harmony_takes_a_preamble_and_a_recipient_after_the_channel(tmp_path):
    reply = (
        "<|channel|>commentary<|message|>Looking.<|end|><|start|>assistant<|channel|>commentary "
        'to=functions.get_weather <|constrain|>json<|message|>{"city":"Zürich"}<|call|>'
    )
    with open_model(tmp_path, GPT_OSS) as format:
        events = read_text(format, GPT_OSS, reply)
    assert (joined(events, Answer), calls_of(events)) == ("Looking.", cases.CALLS[1:])


@pytest.mark.parametrize(
    ("answered", "expected"),
    [
        ([], "book get_weather"),
        ([0], "book 0 get_weather"),
        ([1], "book get_weather 1"),
        ([0, 1], "book 0 get_weather 1"),
    ],
)
@pytest.mark.parametrize("last", [[], ["Well?"]])
def test_harmony_keeps_a_call_that_got_no_result(tmp_path, answered, expected, last):
    template = (
        "{# <|channel|> #}{% for m in messages %}"
        "{{ m.tool_calls[0].function.name if m.tool_calls else m.content }} {% endfor %}"
    )
    results = [{"role": "tool", "tool_call_id": f"call_{n}", "content": f"{n}"} for n in answered]
    questions = [{"role": "user", "content": text} for text in last]
    with open_model(tmp_path, GPT_OSS, template) as format:
        calling = cases.calling(cases.CALLS) | {"reasoning_content": None}
        prompt = write(format, [calling, *results, *questions], cases.TOOLS)
    assert prompt.split() == expected.split() + last


def test_kimi_k2_5_gets_typescript_and_the_ids_that_it_would_have_written(tmp_path):
    template = (
        "{{ tools_ts_str or 'JSON' }}{% for m in messages %}{{ m.content }}"
        "{{ m.reasoning_content }}{{ m.tool_calls | map(attribute='id') | join }}"
        "{{ m.tool_call_id }}{% endfor %}"
    )
    twice = cases.round_trip(cases.CALLS[1:]) + cases.round_trip(cases.CALLS)[1:]
    beyond = {
        "type": "function",
        "function": {"name": "f", "parameters": {"$defs": {"A": {"oneOf": []}}}},
    }
    with open_model(tmp_path, "Kimi-K2.5", template) as format:
        prompt = write(format, twice, [*cases.TOOLS, cases.RICH_TOOL])
        assert write(format, twice, [beyond]).startswith("JSON")
    assert prompt.startswith(REFERENCES["Kimi-K2.5 tools"])
    first, second = ["get_weather:0"], ["book:1", "get_weather:2"]
    assert re.findall(r"functions\.(\w+:\d)", prompt) == 2 * first + 2 * second


@pytest.mark.parametrize("call_id", [None, "call_0"])
def test_kimi_k2_tells_apart_calls_that_the_client_did_not(tmp_path, call_id):
    template = "{# <|tool_calls_section_begin|> #}{% for m in messages %}{{ m.content }} "
    template += "{{ m.tool_call_id }}{% endfor %}"
    calls = [{"id": call_id, "function": call} for call in (*cases.CALLS, cases.CALLS[0])]
    results = [{"role": "tool", "tool_call_id": call_id, "content": "."}] * 3
    with open_model(tmp_path, "Kimi-K2", template) as format:
        prompt = write(format, [{"role": "assistant", "tool_calls": calls}, *results] * 2)
    assert re.findall(r"functions\.(\w+:\d)", prompt) == [
        *("book:0", "get_weather:1", "book:2"),
        *("book:3", "get_weather:4", "book:5"),
    ]


@pytest.mark.parametrize("name", ["GLM-4.7", "DeepSeek-V4", "MiniMax-M2"])
def test_a_long_run_of_spaces_in_a_value_is_read_in_one_pass(name):
    """Looking for the value's end from each space in turn would take hours."""
    dialect, city = MODELS[name][0], f"Z{' ' * 2_000_000}h"
    (opening,) = (marker for marker, to in dialect.turns[Part.ANSWER].items() if to is Part.CALLS)
    (closing,) = dialect.turns[Part.CALLS]
    calls = REFERENCES[name]["calling"].rpartition(opening)[2].partition(closing)[0]
    *_, last = dialect.read_calls(calls.replace("Zürich", city), {})
    assert last == ("get_weather", {"city": city})


def test_an_effort_that_the_model_lacks_is_refused(tmp_path):
    with open_model(tmp_path, "Kimi-K3") as format:
        assert "`thinking_effort=low`" in write(format, cases.MULTI_TURN, effort="low")
        with pytest.raises(BadInput, match="'medium'; use one of: low, high, max"):
            write(format, cases.MULTI_TURN, effort="medium")


@pytest.mark.parametrize("opening", ["<|tool_call|>", "<tool_call>"])
def test_granite_calls_follow_its_token_or_the_tag_that_it_spells(tmp_path, opening):
    files = {
        "tokenizer.json": byte_tokenizer(["<|end|>", "<|tool_call|>"]),
        "generation_config.json": {"eos_token_id": [256]},
        "chat_template.jinja": granite.DIALECT.signature,
    }
    with open_format(tmp_path, files) as format:

        def reply(text, tools=cases.TOOLS):
            return read(format, format.vocabulary.encode_prompt(f"{text}<|end|>"), tools=tools)

        calling = opening + json.dumps(cases.CALLS)
        assert calls_of(reply(calling)) == cases.CALLS
        assert joined(reply(calling, tools=[]), Answer) == calling.removeprefix("<|tool_call|>")
        assert joined(reply("The tag <tool_call> opens"), Answer) == "The tag <tool_call> opens"
