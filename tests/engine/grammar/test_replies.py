"""Each format's grammar: it takes what the publisher's template writes, and only valid calls."""

import json
import random
from contextlib import ExitStack

import jsonschema
import pytest

from lumabri.engine.grammar.grammars import Grammars
from lumabri.engine.prompts import Prompt
from lumabri.engine.text import dialects
from lumabri.engine.text.dialects import granite
from lumabri.engine.text.events import Answer, Reasoning, ToolCall
from lumabri.engine.text.messages import Unsupported
from tests.engine.text.test_dialects import MODELS, REFERENCES
from tests.support import conversations as cases
from tests.support.formats import byte_tokenizer, joined, open_format, read
from tests.support.schemas import check_valid, json_schema, random_schema, tool

VOCAB_SIZE = 288
NAMES = [*MODELS, "Granite"]
TAGGED = ["Qwen3.5", "GLM-4.7", "DeepSeek-V4", "Kimi-K3", "Gemma-4"]
GRANITE = {
    "prompt": "<|start_of_role|>assistant<|end_of_role|>",
    "answering": f"{cases.ANSWER}<|end_of_text|>",
    "calling": f"<|tool_call|>{json.dumps(cases.CALLS, ensure_ascii=False)}<|end_of_text|>",
}
STRICT = [tool(t["function"]["name"], t["function"]["parameters"]) for t in cases.TOOLS]
# Inkling's template sorts a call's keys, and its grammar keeps the order of the schema.
SORTED = [
    tool(f["name"], p | {"properties": dict(sorted(p["properties"].items()))})
    for f, p in ((t["function"], t["function"]["parameters"]) for t in STRICT)
]
MARKUP = [b"\n</parameter>\n", b"\n</parameter>\n", b"</", b"<", b"<tool_call>", b"<function="]
MARKUP += [b"\n<parameter=note>\n", b"\n</function>\n"]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}


def named(name):
    return {"type": "function", "function": {"name": name}}


class Bench:
    """One format, with a token for each byte."""

    def __init__(self, format, reference):
        self.format, self.reference = format, reference
        self._grammars = Grammars(format, VOCAB_SIZE)

    def grammar(self, tools=(), prompt="prompt", **options):
        asked = Prompt([0], self.reference[prompt], tools=list(tools))
        return self._grammars.compile(self._grammars.constrain(asked, **options))

    def takes(self, grammar, text):
        ids, matcher = self.format.vocabulary.encode_prompt(text), grammar.follow([])
        for token in [*ids, min(self.format.stop_ids)]:
            if token not in matcher.allowed():
                return False
            if token in self.format.stop_ids:
                return True
            matcher.advance(token)
        raise AssertionError

    def wander(self, grammar, seed, tools=()):
        """The events of a reply of random tokens, with a liking for those that end something."""
        chance, matcher, ids = random.Random(seed), grammar.follow([]), []
        closing = []
        while not ids or ids[-1] not in self.format.stop_ids:
            allowed = matcher.allowed().tolist()
            if not closing and len(allowed) > 100 and chance.random() < 0.2:
                closing = list(chance.choice(MARKUP))
            ends = [token for token in allowed if token > 255 or token in b'"]},']
            if ids[-1:] == list(b"<"):  # DeepSeek's markup goes on with a control token.
                ends = [token for token in ends if token > 256]
            if closing and closing[0] in allowed:
                ids.append(closing.pop(0))
            else:
                closing = []
                ids.append(chance.choice(ends if ends and chance.random() < 0.4 else allowed))
            matcher.advance(ids[-1])
            assert len(ids) < 20_000
        return read(self.format, ids, self.reference["prompt"], tools)


@pytest.fixture(scope="module")
def benches(tmp_path_factory):
    models = MODELS | {"Granite": (granite.DIALECT, "<|end_of_text|> <|tool_call|>", "")}
    with ExitStack() as stack:
        found = {}
        for name, (dialect, special, unflagged) in models.items():
            unflagged += " <arg_value> </arg_value>" if "GLM" in name else ""
            files = {
                "tokenizer.json": byte_tokenizer(special.split(), dict.fromkeys(unflagged.split())),
                "tokenizer_config.json": {"eos_token": special.split()[0]},
                "chat_template.jinja": dialect.signature,
            }
            format = stack.enter_context(open_format(tmp_path_factory.mktemp("format"), files))
            found[name] = Bench(format, REFERENCES.get(name, GRANITE))
        yield found


def calls_of(events):
    return [event for event in events if isinstance(event, ToolCall)]


def test_every_format_with_tools_is_tested(benches):
    tested = {bench.format.dialect.signature for bench in benches.values()}
    assert tested == {dialect.signature for dialect in dialects._BY_TEMPLATE}


@pytest.mark.parametrize("name", NAMES)
def test_a_choice_of_tools_takes_the_publishers_replies_that_obey_it(benches, name):
    bench, tools = benches[name], SORTED if name == "Inkling" else STRICT
    answering, calling = bench.reference["answering"], bench.reference["calling"]

    def taken(**options):
        grammar = bench.grammar(tools, **options)
        return bench.takes(grammar, answering), bench.takes(grammar, calling)

    assert taken() == (True, True)
    assert taken(tool_choice="required") == (False, True)
    assert taken(tool_choice=named("get_weather")) == (False, False)
    is_one_call = name == "gpt-oss"
    assert taken(tool_choice=named("book")) == (False, is_one_call)
    assert taken(parallel_tool_calls=False) == (True, is_one_call)
    some = {"mode": "auto", "tools": [named("get_weather")]}
    assert taken(tool_choice={"type": "allowed_tools", "allowed_tools": some}) == (True, False)
    assert taken(response_format=json_schema(CITY)) == (False, True)
    assert not bench.takes(bench.grammar(tools), calling.replace("3", '"3"', 1))


@pytest.mark.parametrize("name", NAMES)
def test_json_begins_after_the_reasoning(benches, name):
    bench = benches[name]
    grammar = bench.grammar(response_format=json_schema(CITY))
    for answer, is_valid in [('{"city": "Oslo"}', True), ('{"city": 1}', False), ("", False)]:
        reply = bench.reference["answering"].replace(cases.ANSWER, answer)
        assert bench.takes(grammar, reply) == is_valid


@pytest.mark.parametrize(
    "name", ["Qwen3", "Qwen3.5", "GLM-4.5", "GLM-4.7", "DeepSeek-V4", "Gemma-4"]
)
def test_reasoning_that_is_turned_off_stays_off(benches, name):
    bench = benches[name]
    grammar = bench.grammar(prompt="prompt_without_thinking", response_format=json_schema(CITY))
    assert bench.takes(grammar, '{"city": "Oslo"}')
    assert not bench.takes(grammar, '<think>So.</think>{"city": "Oslo"}')


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.system
def test_whatever_the_grammar_allows_is_read_as_valid(benches, name):
    bench, reasoned = benches[name], False
    for seed in range(NAMES.index(name), 100, 3 if name in TAGGED else len(NAMES)):
        schemas = {"f": random_schema(seed), "f_2": random_schema(seed + 1000)}
        tools = [tool(*pair) for pair in schemas.items()]
        events = bench.wander(bench.grammar(tools, tool_choice="required"), seed, tools)
        assert calls_of(events), (seed, events)
        assert joined(events, Answer) == "", seed
        for call in calls_of(events):
            check_valid(call.arguments, schemas[call.name])
        events = bench.wander(bench.grammar(response_format=json_schema(schemas["f"])), seed)
        check_valid(joined(events, Answer), schemas["f"])
        reasoned |= bool(joined(events, Reasoning))
    assert reasoned == (name != "Granite")


@pytest.mark.parametrize("name", NAMES)
def test_free_text_cannot_open_a_call_that_escapes_the_schema(benches, name):
    bench, tools = benches[name], [tool("f", CITY | {"additionalProperties": False})]
    grammar = bench.grammar(tools)
    replies = [bench.wander(grammar, seed, tools) for seed in range(40)]
    assert {bool(calls_of(events)) for events in replies} == {False, True}
    for events in replies:
        for call in calls_of(events):
            check_valid(call.arguments, CITY)


@pytest.mark.parametrize("name", NAMES)
def test_a_tool_that_is_not_strict_is_never_refused(benches, name):
    bench = benches[name]
    hard = {"n": {"type": "integer", "not": {"const": 1}, "maximum": 9, "minimum": 0}}
    for schema, enforced in [
        ({"properties": hard, "required": ["n"]}, {"required": ["n"]}),
        ({"properties": {"s": {"pattern": "(?=x)"}}}, {"type": "object"}),
        (None, {"maxProperties": 0}),
        ({"type": "object", "properties": {}}, {"maxProperties": 0}),
    ]:
        tools = [tool("f", schema, strict=False)]
        [call] = calls_of(bench.wander(bench.grammar(tools, tool_choice=named("f")), 1, tools))
        check_valid(call.arguments, enforced)


@pytest.mark.parametrize("name", TAGGED)
@pytest.mark.parametrize(
    ("schema", "keyword"),
    [({"anyOf": [CITY, {"required": ["x"]}]}, "anyOf"), ({"properties": {"a>": {}}}, "properties")],
)
def test_what_tags_cannot_express_is_refused_by_name(benches, name, schema, keyword):
    with pytest.raises(Unsupported, match=f"parameters of f, {keyword} at #"):
        benches[name].grammar([tool("f", schema)])


@pytest.mark.parametrize("name", ["Qwen3", "Qwen3.5", "Kimi-K3"])
def test_a_recursive_union_and_a_tuple_as_pydantic_and_zod_write_them(benches, name):
    def kind(tag, **fields):
        properties = {"kind": {"const": tag, "type": "string"}} | fields
        return {"type": "object", "properties": properties, "required": list(fields)}

    either = {"oneOf": [{"$ref": "#/$defs/Not"}, {"$ref": "#/$defs/Pair"}]}
    pair = {"type": "array", "items": [{"enum": [1]}, {"type": "boolean"}], "maxItems": 2}
    definitions = {"Not": kind("not", of=either), "Pair": kind("pair", both=pair)}
    schema = {"$ref": "#/$defs/Not", "$defs": definitions}
    bench, tools = benches[name], [tool("f", schema)]
    grammar = bench.grammar(tools, tool_choice=named("f"))
    for seed in range(5):
        [call] = calls_of(bench.wander(grammar, seed, tools))
        jsonschema.Draft7Validator(schema).validate(json.loads(call.arguments))


@pytest.mark.parametrize(
    ("format", "text"),
    [
        ("date", "2028-02-29"),
        ("time", "23:59:01.5+01:00"),
        ("date-time", "2026-01-31T08:00:00Z"),
        ("duration", "P1DT2H30M"),
        ("email", "ada.l+x@example.org"),
        ("hostname", "a-b.example.org"),
        ("ipv4", "192.0.2.255"),
        ("ipv6", "2001:db8::8a2e:7334"),
        ("uri", "https://example.org/a%20b?c=d#e"),
        ("uuid", "123e4567-e89b-12d3-a456-426614174000"),
    ],
)
def test_a_format_holds_for_a_string_without_quotes(benches, format, text):
    bench, schema = benches["GLM-4.7"], {"properties": {"x": {"type": "string", "format": format}}}
    grammar = bench.grammar([tool("f", schema)])
    call = "</think><tool_call>f<arg_key>x</arg_key><arg_value>%s</arg_value></tool_call>"
    assert bench.takes(grammar, call % text)
    assert not bench.takes(grammar, call % f"{text} !")


def test_a_value_that_may_be_a_string_or_a_list_is_valid_as_it_is_read(benches):
    paths = {"anyOf": [{"type": "string"}, {"type": "array", "items": {"type": "string"}}]}
    bench = benches["GLM-4.7"]
    grammar = bench.grammar([tool("f", {"properties": {"x": paths}})])
    call = "</think><tool_call>f<arg_key>x</arg_key><arg_value>%s</arg_value></tool_call>"
    texts = ["a", "", "{}", '["a"]', "[1]"]
    assert [bench.takes(grammar, call % text) for text in texts] == [True] * 4 + [False]


def test_gemma_writes_nested_values_in_its_own_notation(benches):
    stops = {"type": "array", "items": {"$ref": "#/$defs/Stop"}, "maxItems": 2}
    properties = {"stops": {"anyOf": [stops, {"type": "null"}]}, "a b": {"type": "boolean"}}
    bench, tools = (
        benches["Gemma-4"],
        [tool("f", {"properties": properties, "$defs": {"Stop": CITY}})],
    )
    grammar, stop = bench.grammar(tools), '{city:<|"|>a,b:"c"<|"|>}'

    def call(*stops):
        return f'<|tool_call>call:f{{<|"|>a b<|"|>:true,stops:[{",".join(stops)}]}}<tool_call|>'

    assert [bench.takes(grammar, call(*[stop] * count)) for count in range(4)] == [1, 1, 1, 0]
    assert not bench.takes(grammar, call("{city:1}"))
    ids = bench.format.vocabulary.encode_prompt(call(stop))
    [found] = calls_of(read(bench.format, ids, tools=tools))
    assert json.loads(found.arguments) == {"a b": True, "stops": [{"city": 'a,b:"c"'}]}


@pytest.mark.parametrize("name", TAGGED)
def test_further_arguments_follow_their_schema(benches, name):
    bench, schema = benches[name], CITY | {"additionalProperties": {"enum": ["1", 2]}}
    tools = [tool("f", {"$ref": "#/$defs/Real", "$defs": {"Real": schema}})]
    grammar = bench.grammar(tools, tool_choice=named("f"))
    calls = [calls_of(bench.wander(grammar, seed, tools))[0] for seed in range(12)]
    for call in calls:
        check_valid(call.arguments, schema)
    assert any(len(json.loads(call.arguments)) > 1 for call in calls)
