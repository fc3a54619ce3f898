"""The tiny model, through OpenAI's own client."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

import lumabri
from lumabri.kernels import NUMERICS_VERSION
from tests.support.api import serve_api, write_thinker
from tests.support.conversations import DATE, MULTI_TURN, TOOLS
from tests.support.swarm import wait_until

ENDLESS = {"logit_bias": {"256": -100}}


@pytest.fixture(scope="module")
def api(pack_dir, tmp_path_factory):
    with serve_api(tmp_path_factory.mktemp("api"), "--local", pack_dir) as api:
        yield api


@pytest.fixture(scope="module")
def model(pack_dir, tmp_path_factory):
    settings = lumabri.Settings(tmp_path_factory.mktemp("home"), threads=1)
    with lumabri.load(pack_dir, settings=settings) as model:
        yield model


def test_the_model_is_listed_and_another_is_not_found(api):
    assert api.client.models.retrieve("tiny").id == api.model == "tiny"
    assert api.chat(model="some-org/tiny").model == "tiny"
    with pytest.raises(openai.NotFoundError, match="ask for tiny") as refused:
        api.chat(model="gpt-4")
    assert refused.value.code == "model_not_found"


@pytest.mark.parametrize(
    "sampling",
    [
        {"temperature": 0},
        {"temperature": 2, "top_p": 0.8, "seed": -7},
        {"temperature": 0, "presence_penalty": -2},
        {"temperature": 0, "frequency_penalty": -1},
        {"temperature": 2, "top_k": 5, "min_p": 0.5, "repetition_penalty": 1.5, "seed": 3},
    ],
)
def test_a_reply_is_that_of_the_python_interface(api, model, sampling):
    response = api.chat(MULTI_TURN, sampling, max_tokens=40, **ENDLESS)
    reply = model.chat(MULTI_TURN, max_new=40, logit_bias={256: -100}, **sampling)
    assert response.choices[0].message.content == reply.read()
    for field in ("prompt_ids", "token_ids", "logits_sha256", "model_root"):
        assert response.lumabri[field] == getattr(reply.summary(), field)
    assert response.lumabri["date"] == DATE
    assert response.system_fingerprint == f"fp_{model.root[:32]}_n{NUMERICS_VERSION}"
    usage, prompt = response.usage, len(reply.prompt_ids)
    assert (usage.prompt_tokens, usage.completion_tokens) == (prompt, 40)
    assert (usage.total_tokens, response.choices[0].finish_reason) == (prompt + 40, "length")


def test_a_stream_adds_up_to_the_whole(api):
    request = {"model": "tiny", "messages": MULTI_TURN, "max_tokens": 40, "seed": 1, **ENDLESS}
    request |= {"temperature": 2, "logprobs": True, "top_logprobs": 2}
    whole = api.client.chat.completions.create(**request)
    chunks = list(
        api.client.chat.completions.create(
            **request, stream=True, stream_options={"include_usage": True}
        )
    )
    *choices, last = [chunk.choices[0] for chunk in chunks[:-1]]
    scores = [score for c in (*choices, last) if c.logprobs for score in c.logprobs.content]
    assert "".join(c.delta.content or "" for c in choices) == whole.choices[0].message.content
    assert [c.delta.role for c in choices] == ["assistant"] + [None] * (len(choices) - 1)
    assert ({c.finish_reason for c in choices}, last.finish_reason) == ({None}, "length")
    assert scores == whole.choices[0].logprobs.content
    assert [len(score.top_logprobs) for score in scores] == [2] * 40
    assert (chunks[-1].choices, chunks[-1].usage.total_tokens) == ([], whole.usage.total_tokens)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # OpenAI deprecates the endpoint
def test_completions_take_text_or_ids_and_stop_at_a_string(api, model):
    [a] = model.encode("a")
    request = {"model": "tiny", "temperature": 0, "logit_bias": {str(a): 100}, "logprobs": 1}
    create = api.client.completions.create
    [whole] = create(prompt="Hello", **request).choices
    assert (whole.text, whole.logprobs.text_offset) == ("a" * 16, list(range(16)))
    assert whole.logprobs.token_logprobs == [top["a"] for top in whole.logprobs.top_logprobs]
    assert create(prompt=[model.encode("Hello")], **request).choices == [whole]
    chunks = [chunk.choices[0] for chunk in create(prompt="Hello", stream=True, **request)]
    assert [(c.text, *c.logprobs.text_offset) for c in chunks[:-1]] == [("a", i) for i in range(16)]
    stopped = create(prompt="Hello", stop=["b", "aa"], **request)
    assert (stopped.choices[0].text, stopped.choices[0].finish_reason) == ("", "stop")
    assert stopped.lumabri["stop_string"] == "aa"


def test_reasoning_is_apart_from_the_answer(tmp_path):
    with serve_api(tmp_path / "home", "--local", write_thinker(tmp_path / "thinker")) as api:
        only_a = {"logit_bias": {"64": 100}, "max_tokens": 3}
        thinking = api.chat(**only_a).choices[0].message
        deltas = [chunk.choices[0].delta for chunk in api.chat(stream=True, **only_a)]
        answering = api.chat(reasoning_effort="none", **only_a).choices[0].message
    assert (thinking.reasoning_content, thinking.content) == ("aaa", "")
    assert [delta.reasoning_content for delta in deltas[:-1]] == ["a"] * 3
    assert answering.to_dict() == {"role": "assistant", "content": "aaa"}


def test_concurrent_replies_are_what_they_would_be_alone(api):
    def ask(number):
        reply = api.chat("ab" * number, max_tokens=60, temperature=1, seed=number, **ENDLESS)
        return reply.lumabri["token_ids"], reply.lumabri["logits_sha256"]

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(ask, range(8))) == [ask(number) for number in range(8)]


def test_a_shared_prefix_is_not_computed_again(api):
    first, second = (api.chat("z" * 300 + ending).usage for ending in "12")
    assert first.prompt_tokens_details.cached_tokens < 5
    assert second.prompt_tokens_details.cached_tokens >= 300


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("n", 129),
        ("audio", {"voice": "alloy"}),
        ("response_format", {"type": "yaml"}),
        ("tool_choice", "required"),
        ("tools", TOOLS),
        ("tools", [{"type": "function", "function": {"name": "f", "strict": True}}]),
        ("reasoning_effort", "high"),
        ("mirostat", 2),
        ("functions", [{"name": "f"}]),
        ("web_search_options", {}),
        ("tools", [{"type": "web_search"}]),
        ("max_tokens", -2),
        ("temperature", 3),
        ("max_tokens", 0),
        ("top_logprobs", 2),
        ("logit_bias", {"a": 1}),
        ("messages", "Hello"),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_what_cannot_be_honoured_is_refused_by_name(api, name, value, stream):
    with pytest.raises(openai.BadRequestError) as refused:
        api.chat(extra={name: value}, stream=stream)
    assert (refused.value.param, refused.value.type) == (name, "invalid_request_error")
    assert name in refused.value.body["message"]


def test_null_asks_for_nothing(api):
    assert api.chat(extra=dict.fromkeys(["audio", "n", "tools", "stream"])).choices
    assert list(api.chat(stream=True, stream_options={"include_obfuscation": None}))


def test_a_prompt_past_the_context_has_its_code(api):
    with pytest.raises(openai.BadRequestError) as refused:
        api.chat("a" * 9000)
    assert refused.value.code == "context_length_exceeded"


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        ("/v1/embeddings", b"{}", 404),
        ("/v1/completions", None, 405),
        ("/v1/completions", b"{", 400),
        ("/v1/completions", b"[]", 400),
        ("/v1/completions", b"[" * 100_000, 400),
        ("/v1/completions", rb'{"prompt": "\udcxx"}', 400),
        ("/v1/completions", b'{"prompt": ""}', 400),
        ("/v1/completions", b'{"prompt": [99999]}', 400),
        ("/v1/completions", b'{"prompt": ["a", ""]}', 400),
        ("/v1/completions", b'{"prompt": "a", "temperature": NaN}', 400),
        ("/v1/completions", b" " * ((16 << 20) + 1), 413),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_malformed_request_gets_an_error_of_the_same_shape(api, path, body, status):
    found, answer = api.request(path, body)
    assert (found, set(answer["error"])) == (status, {"message", "type", "param", "code"})
    wait_until(lambda: api.state()["requests"] == 0)


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://example.com"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Host": "example.com", "Origin": "http://example.com"},
        {"Host": "127.0.0.1.example.com"},
    ],
    ids=str,
)
def test_other_web_origins_are_refused(api, headers):
    body = json.dumps({"prompt": "a"}).encode()
    assert api.request("/v1/completions", body, Origin=api.url)[0] == 200
    assert api.request("/v1/completions", body, **headers)[0] == 403
    assert api.request("/swarm", **headers)[0] == 403


def test_a_final_message_is_continued_when_the_request_says_so(api, model):
    begun = [*MULTI_TURN, {"role": "assistant", "content": "It is"}]
    wishes = {"continue_final_message": True, "add_generation_prompt": False, "temperature": 0}
    wishes["chat_template_kwargs"] = {"enable_thinking": False}
    response = api.chat(begun, wishes, max_tokens=8, **ENDLESS)
    assert response.lumabri["prompt_ids"] == model.prompt_ids(MULTI_TURN) + model.encode("It is")
    reply = model.chat(begun, continue_final=True, temperature=0, max_new=8, logit_bias={256: -100})
    assert response.choices[0].message.content == reply.read()
    assert reply.message == {"role": "assistant", "content": "It is" + reply.text}
    assert model.verify(reply.receipt()).verified


@pytest.mark.parametrize(
    "wish",
    [
        {"continue_final_message": True},
        {"add_generation_prompt": False},
        {"chat_template_kwargs": {"persona": "pirate"}},
        {"chat_template_kwargs": {"enable_thinking": True}},
    ],
)
def test_a_wish_about_the_template_that_cannot_be_met_is_named(api, wish):
    with pytest.raises(openai.BadRequestError) as refused:
        api.chat(MULTI_TURN, wish)
    assert [refused.value.param] == list(wish)
