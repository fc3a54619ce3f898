"""Constrained replies of the real model, whose tokens span several pieces of a grammar."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

import lumabri
from tests.support.conversations import DATE, TOOLS
from tests.support.schemas import check_valid, json_schema, random_schema

pytestmark = pytest.mark.granite


@pytest.fixture(scope="module")
def model(granite_pack):
    with lumabri.load(granite_pack) as model:
        yield model


def test_replies_to_seeded_schemas_are_valid(model):
    def ask(seed):
        wanted = json_schema(random_schema(seed))
        reply = model.complete("A short example:\n", response_format=wanted, seed=seed, max_new=80)
        reply.read()
        return reply

    with ThreadPoolExecutor(8) as threads:
        ended = [reply for reply in threads.map(ask, range(8)) if reply.finish_reason == "stop"]
    assert len(ended) >= 5
    for reply in ended:
        check_valid(reply.text, random_schema(reply.seed))
    assert model.verify(ended[0].receipt()).verified


def test_a_description_in_the_schema_reaches_the_model(model):
    field = {"type": "string", "description": "The name of the country that the city is in"}
    schema = {"type": "object", "properties": {"x": field}, "required": ["x"]}
    question = [{"role": "user", "content": "The city is Oslo."}]
    reply = model.chat(question, response_format=json_schema(schema), temperature=0, date=DATE)
    assert json.loads(reply.read()) == {"x": "Norway"}


def test_a_named_tool_is_called_although_the_model_would_choose_another(model):
    question = [{"role": "user", "content": "What is the weather in Oslo?"}]
    options = {"tools": TOOLS, "temperature": 0, "date": DATE, "max_new": 100}
    named = {"type": "function", "function": {"name": "book"}}
    for choice, offered in (("required", TOOLS[0]), (named, TOOLS[1])):
        reply = model.chat(question, tool_choice=choice, **options)
        assert reply.read() == ""
        [call] = reply.tool_calls
        assert call.name == offered["function"]["name"]
        check_valid(call.arguments, offered["function"]["parameters"])
    assert model.verify(reply.receipt()).verified
