"""Several replies to one request, and prompts that are echoed and scored."""

import json
import socket

import openai
import pytest

import lumabri
from lumabri import kernels
from tests.support.api import serve_api, write_wide
from tests.support.conversations import MULTI_TURN
from tests.support.swarm import wait_until

WARM = {"temperature": 2, "logit_bias": {"256": -100}}
PROMPTS = ["Zoë 日本", "a" * 150, "b"]


@pytest.fixture(scope="module")
def api(pack_dir, tmp_path_factory):
    with serve_api(tmp_path_factory.mktemp("api"), "--local", pack_dir) as api:
        yield api


def complete(api, prompt, **parameters):
    parameters = {"model": api.model, "max_tokens": 6, "seed": 5} | WARM | parameters
    return api.client.completions.create(prompt=prompt, **parameters)


def test_each_of_n_replies_is_what_its_seed_gives_alone(api):
    response = api.chat(MULTI_TURN, n=10, seed=5, **WARM)
    alone = [api.chat(MULTI_TURN, seed=seed, **WARM) for seed in range(5, 15)]
    assert [choice.index for choice in response.choices] == list(range(10))
    for choice, other in zip(response.choices, alone, strict=True):
        assert choice.message == other.choices[0].message
        assert choice.lumabri["logits_sha256"] == other.lumabri["logits_sha256"]
    assert len({choice.message.content for choice in response.choices}) == 10
    usage = response.usage
    assert (usage.prompt_tokens, usage.completion_tokens) == (alone[0].usage.prompt_tokens, 120)


def test_a_client_puts_a_stream_of_several_replies_together(api):
    request = {"model": api.model, "messages": MULTI_TURN, "max_tokens": 9, "n": 3, "seed": 1}
    request |= WARM | {"stop": "e"}
    whole = api.client.chat.completions.create(**request)
    chunks = list(api.client.chat.completions.create(**request, stream=True))
    for choice in whole.choices:
        own = [c for chunk in chunks for c in chunk.choices if c.index == choice.index]
        assert "".join(c.delta.content or "" for c in own) == choice.message.content
        assert [c.delta.role for c in own] == ["assistant"] + [None] * (len(own) - 1)
        assert [c.finish_reason for c in own] == [None] * (len(own) - 1) + [choice.finish_reason]


def test_choices_go_prompt_by_prompt(api):
    response = complete(api, PROMPTS, n=2)
    alone = [complete(api, prompt, seed=seed) for prompt in PROMPTS for seed in (5, 6)]
    assert [choice.text for choice in response.choices] == [a.choices[0].text for a in alone]
    assert response.usage.prompt_tokens == sum(a.usage.prompt_tokens for a in alone[::2])


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_an_echo_has_the_scores_of_the_prompts_logits(api, pack_dir, tmp_path, max_tokens):
    with lumabri.load(pack_dir, settings=lumabri.Settings(tmp_path, threads=1)) as model:
        ids = [model.encode(prompt) for prompt in PROMPTS]
        rows = [list(map(kernels.log_softmax, model.logits(each)[:-1])) for each in ids]
    response = complete(api, ids, echo=True, logprobs=1, max_tokens=max_tokens)
    for choice, prompt, tokens, scores in zip(response.choices, PROMPTS, ids, rows, strict=True):
        rest = complete(api, prompt, max_tokens=1).choices[0].text if max_tokens else ""
        assert (choice.text, choice.finish_reason) == (prompt + rest, "length")
        got, count = choice.logprobs, len(tokens)
        assert len(got.tokens) == len(got.text_offset) == count + max_tokens
        chosen = [row[token] for row, token in zip(scores, tokens[1:], strict=True)]
        assert got.token_logprobs[:count] == [None, *chosen]
        likeliest = [top and max(top.values()) for top in got.top_logprobs[:count]]
        assert likeliest == [None, *(row.max() for row in scores)]
    assert response.choices[0].logprobs.text_offset[:9] == [0, 1, 2, 2, 3, 4, 4, 4, 5]
    assert response.usage.completion_tokens == 3 * max_tokens


@pytest.mark.parametrize("logprobs", [None, 2])
def test_a_streamed_echo_adds_up_to_the_whole(api, logprobs):
    whole = complete(api, PROMPTS, echo=True, logprobs=logprobs)
    chunks = list(complete(api, PROMPTS, echo=True, logprobs=logprobs, stream=True))
    for choice, prompt in zip(whole.choices, PROMPTS, strict=True):
        own = [c for chunk in chunks for c in chunk.choices if c.index == choice.index]
        assert (
            "".join(c.text for c in own)
            == choice.text
            == prompt + complete(api, prompt).choices[0].text
        )
        offsets = [offset for c in own if c.logprobs for offset in c.logprobs.text_offset]
        assert offsets == (choice.logprobs.text_offset if logprobs else [])


@pytest.mark.parametrize(
    ("param", "parameters"),
    [
        ("prompt", {"prompt": ["a"] * 65, "n": 2}),
        ("prompt", {"prompt": ["a" * 4000] * 66}),
        ("best_of", {"prompt": "a", "n": 2, "best_of": 3}),
        ("max_tokens", {"prompt": "a", "max_tokens": 0}),
        ("n", {"prompt": "a", "n": 0}),
    ],
)
def test_too_much_is_refused_by_name(api, param, parameters):
    with pytest.raises(openai.BadRequestError) as refused:
        complete(api, **parameters)
    assert refused.value.param == param


def test_one_failure_or_a_client_that_leaves_ends_every_reply(api):
    with pytest.raises(openai.BadRequestError, match="no token 99999"):
        complete(api, [[1], [99999], *[[2]] * 30], max_tokens=4000)
    wait_until(lambda: api.state()["requests"] == 0)
    body = json.dumps({"prompt": "a", "n": 128, "max_tokens": 4000} | WARM).encode()
    head = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"
    with socket.create_connection(api.address) as connection:
        connection.sendall(head % len(body) + body)
        wait_until(lambda: api.state()["requests"] == 1)
    wait_until(lambda: api.state()["requests"] == 0)


def test_replies_that_do_not_fit_together_take_turns_and_scores_count(tmp_path):
    model, env = write_wide(tmp_path / "wide"), {"LUMABRI_API_GB": "0.1"}
    with serve_api(tmp_path / "api", "--local", model, "--ctx", 1024, env=env) as api:
        # Without a limit, each would need the whole context of 32 MiB.
        turns = complete(api, "a", n=3, max_tokens=-1, stop=list("etaoin"))
        together = complete(api, "a", n=3, max_tokens=200, stop=list("etaoin"))
        assert [c.text for c in turns.choices] == [c.text for c in together.choices]
        assert complete(api, ["a" * 100], echo=True, logprobs=20).choices
        with pytest.raises(openai.BadRequestError, match="ask for fewer replies") as refused:
            complete(api, ["a" * 100] * 100, echo=True, logprobs=20)
        assert refused.value.code == "context_length_exceeded"
