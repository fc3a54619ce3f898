"""Clients and frameworks against the real Granite model.

They keep their defaults, except that replies are greedy and nothing is traced.
"""

import asyncio
import json

import pytest
from pydantic import BaseModel

from tests.support.api import serve_api
from tests.support.clients import anthropic_client, ask_every_api, ollama_client, responses_client
from tests.support.conversations import TOOLS

pytestmark = pytest.mark.granite

CAPITAL = "What is the capital of France? Answer in one word."
WEATHER = "What is the weather in Boston?"
FACT = "Paris is in France. Give the city's name and its country."
REPORT = json.dumps({"temperature_celsius": 17, "sky": "foggy"})
FUNCTION = TOOLS[0]["function"]
ANTHROPIC_TOOL = {
    "name": FUNCTION["name"],
    "description": FUNCTION["description"],
    "input_schema": FUNCTION["parameters"],
}


class City(BaseModel):
    name: str
    country: str


PARIS = City(name="Paris", country="France")


def user(text):
    return [{"role": "user", "content": text}]


@pytest.fixture(scope="module")
def api(granite_pack, tmp_path_factory):
    home, env = tmp_path_factory.mktemp("api"), {"LUMABRI_THREADS": None}
    with serve_api(home, "--local", granite_pack, key="none", env=env) as api:
        yield api


@pytest.fixture(autouse=True)
def _documented_settings(api, monkeypatch):
    settings = {
        "OPENAI_BASE_URL": f"{api.url}/v1",
        "ANTHROPIC_BASE_URL": api.url,
        "OLLAMA_HOST": api.url,
        **dict.fromkeys(["OPENAI_API_KEY", "ANTHROPIC_API_KEY", "OLLAMA_API_KEY"], "none"),
        "OPENAI_AGENTS_DISABLE_TRACING": "1",
        "LANGSMITH_TRACING": "false",
        "LANGCHAIN_TRACING_V2": "false",
    }
    for name, value in settings.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def cities():
    """Those whose weather has been asked for."""
    return []


@pytest.fixture
def get_weather(cities):
    def get_weather(city: str) -> str:
        """Get the current weather in a city."""
        cities.append(city)
        return REPORT

    return get_weather


def test_a_conversation_with_a_tool_gives_the_same_ids_through_all_four_apis(api):
    rule, name, arguments = "Be brief.", FUNCTION["name"], {"city": "Boston"}
    drawn, start = {"temperature": 0.8, "seed": 5}, [{"role": "system", "content": rule}]
    call = {"name": name, "arguments": json.dumps(arguments)}
    chat = [
        {"role": "assistant", "tool_calls": [{"id": "c", "type": "function", "function": call}]},
        {"role": "tool", "tool_call_id": "c", "content": REPORT},
    ]
    items = [
        {"type": "function_call", "call_id": "c", **call},
        {"type": "function_call_output", "call_id": "c", "output": REPORT},
    ]
    use = {"type": "tool_use", "id": "c", "name": name, "input": arguments}
    result = {"type": "tool_result", "tool_use_id": "c", "content": REPORT}
    blocks = [{"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
    plain = [
        {"role": "assistant", "tool_calls": [{"function": call | {"arguments": arguments}}]},
        {"role": "tool", "tool_name": name, "content": REPORT},
    ]
    bodies = {
        "/v1/chat/completions": drawn
        | {"messages": start + user(WEATHER) + chat, "tools": TOOLS[:1], "max_tokens": 16},
        "/v1/responses": drawn
        | {"instructions": rule, "input": user(WEATHER) + items, "max_output_tokens": 16}
        | {"tools": [{"type": "function", **FUNCTION}]},
        "/v1/messages": drawn
        | {"system": rule, "messages": user(WEATHER) + blocks, "max_tokens": 16}
        | {"tools": [ANTHROPIC_TOOL]},
        "/api/chat": {"messages": start + user(WEATHER) + plain, "tools": TOOLS[:1]}
        | {"options": drawn | {"num_predict": 16}},
    }
    first, *others = ask_every_api(api, bodies, Authorization="Bearer none")
    assert others == [first] * 3
    assert len(first["token_ids"]) > 5


def test_openai(api):
    client, greedy = responses_client(api), {"model": api.model, "temperature": 0}
    text = client.create(input=CAPITAL, **greedy).output_text
    with client.stream(input=CAPITAL, **greedy) as stream:
        assert stream.get_final_response().output_text == text
    assert "Paris" in text

    greedy_with_tools = greedy | {"tools": [{"type": "function", **FUNCTION}]}
    with client.stream(input=WEATHER, **greedy_with_tools) as stream:
        asked = stream.get_final_response()
    [call] = asked.output
    assert (call.name, json.loads(call.arguments)) == ("get_weather", {"city": "Boston"})
    result = [{"type": "function_call_output", "call_id": call.call_id, "output": REPORT}]
    answered = client.create(input=result, previous_response_id=asked.id, **greedy_with_tools)
    assert "17" in answered.output_text

    assert client.parse(input=FACT, text_format=City, **greedy).output_parsed == PARIS
    parsed = api.client.chat.completions.parse(messages=user(FACT), response_format=City, **greedy)
    assert parsed.choices[0].message.parsed == PARIS


def test_anthropic(api):
    client = anthropic_client(api).messages
    greedy = {"model": api.model, "max_tokens": 100, "extra_body": {"temperature": 0}}
    whole = client.create(messages=user(CAPITAL), **greedy)
    with client.stream(messages=user(CAPITAL), **greedy) as stream:
        assert "".join(stream.text_stream) == whole.content[0].text
    assert ("Paris" in whole.content[0].text, whole.stop_reason) == (True, "end_turn")

    with client.stream(messages=user(WEATHER), tools=[ANTHROPIC_TOOL], **greedy) as stream:
        asked = stream.get_final_message()
    [call] = asked.content
    assert (asked.stop_reason, call.input) == ("tool_use", {"city": "Boston"})
    result = [{"type": "tool_result", "tool_use_id": call.id, "content": REPORT}]
    history = [*user(WEATHER), {"role": "assistant", "content": asked.content}, *user(result)]
    assert "17" in client.create(messages=history, tools=[ANTHROPIC_TOOL], **greedy).content[0].text

    assert client.parse(messages=user(FACT), output_format=City, **greedy).parsed_output == PARIS


def test_ollama(api, get_weather):
    client, greedy = ollama_client(api), {"model": api.model, "options": {"temperature": 0}}
    text = client.chat(messages=user(CAPITAL), **greedy).message.content
    chunks = client.generate(prompt=CAPITAL, stream=True, **greedy)
    assert "".join(chunk.response for chunk in chunks) == text
    assert "Paris" in text
    assert client.show(api.model).capabilities == ["completion", "tools"]

    asked = client.chat(messages=user(WEATHER), tools=[get_weather], **greedy).message
    [call] = asked.tool_calls
    assert call.function.arguments == {"city": "Boston"}
    history = [
        *user(WEATHER),
        asked,
        {"role": "tool", "tool_name": "get_weather", "content": REPORT},
    ]
    assert "17" in client.chat(messages=history, tools=[get_weather], **greedy).message.content

    shaped = client.chat(messages=user(FACT), format=City.model_json_schema(), **greedy)
    assert City.model_validate_json(shaped.message.content) == PARIS


@pytest.mark.parametrize("provider", ["openai", "openai-chat", "anthropic"])
def test_pydantic_ai(api, provider, get_weather, cities):
    from pydantic_ai import Agent

    def agent(**options):
        # Under the newest version of Anthropic's API, it would leave the temperature out.
        greedy = {"temperature": 0, "extra_headers": {"anthropic-version": "2023-06-01"}}
        return Agent(f"{provider}:{api.model}", model_settings=greedy, **options)

    async def run():
        text = (await agent().run(CAPITAL)).output
        async with agent().run_stream(CAPITAL) as stream:
            assert await stream.get_output() == text
        assert "Paris" in text
        assert "17" in (await agent(tools=[get_weather]).run(WEATHER)).output
        assert (await agent(output_type=City).run(FACT)).output == PARIS

    asyncio.run(run())
    assert cities == ["Boston"]


def test_the_agents_sdk(api, get_weather, cities):
    from agents import Agent, ModelSettings, Runner, function_tool, set_tracing_disabled

    set_tracing_disabled(True)

    def agent(**options):
        return Agent("a", model=api.model, model_settings=ModelSettings(temperature=0), **options)

    async def run():
        text = (await Runner.run(agent(), CAPITAL)).final_output
        events = Runner.run_streamed(agent(), CAPITAL).stream_events()
        raw = [event.data async for event in events if event.type == "raw_response_event"]
        assert "".join(e.delta for e in raw if e.type == "response.output_text.delta") == text
        assert "Paris" in text
        answered = await Runner.run(agent(tools=[function_tool(get_weather)]), WEATHER)
        assert "17" in answered.final_output
        assert (await Runner.run(agent(output_type=City), FACT)).final_output == PARIS

    asyncio.run(run())
    assert cities == ["Boston"]


@pytest.mark.parametrize(
    ("provider", "options"),
    [("openai", {}), ("openai", {"use_responses_api": True}), ("anthropic", {}), ("ollama", {})],
    ids=str,
)
def test_langchain(api, provider, options, get_weather, cities):
    from langchain.agents import create_agent
    from langchain.chat_models import init_chat_model

    model = init_chat_model(api.model, model_provider=provider, temperature=0, **options)
    text = model.invoke(CAPITAL).text
    assert "".join(chunk.text for chunk in model.stream(CAPITAL)) == text
    assert "Paris" in text
    modes = ["messages", "values"]  # The first makes it stream, and send back what it has joined.
    agent = create_agent(model, [get_weather])
    *_, (_, answered) = agent.stream({"messages": user(WEATHER)}, stream_mode=modes)
    assert ("17" in answered["messages"][-1].text, cities) == (True, ["Boston"])
    assert model.with_structured_output(City).invoke(FACT) == PARIS
