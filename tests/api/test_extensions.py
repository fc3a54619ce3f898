"""Requests as the clients of other servers send them."""

import itertools
import json
import re

import pytest

from lumabri.api.bodies import Body
from lumabri.api.errors import ApiError
from lumabri.api.openai.requests import ChatRequest, CompletionRequest

CHAT = {"messages": [{"role": "user", "content": "Hi"}]}


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"repeat_penalty": 1.1}, {"repetition_penalty": 1.1}),
        ({"repeat_penalty": 1.1, "repetition_penalty": 1.1}, {"repetition_penalty": 1.1}),
        ({"top_k": -1}, {"top_k": 0}),
        ({"stop": ["", "a"], "tool_choice": "any"}, {"stop": ["a"], "tool_choice": "required"}),
        ({"stop": "", "reasoning_format": "auto"}, {}),
        ({"n_predict": 7}, {"max_tokens": 7}),
        ({"enable_thinking": False}, {"thinking": False}),
        ({"thinking": {"type": "enabled"}}, {"thinking": True}),
        ({"reasoning": {"effort": "low"}}, {"reasoning_effort": "low"}),
        ({"cache_prompt": True, "verbosity": "low", "prompt_cache_retention": "24h"}, {}),
        ({"store": True, "service_tier": "flex", "usage": {"include": True}}, {}),
        ({"typical_p": 1.0, "mirostat": 0, "modalities": ["text"], "functions": []}, {}),
    ],
    ids=str,
)
def test_another_servers_words_mean_what_ours_do(theirs, ours):
    assert ChatRequest.of(CHAT | theirs) == ChatRequest(**CHAT, **ours)


def test_minus_one_tokens_is_no_limit():
    assert ChatRequest.of(CHAT | {"max_tokens": -1}).options()["max_new"] is None
    assert CompletionRequest.of({"prompt": "a", "max_tokens": -1}).options()["max_new"] is None


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"repetition_penalty": 1.2, "repeat_penalty": 1.1}, "repeat_penalty", "twice"),
        ({"reasoning": {"effort": "low", "max_tokens": 9}}, "reasoning", "not supported"),
        ({"thinking": {"type": "enabled", "budget_tokens": 9}}, "thinking.budget_tokens", "max_t"),
        ({"reasoning_format": "none"}, "reasoning_format", "not supported"),
        ({"ignore_eos": True}, "ignore_eos", "ignore_eos"),
        ({"tools": [{"type": "file_search"}]}, "tools", "file_search"),
    ],
    ids=str,
)
def test_what_would_change_the_reply_is_never_dropped(fields, param, words):
    with pytest.raises(ApiError, match=words) as refused:
        ChatRequest.of(CHAT | fields)
    assert (refused.value.status, refused.value.param) == (400, param)


def test_half_a_character_becomes_the_replacement_character():
    pieces = (r"\ud83d", r"\uDE00", r"\\", "ud83d", r"\ud7ff", r"\"", "é")
    for chosen in itertools.product(pieces, repeat=4):
        text, body = '{"a": "' + "".join(chosen) + '"}', Body()
        body.extend(text.encode())
        assert body.parse()["a"] == re.sub("[\ud800-\udfff]", "\ufffd", json.loads(text)["a"])
