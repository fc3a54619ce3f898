"""Responses, Anthropic's API and Ollama's, through their own clients, on a tiny model."""

import anthropic
import ollama
import openai
import pytest

from tests.support.api import serve_api, write_thinker
from tests.support.clients import (
    anthropic_client,
    ask_every_api,
    ollama_client,
    post,
    responses_client,
)

HELLO = [{"role": "user", "content": "Hello"}]
DRAWN = {"temperature": 2, "seed": 8}  # Greedy, the tiny model writes only control tokens.
EXTRA = DRAWN | {"return_token_ids": True}
KEY = {"Authorization": "Bearer none"}
BODIES = {
    "/v1/responses": {"input": "Hello"},
    "/v1/messages": {"messages": HELLO},
    "/v1/messages/count_tokens": {"messages": HELLO},
    "/api/chat": {"messages": HELLO},
    "/api/generate": {"prompt": "Hello"},
}


@pytest.fixture(scope="module")
def api(pack_dir, tmp_path_factory):
    """It has two users, and too little memory for its whole context."""
    home = tmp_path_factory.mktemp("api")
    (home / "keys").write_text("other\n")
    env = {"LUMABRI_API_KEY_FILE": str(home / "keys"), "LUMABRI_API_GB": "0.01"}
    with serve_api(home, "--local", pack_dir, "--ctx", 8192, key="none", env=env) as api:
        yield api


@pytest.fixture(scope="module")
def expected(api):
    response = api.chat(max_tokens=12, **DRAWN)
    assert len(response.choices[0].message.content) > 5
    return response


def message_of(path, answer):
    """The text of an error, which must have the shape of its API."""
    if path.startswith("/api/"):
        return ollama.ResponseError(answer["error"]).error
    if path.startswith("/v1/messages"):
        return anthropic.types.ErrorResponse(**answer).error.message
    return openai.types.ErrorObject(**answer["error"]).message


def test_one_conversation_gives_the_same_ids_through_every_api(api):
    turns = [*HELLO, {"role": "assistant", "content": "Yes?"}, {"role": "user", "content": "Zoë"}]
    chat = [{"role": "system", "content": "Be brief."}, *turns]
    drawn = {"temperature": 1, "top_p": 0.9, "seed": 7}
    bodies = {
        "/v1/chat/completions": {"messages": chat, "max_tokens": 20, **drawn},
        "/v1/responses": {"instructions": "Be brief.", "input": turns, "max_output_tokens": 20},
        "/v1/messages": {"system": "Be brief.", "messages": turns, "max_tokens": 20, **drawn},
        "/api/chat": {"messages": chat, "options": {"num_predict": 20, **drawn}},
    }
    bodies["/v1/responses"] |= drawn
    first, *others = ask_every_api(api, bodies, **KEY)
    assert others == [first] * 3
    assert len(first["token_ids"]) > 5


def test_a_response_is_the_same_whole_streamed_and_stored(api, expected):
    client, request = (
        responses_client(api),
        {"model": "tiny", "input": "Hello", "extra_body": DRAWN},
    )
    whole = client.create(**request, max_output_tokens=12, top_logprobs=2)
    with client.stream(**request, max_output_tokens=12) as stream:
        deltas = [event.delta for event in stream if event.type == "response.output_text.delta"]
    assert whole.output_text == "".join(deltas) == expected.choices[0].message.content
    assert (whole.status, whole.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert {len(score.top_logprobs) for score in whole.output[0].content[0].logprobs} == {2}
    counted = client.input_tokens.count(model="tiny", input="Hello").input_tokens
    assert whole.usage.input_tokens == counted == expected.usage.prompt_tokens
    assert client.retrieve(whole.id) == whole


def test_a_response_builds_on_earlier_ones_but_not_on_their_instructions(api):
    client, previous, chat = responses_client(api), openai.omit, []
    for text in ("one", "two", "three"):
        response = client.create(
            model="tiny",
            input=text,
            instructions=f"Rule {text}",
            previous_response_id=previous,
            max_output_tokens=4,
            extra_body=EXTRA,
        )
        chat.append({"role": "user", "content": text})
        direct = api.chat([{"role": "system", "content": f"Rule {text}"}, *chat])
        assert response.lumabri["prompt_ids"] == direct.lumabri["prompt_ids"]
        chat.append({"role": "assistant", "content": response.output_text})
        previous = response.id


def test_a_stored_response_belongs_to_its_key_until_it_is_deleted(api):
    owner, other = responses_client(api), responses_client(api, "other")
    request = {"model": "tiny", "input": "Hello", "max_output_tokens": 4, "temperature": 0}

    def assert_unknown(client, response):
        with pytest.raises(openai.BadRequestError) as refused:
            client.create(**request, previous_response_id=response.id)
        assert refused.value.code == "previous_response_not_found"
        reference = {"input": [{"type": "item_reference", "id": response.output[0].id}]}
        with pytest.raises(openai.NotFoundError, match="is not stored"):
            client.create(**request | reference)
        for use in (client.retrieve, client.delete):
            with pytest.raises(openai.NotFoundError, match="is not stored"):
                use(response.id)

    stored = owner.create(**request)
    assert_unknown(other, stored)
    owner.delete(stored.id)
    assert_unknown(owner, stored)
    assert_unknown(owner, owner.create(**request, store=False))


def test_a_message_is_the_same_whole_and_streamed(api, expected):
    client = anthropic_client(api).messages
    request = {"model": "tiny", "messages": HELLO, "max_tokens": 12, "extra_body": EXTRA}
    whole = client.create(**request)
    with client.stream(**request) as stream:
        streamed = stream.get_final_message()
    counted = client.count_tokens(model="tiny", messages=HELLO).input_tokens
    text = expected.choices[0].message.content
    for message in (whole, streamed):
        usage = message.usage
        assert (message.content[0].text, message.stop_reason) == (text, "max_tokens")
        assert usage.input_tokens + usage.cache_read_input_tokens == counted
    assert counted == expected.usage.prompt_tokens
    stopped = client.create(**request, stop_sequences=["never", text[-1]])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", text[-1])


def test_a_final_assistant_message_is_continued_where_the_api_says_so(api):
    begun = [*HELLO, {"role": "assistant", "content": "Well,"}]
    chat = {"messages": begun, "max_tokens": 1}
    bodies = {
        "/v1/chat/completions": chat | {"continue_final_message": True},
        "/v1/messages": chat,
        "/api/chat": {"messages": begun, "options": {"num_predict": 1}},
        "/v1/responses": {"input": begun, "max_output_tokens": 1},
    }
    *continued, closed = (each["prompt_ids"] for each in ask_every_api(api, bodies, **KEY))
    assert continued == [continued[0]] * 3
    assert closed == api.chat(begun).lumabri["prompt_ids"] != continued[0]


def test_ollamas_replies_are_the_same_whole_and_streamed(api, expected):
    client, text = ollama_client(api), expected.choices[0].message.content
    options = DRAWN | {"num_predict": 12, "num_ctx": 2048}
    request = {"model": "tiny:latest", "options": options, "keep_alive": "5m"}
    whole = client.chat(messages=HELLO, logprobs=True, **request)
    *chunks, last = client.chat(messages=HELLO, stream=True, **request)
    assert whole.message.content == "".join(chunk.message.content for chunk in chunks) == text
    assert (last.done, last.done_reason, last.eval_count) == (True, "length", 12)
    assert (len(whole.logprobs), {chunk.done for chunk in chunks}) == (12, {False})

    first = client.generate(prompt="Hello", **request)
    ids = expected.lumabri["prompt_ids"]
    assert (first.response, first.context) == (text, ids + expected.lumabri["token_ids"])
    second = client.generate(prompt="Hello", context=first.context, **request)
    assert second.context[: second.prompt_eval_count] == first.context + ids


def test_ollamas_raw_prompt_has_no_template_and_no_short_limit(api):
    chunks = ollama_client(api).generate("tiny", "Hello", raw=True, options=DRAWN, stream=True)
    text = "".join(next(chunks).response for _ in range(20))
    chunks.close()
    body = {"prompt": "Hello", "max_tokens": 60, **DRAWN}
    assert post(api, "/v1/completions", body, **KEY)[1]["choices"][0]["text"].startswith(text)


def test_ollama_lists_shows_and_loads_the_model(api):
    client, card = ollama_client(api), api.client.models.retrieve("tiny")
    [listed], shown = client.list().models, client.show("tiny")
    assert (listed.model, listed.details.quantization_level) == ("tiny", card.quant)
    assert [each.model for each in client.ps().models] == ["tiny"]
    assert shown.modelinfo[f"{card.family}.context_length"] == card.context_length
    assert shown.capabilities == ["completion"]
    assert client.chat("tiny").done_reason == client.generate("tiny").done_reason == "load"
    assert api.request("/api/version", **KEY)[1]["version"].count(".") == 2
    for use in (client.show, client.chat):
        with pytest.raises(ollama.ResponseError, match="ask for tiny") as refused:
            use("llama3")
        assert refused.value.status_code == 404
    with pytest.raises(ollama.ResponseError, match="embeddings are not supported"):
        client.embed("tiny", "Hello")


def test_reasoning_is_apart_and_counted(tmp_path):
    with serve_api(tmp_path / "home", "--local", write_thinker(tmp_path / "thinker")) as api:
        request = {"model": api.model, "extra_body": EXTRA}
        thought = api.chat(max_tokens=5, **DRAWN).choices[0].message.reasoning_content
        response = responses_client(api).create(input="Hello", max_output_tokens=5, **request)
        create = anthropic_client(api).messages.create
        message = create(messages=HELLO, max_tokens=5, output_config={"effort": "high"}, **request)
        plain = create(messages=HELLO, max_tokens=5, thinking={"type": "disabled"}, **request)
        options = DRAWN | {"num_predict": 5}
        chat = ollama_client(api).chat(api.model, HELLO, think=True, options=options)
        assert ollama_client(api).show(api.model).capabilities == ["completion", "thinking"]
    assert thought
    assert response.output[0].content[0].text == message.content[0].thinking == thought
    assert (chat.message.thinking, plain.content[0].type) == (thought, "text")
    assert response.usage.output_tokens_details.reasoning_tokens == 5


def user_says(*parts):
    return [{"role": "user", "content": list(parts)}]


IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
FAILED_TOOL = {"type": "tool_result", "tool_use_id": "1", "content": [IMAGE]}
HIDDEN = {"type": "thinking", "thinking": "", "signature": "Eq8C"}


@pytest.mark.parametrize(
    ("path", "fields", "name"),
    [
        ("/v1/responses", {"input": user_says({"type": "input_image"})}, "input_image"),
        ("/v1/responses", {"input": [{"type": "web_search_call"}]}, "web_search_call"),
        ("/v1/responses", {"input": [HELLO[0] | {"audio": 1}]}, "input[0].audio"),
        ("/v1/responses", {"input": [{"type": "reasoning", "encrypted_content": "gA"}]}, "encry"),
        ("/v1/responses", {"input": [7]}, "input[0]"),
        ("/v1/responses", {"tools": [{"type": "web_search"}]}, "web_search"),
        ("/v1/responses", {"tool_choice": {"type": "file_search"}}, "file_search"),
        ("/v1/responses", {"background": True}, "background"),
        ("/v1/responses", {"conversation": "conv_1"}, "conversation"),
        ("/v1/responses", {"max_output_tokens": 0}, "max_output_tokens"),
        ("/v1/responses", {"max_output_tokens": 8000}, "memory budget"),
        ("/v1/responses", {"reasoning": {"effort": "high"}}, "reasoning.effort:"),
        ("/v1/responses", {"text": {"format": {"type": "yaml"}}}, "text.format:"),
        ("/v1/messages", {"stop_sequences": [1]}, "stop_sequences is not valid"),
        ("/v1/messages", {"messages": user_says(IMAGE)}, "'image'"),
        ("/v1/messages", {"messages": user_says(FAILED_TOOL)}, "content[0].content[0]"),
        ("/v1/messages", {"messages": [{"role": "assistant", "content": [HIDDEN]}]}, "hidden"),
        ("/v1/messages", {"messages": []}, "no messages"),
        ("/v1/messages", {"tools": [{"type": "web_search_20250305"}]}, "web_search_20250305"),
        ("/v1/messages", {"mcp_servers": [{}]}, "mcp_servers"),
        ("/v1/messages", {"context_management": {"edits": [{"type": "compact"}]}}, "compact"),
        ("/v1/messages", {"system": "a" * 9000}, "prompt is too long"),
        ("/v1/messages", {"max_tokens": 8000}, "memory budget"),
        ("/api/chat", {"messages": [HELLO[0] | {"images": ["AA=="]}]}, "messages[0].images"),
        ("/api/chat", {"think": True}, "think:"),
        ("/api/chat", {"format": {"not": {}}}, "format: in the schema, not at #"),
        ("/api/chat", {"options": {"top_p": 2}}, "options.top_p"),
        ("/api/chat", {"options": {"mirostat": 2}}, "options.mirostat"),
        ("/api/chat", {"options": {"repeat_last_n": 64, "repeat_penalty": 1.1}}, "repeat_last_n"),
        ("/api/chat", {"options": {"num_predict": 8000}}, "memory budget"),
        ("/api/generate", {"images": ["AA=="]}, "images"),
        ("/api/generate", {"suffix": "end"}, "suffix"),
        ("/api/generate", {"raw": True, "system": "Be brief."}, "system"),
        ("/api/generate", {"context": [99999]}, "99999"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_what_cannot_be_honoured_is_refused_by_name(api, path, fields, name):
    status, answer = post(api, path, BODIES[path] | fields, **KEY)
    assert status == 400
    assert name in message_of(path, answer)


@pytest.mark.parametrize("path", BODIES)
def test_keys_and_the_limits_on_bodies_hold_for_every_api(api, path):
    status, answer = post(api, path, BODIES[path])
    assert (status, "API key" in message_of(path, answer)) == (401, True)
    status, answer = api.request(path, b"[" + b"0," * (1 << 18) + b"0]", **KEY)
    assert (status, "JSON values" in message_of(path, answer)) == (400, True)
    status, answer = api.request(path, b" " * ((16 << 20) + 1), **KEY)
    assert (status, "16 MiB" in str(answer["error"])) == (413, True)


def test_anthropics_client_sends_its_key_in_its_own_header(api):
    with pytest.raises(anthropic.AuthenticationError):
        anthropic_client(api, "wrong").messages.count_tokens(model="tiny", messages=HELLO)
    listed = anthropic.Anthropic(base_url=api.url, api_key="other").models.list()
    assert [model.id for model in listed.data] == ["tiny"]
