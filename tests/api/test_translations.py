"""Histories with reasoning and calls, and replies with them, without a model."""

import asyncio
import json
from dataclasses import fields

import anthropic.types
import ollama
import openai.types.responses
import pytest
from pydantic import TypeAdapter

from lumabri.api.anthropic.requests import MessageRequest, grant_reasoning
from lumabri.api.anthropic.writer import MessageWriter
from lumabri.api.errors import ApiError
from lumabri.api.exchange import first_calls
from lumabri.api.ollama.requests import OllamaChat
from lumabri.api.ollama.writer import OllamaWriter
from lumabri.api.responses.requests import ResponseRequest
from lumabri.api.responses.store import ResponseStore, StoredResponse
from lumabri.api.responses.writer import ResponseWriter
from lumabri.api.translation import Output
from lumabri.engine.grammar.demand import read_demand
from lumabri.engine.reply import Summary
from lumabri.engine.text.events import Answer, Reasoning, ToolCall
from lumabri.engine.text.format import Abilities
from lumabri.engine.text.messages import check_messages
from lumabri.limits import MAX_PENDING_RESPONSE_BYTES

QUESTION = {"role": "user", "content": "Go"}
CALLS = [ToolCall("f", '{"a": 1}', "call_0"), ToolCall("files.read", '{"b": "é"}', "call_1")]
EVENTS = [Reasoning("Let me "), Reasoning("see."), Answer("One "), Answer("moment."), *CALLS]
CHAT = [
    QUESTION,
    {
        "role": "assistant",
        "content": "One moment.",
        "reasoning_content": "Let me see.",
        "tool_calls": [call.to_openai() for call in CALLS],
    },
    {"role": "tool", "tool_call_id": "call_0", "content": "first"},
    {"role": "tool", "tool_call_id": "call_1", "content": "second"},
]
READ = {"type": "function", "name": "read"}
FILES = {"type": "namespace", "name": "files", "description": "Files", "tools": [READ]}


def output():
    known = {"finish_reason": "tool_calls", "prompt_ids": [1, 2, 3], "token_ids": [4, 5]}
    known |= {"stop_string": None, "tool_calls": [{}], "reused": 1}
    summary = Summary(**{field.name: 0 for field in fields(Summary)} | known)

    async def items():
        for item in (*EVENTS, summary):
            yield 0, item

    return Output("m", "fp", 3, items())


def frames(writer):
    async def collect():
        return [frame async for frame in writer.stream(output())]

    return asyncio.run(collect())


def events(frames, kind):
    return [TypeAdapter(kind).validate_json(frame.partition("data: ")[2]) for frame in frames]


@pytest.fixture
def access():
    with ResponseStore().access("user") as access:
        yield access


@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_a_message_that_is_sent_back_is_the_same_turn(display):
    asked = MessageRequest.of({"messages": [QUESTION], "thinking": {"display": display}})
    message = anthropic.types.Message(**asyncio.run(MessageWriter(asked).whole(output())))
    assert message.content[0].thinking == ("" if display == "omitted" else "Let me see.")
    assert (message.stop_reason, message.usage.input_tokens) == ("tool_use", 2)
    streamed = events(frames(MessageWriter(asked)), anthropic.types.RawMessageStreamEvent)
    starts = [event for event in streamed if event.type == "content_block_start"]
    assert [(e.index, e.content_block.type) for e in starts] == list(
        enumerate(["thinking", "text", "tool_use", "tool_use"])
    )

    results = [
        {"type": "tool_result", "tool_use_id": "call_1", "content": "second"},
        {"type": "tool_result", "tool_use_id": "call_0", "content": "first"},
    ]
    turn = {"role": "assistant", "content": message.model_dump()["content"]}
    again = MessageRequest.of({"messages": [QUESTION, turn, {"role": "user", "content": results}]})
    assert check_messages(again.to_chat().messages) == check_messages(CHAT)


@pytest.mark.parametrize("way", ["whole", "encrypted", "reference", "previous"])
def test_a_response_that_is_sent_back_is_the_same_turn(access, way):
    request = {"input": "Go", "tools": [FILES], "include": ["reasoning.encrypted_content"]}
    asked = ResponseRequest.of(request)
    writer = ResponseWriter(asked, asked.history(access), access)
    streamed = events(frames(writer), openai.types.responses.ResponseStreamEvent)
    assert [event.sequence_number for event in streamed] == list(range(len(streamed)))
    response = streamed[-1].response
    assert [e.item for e in streamed if e.type == "response.output_item.done"] == response.output
    assert (response.output[3].namespace, response.output[3].name) == ("files", "read")

    items = response.model_dump()["output"]
    turn = {
        "whole": [QUESTION, *items],
        "encrypted": [QUESTION, items[0] | {"content": None}, *items[1:]],
        "reference": [QUESTION, *({"type": "item_reference", "id": i["id"]} for i in items)],
        "previous": [],
    }[way]
    results = [
        {"type": "function_call_output", "call_id": each["tool_call_id"], "output": each["content"]}
        for each in CHAT[2:]
    ]
    again = {"input": turn + results, "previous_response_id": None if turn else response.id}
    assert check_messages(ResponseRequest.of(again).history(access)) == check_messages(CHAT)


def test_ollamas_results_find_their_calls_by_name():
    whole = asyncio.run(OllamaWriter(OllamaChat.of({})).whole(output()))
    turn = ollama.ChatResponse(**whole).message.model_dump()  # The client drops the calls' ids.
    results = [
        {"role": "tool", "tool_name": "files.read", "content": "second"},
        {"role": "tool", "content": "first"},
    ]
    again = OllamaChat.of({"messages": [QUESTION, turn, *results]})
    assert check_messages(again.to_openai().messages) == check_messages(CHAT)


def test_without_parallel_calls_each_reply_gives_only_its_first():
    choice = {"type": "auto", "disable_parallel_tool_use": True}
    assert MessageRequest.of({"messages": [], "tool_choice": choice}).to_chat().keeps_one_call
    assert ResponseRequest.of({"parallel_tool_calls": False}).to_chat([]).keeps_one_call
    assert not ResponseRequest.of({}).to_chat([]).keeps_one_call

    async def both():
        for event in EVENTS:
            yield 0, event
            yield 1, event

    async def kept():
        return [item async for item in first_calls(both())]

    assert asyncio.run(kept()) == [(index, event) for event in EVENTS[:-1] for index in (0, 1)]


def test_allowed_tools_narrows_the_choice_and_not_the_prompt():
    tools = [{"type": "function", "name": "f"}, FILES]
    choice = {"type": "allowed_tools", "mode": "required", "tools": [READ | {"namespace": "files"}]}
    chat = ResponseRequest.of({"tools": tools, "tool_choice": choice}).to_chat([])
    demand = read_demand(chat.tools, tool_choice=chat.tool_choice)
    assert [tool["function"]["name"] for tool in chat.tools] == ["f", "files.read"]
    assert ([each["name"] for each in demand.functions], demand.must_call) == (["files.read"], True)


def test_keep_alives_and_failures_are_in_each_clients_own_words(access):
    error = ApiError(503, "no peer")
    writer = ResponseWriter(ResponseRequest.of({}), [], access)
    kind = openai.types.responses.ResponseStreamEvent
    alive, failed = events([writer.keep_alive(), writer.failure(error)], kind)
    assert (alive.type, failed.response.error.message) == ("response.in_progress", "no peer")

    writer = MessageWriter(MessageRequest.of({"messages": []}))
    [failed] = events([writer.failure(error)], anthropic.types.ErrorResponse)
    assert (failed.error.type, failed.error.message) == ("overloaded_error", "no peer")
    assert writer.keep_alive().startswith("event: ping\n")

    writer = OllamaWriter(OllamaChat.of({}))
    alive = ollama.ChatResponse.model_validate_json(writer.keep_alive())
    assert (alive.done, alive.message.content) == (False, "")
    assert json.loads(writer.failure(error)) == {"error": "no peer"}


def test_a_deferred_tool_is_offered_once_a_search_has_found_it():
    tools = [{"name": name, "input_schema": {}, "defer_loading": True} for name in "ab"]
    found = [{"type": "tool_reference", "tool_name": "b"}]
    result = {"type": "tool_result", "tool_use_id": "1", "content": found}
    asked = MessageRequest.of({"messages": [{"role": "user", "content": [result]}], "tools": tools})
    assert [tool["function"]["name"] for tool in asked.to_chat().tools] == ["b"]


def test_documents_and_failures_reach_the_model():
    document = {"type": "document", "title": "T", "source": {"type": "text", "data": "D"}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": "gone", "is_error": True}
    asked = MessageRequest.of({"messages": [{"role": "user", "content": [result, document]}]})
    texts = [[part["text"] for part in each["content"]] for each in asked.to_chat().messages]
    assert texts == [["Error: gone"], ["T\n\nD\n\n"]]


PLAIN = Abilities(call_tools=True, reason=False, stop_reasoning=True, efforts=())
SWITCHED = Abilities(call_tools=True, reason=True, stop_reasoning=True, efforts=("high", "max"))
ALWAYS = Abilities(call_tools=True, reason=True, stop_reasoning=False, efforts=("low", "high"))


@pytest.mark.parametrize(
    ("can", "wish", "granted"),
    [
        (PLAIN, (True, "high"), (None, None)),
        (SWITCHED, (True, "low"), (True, "high")),
        (SWITCHED, (False, "high"), (False, None)),
        (ALWAYS, (False, "high"), (None, "low")),
        (ALWAYS, (None, "medium"), (None, "low")),
        (ALWAYS, (None, "max"), (None, "high")),
        (ALWAYS, (None, None), (None, None)),
    ],
)
def test_reasoning_is_as_near_to_anthropics_wish_as_the_model_allows(can, wish, granted):
    assert grant_reasoning(can, *wish) == granted


def test_a_full_store_takes_from_the_user_who_holds_most():
    entry = StoredResponse(b"x" * 1000, b"", ())
    store = ResponseStore(4 * entry.size_bytes)
    store.put("bob", "b", entry)
    for name in "123456":
        store.put("ada", name, entry)
        assert store.get("ada", "1")  # What is in use stays.
    assert [name for name in "123456" if store.get("ada", name)] == ["1", "5", "6"]
    assert (store.get("bob", "b"), store.get("ada", "b")) == (entry, None)
    store.put("ada", "huge", StoredResponse(b"x" * 10_000, b"", ()))
    assert (store.get("bob", "b"), store.get("ada", "huge")) == (entry, None)


def test_unanswered_requests_keep_no_more_than_their_bound():
    store = ResponseStore()
    with store.access("ada") as first:
        with store.access("bob") as second:
            store.hold(second, MAX_PENDING_RESPONSE_BYTES)
            with pytest.raises(ApiError, match="too many large requests"):
                ResponseWriter(ResponseRequest.of({}), [], first)
        ResponseWriter(ResponseRequest.of({}), [], first)


def test_references_cannot_add_up_to_more_than_a_body(access):
    item = json.dumps({"role": "user", "content": "x" * (1 << 20)}).encode()
    access.store.put("user", "resp_1", StoredResponse(b"", b"[]", (item,)))
    assert len(ResponseRequest.of({"input": [{"id": "msg_1_0"}] * 15}).history(access)) == 15
    with pytest.raises(ApiError, match="larger than a request may be"):
        ResponseRequest.of({"input": [{"id": "msg_1_0"}] * 17}).history(access)
