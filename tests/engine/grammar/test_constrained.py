"""Constrained replies of the tiny model: valid, exact however they are run, and verifiable."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

import lumabri
from lumabri.engine.generate.constraints import DeadEnd
from lumabri.engine.grammar.matcher import GrammarMatcher
from lumabri.engine.receipt import read_receipts
from lumabri.errors import BadInput
from lumabri.limits import MAX_NESTING, MAX_SCHEMA_DEPTH, MAX_SCHEMA_PARTS, MAX_SCHEMA_PROPERTIES
from tests.support.api import write_caller
from tests.support.conversations import DATE
from tests.support.drafts import ScriptedDrafts, make_guessing_free
from tests.support.schemas import CLOSING, check_valid, json_schema, random_schema, tiny_id, tool

QUESTION = [{"role": "user", "content": "Fill it in."}]
ROW = {"type": "object", "properties": {"answer": {"enum": ["yes", "no"]}}, "required": ["answer"]}
TABLE = {"type": "array", "items": ROW, "minItems": 8, "maxItems": 8}
ENDLESS = {"type": "object", "properties": {"next": {"$ref": "#"}}, "required": ["next"]}
# The compiler cannot see that nothing may follow the opening bracket.
DOOMED = {
    "type": "array",
    "minItems": 1,
    "items": {"$ref": "#/$defs/Nothing"},
    "$defs": {"Nothing": {"$ref": "#/$defs/Nothing"}},
}


def load(pack, tmp_path_factory, **settings):
    settings = lumabri.Settings(tmp_path_factory.mktemp("home"), threads=1, date=DATE, **settings)
    return lumabri.load(pack, settings=settings)


@pytest.fixture(scope="module")
def model(pack_dir, tmp_path_factory):
    with load(pack_dir, tmp_path_factory) as model:
        yield model


def ask(model, schema, seed=1, **options):
    options = {"temperature": 1, "logit_bias": CLOSING, "max_new": 250} | options
    reply = model.complete("JSON: ", response_format=json_schema(schema), seed=seed, **options)
    reply.read()
    return reply.summary()


def bits(summary):
    return summary.token_ids, summary.logits_sha256


def test_for_a_hundred_schemas_every_reply_that_ends_by_itself_is_valid(model):
    with ThreadPoolExecutor(16) as threads:
        replies = list(threads.map(lambda seed: ask(model, random_schema(seed), seed), range(100)))
    ended = [reply for reply in replies if reply.finish_reason == "stop"]
    assert len(ended) >= 80
    for reply in ended:
        check_valid(reply.text, random_schema(reply.seed))


def test_json_mode_gives_an_object(model):
    options = {"seed": 1, "logit_bias": CLOSING, "response_format": {"type": "json_object"}}
    assert isinstance(json.loads(model.chat(QUESTION, **options).read()), dict)


def test_batching_and_speculation_change_no_bit(model, pack_dir, tmp_path_factory, monkeypatch):
    schemas = [TABLE, random_schema(1), TABLE, random_schema(2)]
    with load(pack_dir, tmp_path_factory, speculate=False) as plain:
        alone = [bits(ask(plain, schema, seed)) for seed, schema in enumerate(schemas)]
    # Guesses of the right reply, with a wrong token now and then, which may be forbidden.
    make_guessing_free(monkeypatch)
    texts = [model.encode("JSON: ") + ids for ids, _ in alone]
    monkeypatch.setattr(model._generator, "draft_source", ScriptedDrafts(texts, 0.8))
    with ThreadPoolExecutor(len(schemas)) as threads:
        together = list(threads.map(lambda seed: ask(model, schemas[seed], seed), range(4)))
    assert list(map(bits, together)) == alone
    assert len(alone[0][0]) / 2 < together[0].guesses_accepted < together[0].guesses


@pytest.mark.parametrize("leads_to_a_dead_end", [False, True])
def test_the_grammar_goes_back_with_a_reply_that_was_lied_to(
    model, cast, monkeypatch, leads_to_a_dead_end
):
    truth = ask(model, TABLE, max_new=10)
    for half in cast.halves:
        half.behave("far")
    chatter = cast.chatter(verify=None)
    chatter.wait_for(*cast.rogues)
    advance, advanced = GrammarMatcher.advance, []

    def lie_from_the_third(matcher, token):
        advanced.append(token)
        if len(advanced) == 3:
            cast.whole.behave("wrong")
        advance(matcher, 0 if leads_to_a_dead_end and len(advanced) == 4 else token)

    monkeypatch.setattr(GrammarMatcher, "advance", lie_from_the_third)
    reply = ask(chatter.model, TABLE, max_new=10)
    assert (bits(reply), reply.lies) == (bits(truth), 1)
    assert len(advanced) > len(truth.token_ids)


def test_a_dead_end_fails_its_reply_alone(model):
    with ThreadPoolExecutor(3) as threads:
        replies = [threads.submit(ask, model, schema) for schema in (TABLE, DOOMED, TABLE)]
    with pytest.raises(DeadEnd, match="cannot go on within its schema"):
        replies[1].result()
    assert bits(replies[0].result()) == bits(replies[2].result()) == bits(ask(model, TABLE))


def test_a_schema_that_never_ends_is_cut_by_the_length(model):
    assert ask(model, ENDLESS, max_new=50).finish_reason == "length"


def test_the_whole_range_of_a_type_is_no_obstacle(model):
    number = {"type": "number", "minimum": -1.7e308, "maximum": 1.7e308}
    schema = {"type": "array", "items": number, "minItems": 1, "maxItems": 2**31 - 1}
    check_valid(ask(model, schema).text, schema)


def test_a_bias_cannot_draw_what_the_grammar_forbids(model):
    bias = {256: 100, tiny_id("x"): 100, tiny_id("7"): -100}
    for temperature in (0, 1):
        reply = ask(model, {"const": 7}, logit_bias=bias, temperature=temperature, top_k=1)
        assert (reply.text.strip(), reply.finish_reason) == ("7", "stop")


def test_the_model_is_shown_its_schema_after_the_last_question(model):
    messages = [*QUESTION, {"role": "assistant", "content": "No."}, *QUESTION]
    wanted = json_schema(ROW | {"description": "Is it raining?"})
    reply = model.chat(messages, response_format=wanted)
    assert reply.prompt_ids == model.prompt_ids(messages, response_format=wanted)
    before, _, after = model.verify(reply.receipt()).prompt.rpartition("Fill it in.")
    assert "JSON" not in before
    assert json.dumps(wanted["json_schema"]["schema"]) in after


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    with load(write_caller(tmp_path_factory.mktemp("caller")), tmp_path_factory) as model:
        yield model


@pytest.mark.parametrize(
    "demand",
    [
        {"response_format": json_schema(TABLE)},
        {"tools": [tool("f", ROW, strict=False)], "tool_choice": "required"},
        {"tools": [tool("f", ROW)], "parallel_tool_calls": False},
    ],
)
def test_a_receipt_verifies_only_under_its_own_constraint(caller, demand, tmp_path):
    bias = CLOSING | {256: 3, 261: 6, 262: 12}
    reply = caller.chat(QUESTION, seed=2, logit_bias=bias, max_new=300, **demand)
    reply.read()
    reply.receipt().save(tmp_path / "receipt.json")
    [receipt] = read_receipts(tmp_path / "receipt.json")
    verdict = caller.verify(receipt)
    assert (verdict.verified, verdict.options, verdict.unrecorded) == (True, receipt.options, [])
    assert bool(receipt.tool_calls) == ("tools" in demand)

    again = caller.chat(QUESTION, seed=2, tools=receipt.tools, **receipt.options)
    again.read()
    assert again.token_ids == receipt.token_ids

    dropped = ("response_format", "tool_choice", "parallel_tool_calls")
    options = {name: value for name, value in receipt.options.items() if name not in dropped}
    assert caller.verify(replace(receipt, options=options)).wrong_tokens
    forged = [*receipt.token_ids[:-3], 0, *receipt.token_ids[-2:]]
    assert caller.verify(replace(receipt, token_ids=forged)).first_wrong == len(forged) - 3


def test_a_receipt_of_a_completion_verifies(model):
    reply = model.complete("JSON: ", response_format=json_schema(ROW))
    reply.read()
    assert model.verify(reply.receipt()).verified


def nested(levels):
    return {"items": nested(levels - 1)} if levels > 1 else {}


def chained(links):
    """Its references are met from the far end first, so no one walk goes deep."""
    definitions = {str(at): {"$ref": f"#/$defs/{at + 1}"} for at in range(links)}
    uses = [{"$ref": f"#/$defs/{at}"} for at in reversed(range(links))]
    return {"anyOf": uses, "$defs": definitions | {str(links): {}}}


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"properties": {"a": {"uniqueItems": True}}}, "uniqueItems at #/properties/a cannot"),
        ({"not": {}}, "not at # cannot"),
        ({"if": {}, "then": {}}, "if at # cannot"),
        ({"format": "colour"}, "format at # cannot"),
        ({"$ref": "other.json"}, r"\$ref at # is 'other.json'"),
        ({"$ref": "#/$defs/Missing"}, r"\$ref at #"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "oneOf has branches"),
        ({"oneOf": [ROW, ROW]}, "oneOf has branches"),
        ({"pattern": "(?=a)"}, "a pattern cannot"),
        ({"type": "text"}, "type at #"),
        ({"enum": 3}, "enum at #"),
        ({"const": float("nan")}, "const at #"),
        ({"minLength": -1}, "minLength at #"),
        ({"required": "a"}, "required at #"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, r"minimum \(2\) is greater"),
        ({"type": "integer", "multipleOf": 0}, "multipleOf"),
        ({"properties": {"a": 1}}, "#/properties/a is not a schema"),
        (nested(MAX_SCHEMA_DEPTH + 1), "/items is nested over"),
        (chained(MAX_SCHEMA_DEPTH), r"\$ref at .* is nested over"),
        ({"enum": list(range(MAX_SCHEMA_PARTS))}, "enum at # is past the limit of 20000 parts"),
        ({"const": "x" * 300_000}, "const at # is past the limit"),
        ({"pattern": "x" * 20_000}, "pattern at # is past the limit"),
        ({"properties": dict.fromkeys(map(str, range(MAX_SCHEMA_PROPERTIES + 1)), True)}, "prop"),
        ({"patternProperties": {f"^{n}$": {} for n in range(33)}}, "32 patternProperties"),
        ({"not": {}, "x-guidance": {"lenient": True}}, "not at # cannot"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_enforced_is_refused_by_its_keyword(model, schema, message):
    with pytest.raises(BadInput, match=message):
        model.chat(QUESTION, response_format=json_schema(schema))


@pytest.mark.system
def test_the_deepest_and_widest_schema_is_taken(model):
    schema = {"type": "null"}
    for _ in range(MAX_NESTING // 2 - 2):
        others = dict.fromkeys(map(str, range(MAX_SCHEMA_PROPERTIES - 1)), True)
        schema = {"type": "object", "properties": others | {"last": schema}}
    with ThreadPoolExecutor(1) as thread:  # Its stack is that of a server's threads.
        assert thread.submit(ask, model, schema, max_new=5).result().text.strip()[0] == "{"
    assert ask(model, nested(MAX_SCHEMA_DEPTH), max_new=5).token_ids


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"response_format": "json"}, "format is not known"),
        ({"response_format": {"type": "json_schema", "json_schema": {}}}, "format is not known"),
        ({"response_format": json_schema(dict)}, "response_format holds a type"),
        ({"tool_choice": "required"}, "there are no tools"),
        ({"tool_choice": "any", "tools": [tool("f", ROW)]}, "choice of tool is not known"),
        ({"tool_choice": tool("g", ROW), "tools": [tool("f", ROW)]}, "'g', which is not among"),
        ({"tools": [tool("f", {"type": "string"})]}, "parameters of f, type at #"),
        ({"tools": [tool("f", {"propertyNames": {"pattern": "a"}})]}, "of f, propertyNames at #"),
    ],
)
def test_a_demand_that_makes_no_sense_is_refused(caller, options, message):
    with pytest.raises(BadInput, match=message):
        caller.chat(QUESTION, **options)


def test_a_message_cannot_be_continued_under_a_constraint(model):
    begun = [*QUESTION, {"role": "assistant", "content": "{"}]
    with pytest.raises(BadInput, match="cannot be continued under a response_format"):
        model.chat(begun, continue_final=True, response_format={"type": "json_object"})
