"""Structured output and chosen tools, through OpenAI's own client."""

import json
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Literal

import openai
import pytest
from pydantic import BaseModel, Field

from tests.support.api import serve_api, write_caller
from tests.support.schemas import CLOSING, json_schema, tool
from tests.support.swarm import wait_until

QUESTION = [{"role": "user", "content": "Fill it in."}]
BRIEF = {str(token): bias for token, bias in (CLOSING | {256: 8, 261: 11}).items()}


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: Annotated[int, Field(ge=1, le=9)]


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"
    name: Annotated[str, Field(max_length=8)] | None


class Home(BaseModel):
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    model = write_caller(tmp_path_factory.mktemp("caller"))
    with serve_api(tmp_path_factory.mktemp("api"), "--local", model) as api:
        yield api


def asking(api, seed=1, **parameters):
    return dict(
        model=api.model,
        messages=QUESTION,
        logit_bias=BRIEF,
        seed=seed,
        max_tokens=400,
        **parameters,
    )


def test_parse_gives_an_instance_and_streams_the_same(api):
    completions = api.client.chat.completions
    message = completions.parse(**asking(api, response_format=Home)).choices[0].message
    assert isinstance(message.parsed, Home)
    with completions.stream(**asking(api, response_format=Home)) as stream:
        assert stream.get_final_completion().choices[0].message.parsed == message.parsed


def test_a_named_tool_is_called_once_with_its_own_arguments(api):
    tools = [openai.pydantic_function_tool(Cat), openai.pydantic_function_tool(Dog)]
    named = {"type": "function", "function": {"name": "Dog"}}
    [choice] = api.client.chat.completions.parse(
        **asking(api, tools=tools, tool_choice=named)
    ).choices
    [call] = choice.message.tool_calls
    assert isinstance(call.function.parsed_arguments, Dog)
    assert (choice.finish_reason, choice.message.content or "") == ("tool_calls", "")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("name", "value", "keyword"),
    [
        ("response_format", json_schema({"uniqueItems": True}), "uniqueItems"),
        ("response_format", json_schema({"oneOf": [{}, {}]}), "oneOf"),
        ("response_format", json_schema({"enum": list(range(30_000))}), "enum"),
        ("tools", [tool("f", {"dependentRequired": {"a": ["b"]}})], "dependentRequired"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused_by_its_keyword(
    api, name, value, keyword, stream
):
    with pytest.raises(openai.BadRequestError, match=keyword) as refused:
        api.chat(extra={name: value}, stream=stream)
    assert refused.value.param == name


def complete(api, schema):
    body = {"prompt": "A", "max_tokens": 100, "response_format": json_schema(schema)}
    headers = {"Content-Type": "application/json"}
    return api.request("/v1/completions", json.dumps(body).encode(), **headers)


def test_a_completion_takes_a_format(api):
    _, completion = complete(api, {"const": [1]})
    assert json.loads(completion["choices"][0]["text"]) == [1]


def test_a_dead_end_is_the_clients_error(api):
    status, body = complete(api, {"$ref": "#"})
    assert status == 400
    assert "cannot go on within its schema" in body["error"]["message"]


@pytest.mark.system
def test_schemas_that_are_slow_to_compile_hold_up_no_other_request(api):
    """Each takes seconds to check, and only then turns out to have a fault."""
    slow = [{"pattern": f"^\\pL\\pL\\pL\\pL{n}$", "maxLength": 50} for n in range(900)]
    schema = {"type": "array", "prefixItems": [*slow, {"pattern": "(?=a)"}]}
    with ThreadPoolExecutor(2) as threads:
        refusals = [threads.submit(complete, api, schema) for _ in range(2)]
        wait_until(lambda: api.state()["requests"] == 2)
        assert api.chat(max_tokens=2).choices
        assert not any(refusal.done() for refusal in refusals)
    assert [refusal.result()[0] for refusal in refusals] == [400, 400]
