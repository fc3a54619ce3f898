"""Calls that a model writes a little wrongly, and the types of their arguments."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lumabri.engine.text.dialects import granite
from lumabri.engine.text.events import Answer, Reasoning
from lumabri.engine.text.loose_json import read_whole
from lumabri.engine.text.parameters import conformed, typed
from tests.engine.text.test_dialects import MODELS, REFERENCES, calls_of, open_model
from tests.support import conversations as cases
from tests.support.formats import byte_tokenizer, joined, open_format, read

BOOK = {"name": "book", "arguments": {"room": "1.10", "nights": 2}}
ARGUMENTS = '{"room": "1.10", "nights": 2}'
JSON_CALL = json.dumps(BOOK)
ROOM, NIGHTS = "<parameter=room>\n1.10\n", "<parameter=nights>\n2\n"
FUNCTION = f"<function=book>\n{ROOM}</parameter>\n{NIGHTS}</parameter>\n</function>"
PAIRS = "<arg_key>room</arg_key><arg_value>1.10</arg_value><arg_key>nights</arg_key><arg_value>2"
INVOKE = (
    '<｜DSML｜invoke name="book">\n<｜DSML｜parameter name="room" string="true">1.10'
    '</｜DSML｜parameter>\n<｜DSML｜parameter name="nights" string="false">2</｜DSML｜parameter>\n'
)
KIMI_CALL = (
    '<|open|>tools<|sep|><|open|>call tool="book" index="1"<|sep|><|open|>argument key="room"'
    '<|sep|>1.10<|open|>argument key="nights" type="number"<|sep|>2<|close|>argument<|sep|>'
)


@pytest.fixture(scope="module")
def reply(tmp_path_factory):
    """The reasoning, answer and calls of a reply that the model ends by itself."""
    formats = {}
    for name in MODELS:
        with open_model(tmp_path_factory.mktemp("slips"), name) as formats[name]:
            pass  # Reading needs only the vocabulary.
    files = {
        "tokenizer.json": byte_tokenizer(["<|end|>", "<|tool_call|>"]),
        "generation_config.json": {"eos_token_id": [256]},
        "chat_template.jinja": granite.DIALECT.signature,
    }
    with open_format(tmp_path_factory.mktemp("slips"), files) as formats["Granite"]:
        pass

    def reply(name, text, ended=True, stop=()):
        ids = formats[name].vocabulary.encode_prompt(text) + [256] * ended
        prompt = REFERENCES.get(name, {"prompt": "?"})["prompt"]
        events = read(formats[name], ids, prompt, cases.TOOLS, stop)
        return joined(events, Reasoning), joined(events, Answer), calls_of(events)

    return reply


@pytest.mark.parametrize(
    "call",
    [
        JSON_CALL[:-1],
        JSON_CALL + "}",
        f"```json\n{JSON_CALL}\n```",
        f"[{JSON_CALL[:-1]}]",
        str(BOOK),
        '{name: "book", arguments: {room: "1.10", nights: 2,},}',
        json.dumps({"name": "book", "arguments": ARGUMENTS}),
        json.dumps({"name": "functions.book", "parameters": BOOK["arguments"]}),
        json.dumps({"type": "function", "function": BOOK}),
        json.dumps({"name": "book", **BOOK["arguments"]}),
        json.dumps({"name": "book", "arguments": {"input": ARGUMENTS}}),
        '{"name": "book", "arguments": {"room": "1.10", "nights": "2"}}',
    ],
)
@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("Qwen3", "<tool_call>\n%s\n</tool_call>"),
        ("Qwen3.5", "</think><tool_call>%s"),
        ("GLM-4.7", "</think><tool_call>%s</tool_call>"),
        ("Granite", "<|tool_call|>%s"),
        ("Granite", "<tool_call>%s</tool_call>"),
        ("Inkling", "book<|content_invoke_tool_json|>%s<|end_message|>"),
    ],
)
def test_slips_in_json(reply, name, form, call):
    assert reply(name, form % call) == ("", "", [BOOK])


@pytest.mark.parametrize(
    ("name", "text", "count"),
    [
        ("Qwen3", f"<tool_call>{JSON_CALL}\n{JSON_CALL}</tool_call>", 2),
        ("Qwen3", f"<tool_call>{JSON_CALL}\n<tool_call>{JSON_CALL}</tool_call>", 2),
        ("Qwen3", f"<tool_call>{FUNCTION}</tool_call>", 1),
        ("Qwen3.5", f"</think>{FUNCTION}", 1),
        ("Qwen3.5", f"</think>{FUNCTION}\n</tool_call>\n{FUNCTION}\n</tool_call>", 2),
        ("Qwen3.5", f"</think><tool_call>\n{FUNCTION}\n{FUNCTION}\n</tool_call>", 2),
        ("Qwen3.5", f"</think><tool_call>\n{FUNCTION}\n<tool_call>\n{FUNCTION}", 2),
        (
            "Qwen3.5",
            f"</think><tool_call><function=book>\n{ROOM}{NIGHTS}</function></tool_call>",
            1,
        ),
        ("Qwen3.5", f"</think><tool_call><function=book>{ROOM}{NIGHTS}</parameter></tool_call>", 1),
        ("Qwen3.5", "</think>" + FUNCTION.replace("</parameter>", "</parameter>" * 2), 1),
        ("Qwen3.5", "</think>" + FUNCTION.replace("</parameter>", "</parameter>\nSo."), 1),
        ("Qwen3.5", "</think>" + FUNCTION.replace("parameter", " parameter "), 1),
        ("GLM-4.7", f"</think><tool_call>book{PAIRS}</tool_call>", 1),
        ("GLM-4.7", f"</think><tool_call>book{PAIRS}</arg_value></arg_value></tool_call>", 1),
        ("GLM-4.7", "</think>" + f"<tool_call>book{PAIRS}</arg_value>" * 2, 2),
        ("GLM-4.7", f"</think><tool_call>book{ARGUMENTS}</tool_call>", 1),
        ("DeepSeek-V4", f"</think>{INVOKE}</｜DSML｜invoke>", 1),
        ("DeepSeek-V4", f"</think><｜DSML｜tool_calls>\n{INVOKE * 2}</｜DSML｜tool_calls>", 2),
        ("DeepSeek-V4", "</think>" + INVOKE.replace(' string="true"', ""), 1),
        ("DeepSeek-V4", "</think>" + INVOKE.replace('"true"', '"True"'), 1),
        ("DeepSeek-V4", "</think>" + INVOKE.replace('"false"', '"true"'), 1),
        ("DeepSeek-V4", f"</think><｜DSML｜toolcalls>\n{INVOKE}</｜DSML｜toolcalls>", 1),
        ("DeepSeek-V4", f"</think><｜DSML｜tool>\n{INVOKE}</｜DSML｜tool_calls>", 1),
        ("Kimi-K3", f"{KIMI_CALL}<|close|>message<|sep|>", 1),
        ("Kimi-K2", f"<|tool_call_begin|>book<|tool_call_argument_begin|>{ARGUMENTS}" * 2, 2),
        ("MiniMax-M2", f"</think><invoke name=book>{ARGUMENTS}</invoke>", 1),
        (
            "MiniMax-M2",
            '</think><minimax:tool_call>\n<invoke name="book">\n<parameter name="room">1.10\n'
            '<parameter name="nights">2</parameter>',
            1,
        ),
        ("Gemma-4", f"<|tool_call>call:book{ARGUMENTS}<tool_call|>", 1),
        ("Gemma-4", '<|tool_call>call:book{ room: <|"|>1.10<|"|>, nights: 2,}' * 2, 2),
        ("gpt-oss", f"<|channel|>commentary to=book<|message|>{ARGUMENTS[:-1]}", 1),
        ("gpt-oss", f"<|channel|>analysis to=functions.bookjson<|message|>{ARGUMENTS}}}", 1),
    ],
)
def test_slips_in_markup(reply, name, text, count):
    assert reply(name, text) == ("", "", [BOOK] * count)


@pytest.mark.parametrize(("name", "note"), [("MiMo", "\n a\n"), ("Qwen3.5", " a")])
def test_only_qwen_pads_a_value_with_line_breaks(reply, name, note):
    text = "</think><tool_call>\n<function=book>\n<parameter=note>\n a\n</parameter>\n</function>"
    assert reply(name, text)[2] == [{"name": "book", "arguments": {"note": note}}]


CALLS = {
    "Qwen3.5": f"<tool_call>\n{FUNCTION}\n</tool_call>",
    "Qwen3.6": FUNCTION,
    "GLM-4.7": f"<tool_call>book{PAIRS}</arg_value></tool_call>",
    "DeepSeek-V4": f"<｜DSML｜tool_calls>\n{INVOKE}</｜DSML｜invoke>\n</｜DSML｜tool_calls>",
}


@pytest.mark.parametrize(("name", "call"), CALLS.items())
def test_a_call_inside_reasoning_counts_only_if_the_reply_ends_there(reply, name, call):
    thought = f"Hm.\n\n{call}"
    assert reply(name, thought) == ("Hm.", "", [BOOK])
    assert reply(name, f"{thought}\n</think>No.") == (thought, "No.", [])
    assert reply(name, f"{thought}\n</think>{call}") == (thought, "", [BOOK])
    assert reply(name, thought, ended=False) == (thought, "", [])


@pytest.mark.parametrize("stray", ["<|channel|>commentary", "<|channel|>commentary to=assistant"])
def test_gpt_oss_may_put_a_stray_header_before_the_real_one(reply, stray):
    thought = f"{stray}<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    assert reply("gpt-oss", f"{thought}{stray}<|channel|>final<|message|>Hi") == ("Hm.", "Hi", [])


def test_a_function_without_parameters_may_lack_its_bracket(reply):
    calls = reply("Qwen3.5", "</think><tool_call><function=book</function></tool_call>")[2]
    assert calls == [{"name": "book", "arguments": {}}]


def test_what_only_begins_like_a_slip_is_kept(reply):
    assert reply("DeepSeek-V4", "</think>1 <") == ("", "1 <", [])


def test_words_around_a_call_are_kept(reply):
    assert reply("Qwen3.5", f"</think>So:\n{FUNCTION}\n Done.") == ("", "So: Done.", [BOOK])
    assert reply("Granite", f"<|tool_call|>[{JSON_CALL}] Done.") == ("", "Done.", [BOOK])
    mention = "I use <tool_call> tags."
    assert reply("Qwen3.5", f"{mention}\n{CALLS['Qwen3.5']}") == (mention, "", [BOOK])
    assert reply("Qwen3.5", f"</think>{mention}\n{CALLS['Qwen3.5']}") == ("", mention, [BOOK])


@pytest.mark.parametrize(
    "text",
    [
        "Write\n\n<function=NAME>\nand go on.",
        "<function=book> is the tag.",
        '<tool_call>\n{"name": "book", "arguments": {"room": "1',
        '<tool_call>{"name": "book", "arguments": {"room": "a "b" c"}}',
        '<tool_call>{"name": "book", "arguments": {"nights": }}',
        "<tool_call>[]",
    ],
)
def test_what_cannot_be_read_for_sure_stays_text(reply, text):
    assert reply("Qwen3.5", f"</think>{text}") == ("", text, [])


@pytest.mark.parametrize(
    "note", ["a </parameter> b", "x\n<parameter=other>\ny", "</function>", "<tool_call>", "\n\n"]
)
def test_a_value_may_hold_tags(reply, note):
    call = f"<tool_call>\n<function=book>\n<parameter=note>\n{note}\n</parameter>\n</function>"
    assert reply("Qwen3.5", f"</think>{call}\n</tool_call>")[2][0]["arguments"] == {"note": note}


@pytest.mark.parametrize(
    ("stop", "expected"),
    [
        ("</think>", ("Hm.", "", [])),
        ("<tool_call>", ("Hm.", "So.", [])),
        ("</tool_call>", ("Hm.", "So.", [BOOK])),
        ("<|im_start|>user", ("Hm.", "So.A", [BOOK])),
        ("<|im_start|>system", ("Hm.", "So.Auser", [BOOK])),
    ],
)
def test_a_stop_string_may_spell_a_control_token(reply, stop, expected):
    text = f"Hm.</think>So.{CALLS['Qwen3.5']}A<|im_start|>user"
    assert reply("Qwen3.5", text, stop=[stop]) == expected


DEFINITIONS = {
    "Version": {"type": "string"},
    "Alias": {"$ref": "#/$defs/Version"},
    "a/b": {"anyOf": [{"type": "string"}]},
    "Circle": {"anyOf": [{"$ref": "#/$defs/Circle"}, {"type": "number"}]},
}


@pytest.mark.parametrize(
    ("schema", "text", "expected"),
    [
        ({"$ref": "#/$defs/Version"}, "1.10", "1.10"),
        ({"allOf": [{"$ref": "#/$defs/Alias"}]}, "1.10", "1.10"),
        ({"$ref": "#/$defs/a~1b/anyOf/0"}, "true", "true"),
        ({"anyOf": [{"$ref": "#/$defs/Version"}, {"type": "null"}]}, "null", None),
        ({"$ref": "#/$defs/Circle"}, "1.10", 1.1),
        ({"$ref": "#/$defs/Missing"}, "1.10", 1.1),
        ({"const": "1.10"}, "1.10", "1.10"),
        ({"enum": [None, "1.10"]}, "1.10", "1.10"),
        ({"enum": ["auto", 1]}, "1", 1),
        ({"enum": [1, "2"]}, "2", "2"),
        ({"type": "STRING", "nullable": True}, "1.10", "1.10"),
        ({"type": "boolean"}, "TRUE", True),
        ({"type": "bool"}, "1", True),
        ({"type": ["boolean", "integer"]}, "1", 1),
        ({"type": "str"}, "1.10", "1.10"),
        ({"type": ["string", "array"]}, '["a"]', ["a"]),
        ({"type": ["string", "array"]}, "[a-z]*", "[a-z]*"),
        ({"type": ["string", "array"]}, "{}", "{}"),
        ({"type": ["string", "number"]}, "1.10", "1.10"),
        ({"type": "array"}, "['a', None,]", ["a", None]),
        ({"type": "integer"}, "three", "three"),
        ({}, "NaN", "NaN"),
        ({}, "'a'", "'a'"),
    ],
)
def test_a_value_has_the_type_of_its_schema(schema, text, expected):
    for parameters in (
        {"properties": {"x": schema}},
        {"allOf": [{"properties": {"x": schema}}]},
        {"additionalProperties": schema},
    ):
        value = typed(text, {"f": parameters | {"$defs": DEFINITIONS}}, "f", "x")
        assert (value, type(value)) == (expected, type(expected))


@pytest.mark.parametrize(
    ("schema", "given", "expected"),
    [
        ({"type": "integer"}, "2", 2),
        ({"type": "integer"}, "2.5", "2.5"),
        ({"type": "boolean"}, "False", False),
        ({"$ref": "#/$defs/Version"}, 101, "101"),
        ({"$ref": "#/$defs/Version"}, 1.1, 1.1),  # It may have been written as 1.10.
        ({"type": ["string", "integer"]}, "2", "2"),
        ({"enum": [1, "1"]}, 1, 1),
        ({"type": "array", "items": {"type": "number"}}, '["1.5", 2]', [1.5, 2]),
        ({"type": "array", "prefixItems": [{}], "items": {"type": "number"}}, ["1"], ["1"]),
        ({"properties": {"y": {"type": "null"}}}, {"y": "null", "z": "1"}, {"y": None, "z": "1"}),
        ({}, "2", "2"),
        ({"anyOf": [{"type": "integer"}, {"maxLength": 1}]}, "2", "2"),
        ({"anyOf": [{"properties": {"y": {"type": "string"}}}, True]}, {"y": 1}, {"y": 1}),
        ({"anyOf": [{"items": {"type": "string"}}, {"type": "null"}]}, [1], ["1"]),
    ],
)
def test_quotes_follow_the_schema(schema, given, expected):
    schemas = {"f": {"properties": {"x": schema}, "$defs": DEFINITIONS}}
    for arguments in ({"x": given}, {"arguments": {"x": given}}):
        assert json.dumps(conformed(arguments, schemas, "f")) == json.dumps({"x": expected})


def test_a_parameter_that_is_called_input_is_no_wrapper():
    arguments = {"input": {"x": 1}}
    assert conformed(arguments, {"f": {"properties": {"input": {}, "x": {}}}}, "f") == arguments


TEXT = st.text("a '\"\\\n{}],:é")
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=8,
)


@given(VALUES)
def test_mending_never_changes_what_a_value_means(value):
    assert read_whole(repr([value])) == read_whole(json.dumps([value])[:-1]) == [value]


@given(st.text("a1 '\"\\{}[],:"))
def test_any_text_is_read_or_refused(text):
    try:
        value = read_whole(text)
    except ValueError:
        with pytest.raises(ValueError):  # noqa: PT011
            json.loads(text)
    else:
        assert json.loads(json.dumps(value)) == value
