import pytest
from hypothesis import given
from hypothesis import strategies as st

from lumabri.engine.text.messages import check_messages, check_tools
from lumabri.errors import BadInput
from tests.support import conversations as cases


def nested(depth):
    return [nested(depth - 1)] if depth else []


def test_openai_spellings_come_to_one_form():
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    call = {"id": "1", "function": {"name": "f", "arguments": '{"x": 1}'}}
    given = [
        {"role": "developer", "content": parts},
        {"role": "assistant", "content": None, "tool_calls": [call], "refusal": None},
    ]
    checked = {"id": "1", "type": "function", "function": {"name": "f", "arguments": {"x": 1}}}
    assert check_messages(given) == [
        {"role": "system", "content": "ab"},
        {"role": "assistant", "content": "", "tool_calls": [checked]},
    ]


def test_results_are_named_and_put_in_the_order_of_their_calls():
    *before, first, second = cases.round_trip(cases.CALLS)
    checked = check_messages([*before, second, first, before[1]])
    assert checked[-3:-1] == [first | {"name": "book"}, second | {"name": "get_weather"}]


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([], "no messages"),
        ("Hello", "no messages"),
        ([{"role": "user<|end|>", "content": ""}], r"messages\[0\] has no known role"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], "image_url; only text"),
        ([{"role": "user", "images": ["aGk="]}], r"messages\[0\].images is not supported"),
        ([{"role": "assistant", "audio": {"id": "1"}}], r"messages\[0\].audio is not supported"),
        ([{"role": "user", "reasoning": "Hm"}], "only an assistant's may"),
        ([{"role": "assistant", "content": [{"type": "redacted_thinking"}]}], "redacted_thinking"),
        ([{"role": "user", "content": b"a"}], "holds a bytes"),
        ([{"role": "user", "content": nested(100)}], "nested"),
        ([{"role": "user", "content": "a" * (17 << 20)}], "over 16 MiB"),
        ([cases.calling([{"arguments": "{}"}])], "not a named function"),
    ],
)
def test_a_bad_message_is_named(messages, cause):
    with pytest.raises(BadInput, match=cause):
        check_messages(messages)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ('{"city": "Par', {"INVALID_JSON": '{"city": "Par'}),
        ("[1]", {"INVALID_JSON": "[1]"}),
        ("0", {"INVALID_JSON": "0"}),
        *[(empty, {}) for empty in (" ", "", None, "null", '""', "[]")],
        ('"{\\"a\\": 1}"', {"a": 1}),
        ('{"a": "\\ud83d"}', {"a": "\ufffd"}),
    ],
)
def test_an_earlier_call_is_taken_whatever_its_arguments(given, expected):
    [message] = check_messages([cases.calling([{"name": "no such", "arguments": given}])])
    assert message["tool_calls"][0]["function"] == {"name": "no such", "arguments": expected}


def test_half_a_character_is_replaced_and_cannot_forge_a_mark():
    [message] = check_messages([{"role": "user", "content": "a\ud83d b\udc00\udc03🙂"}])
    assert message["content"] == "a\ufffd b\ufffd\ufffd🙂"


@pytest.mark.parametrize(
    "fields",
    [
        {"content": "A", "reasoning": "R"},
        {"content": "A", "thinking": "R", "images": None, "annotations": [], "parsed": {"a": 1}},
        {"content": "A", "reasoning_content": "R", "reasoning": "R"},
        {"refusal": "A", "reasoning_details": [{"type": "reasoning.text", "text": "R"}]},
        {"content": "A", "thinking_blocks": [{"type": "thinking", "thinking": "R"}]},
        {"content": [{"type": "thinking", "thinking": "R"}, {"type": "output_text", "text": "A"}]},
        {"content": [{"type": "reasoning", "text": "R"}, {"type": "refusal", "refusal": "A"}]},
    ],
)
def test_each_clients_words_for_content_and_reasoning_are_read(fields):
    expected = {"role": "assistant", "content": "A", "reasoning_content": "R"}
    assert check_messages([{"role": "assistant"} | fields]) == [expected]


def result(content, **labels):
    return {"role": "tool", "content": content, **labels}


def calls(*ids):
    made = [{"id": id, "function": {"name": name}} for id, name in zip(ids, "fg", strict=False)]
    return {"role": "assistant", "tool_calls": made}


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (
            [calls("a", "a"), result("1", tool_call_id="a"), result("2", tool_call_id="a")],
            "f:1 g:2",
        ),
        ([calls(None, None), result("1"), result("2"), result("3")], "f:1 g:2 g:3"),
        ([calls("a", "b"), result("2", name="g"), result("1", tool_name="f")], "f:1 g:2"),
        ([calls(7), result("1", tool_call_id=7)], "f:1"),
        ([calls("a"), {"role": "user", "content": "Go"}, result("1", tool_call_id="a")], "f:1 :Go"),
        ([calls("a"), result("1", tool_call_id="z")], ":The result of z:\n1"),
        (
            [
                {"role": "assistant", "function_call": {"name": "f", "arguments": "{}"}},
                {"role": "function", "name": "f", "content": "1"},
            ],
            "f:1",
        ),
    ],
)
def test_a_result_finds_its_call_or_is_told_as_text(given, expected):
    _, *rest = check_messages(given)
    assert " ".join(f"{m.get('name', '')}:{m['content']}" for m in rest) == expected


WORDS = st.sampled_from(
    ["content", "tool_calls", "tool_call_id", "function", "name", "arguments", "id", "type", "text"]
)
JSON = st.recursive(
    st.none() | st.integers() | WORDS, lambda inner: st.lists(inner) | st.dictionaries(WORDS, inner)
)


@given(st.sampled_from(["tool", "assistant"]), st.dictionaries(WORDS, JSON))
def test_any_json_is_taken_or_refused_as_bad_input(role, fields):
    for check in (check_messages, check_tools):
        try:
            assert len(check([fields | {"role": role}])) == 1
        except BadInput as error:
            assert "; " in str(error)  # noqa: PT017
