"""The shortcuts that keep a hostile conversation cheap give the answers of the slow ways."""

import json
import re
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lumabri.engine.errors import ContextFull
from lumabri.engine.prompts import Prompts
from lumabri.engine.text.controls import Controls
from lumabri.engine.text.json_size import count_json_values
from lumabri.engine.text.template import Template
from tests.support.formats import byte_tokenizer, open_format

STRINGS = st.text('"\\,[{:é ', max_size=6)
VALUES = st.recursive(
    st.none() | st.integers() | STRINGS,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(STRINGS, inner, max_size=4),
)


def walk(value):
    if not isinstance(value, list | dict):
        return 1
    return 1 + max(1, sum(map(walk, value.values() if isinstance(value, dict) else value)))


@given(VALUES, st.sampled_from([None, 2]))
def test_values_are_counted_as_a_parser_finds_them(value, indent):
    assert count_json_values(json.dumps(value, indent=indent).encode()) == walk(value)


@given(st.sets(st.text("<|a.", min_size=1, max_size=12), max_size=30), st.text("<|a.b"))
def test_the_longest_control_token_is_found_as_by_trying_each(spellings, text):
    text += "".join(spellings)
    each = "|".join(map(re.escape, sorted(spellings, key=len, reverse=True))) or "(?!)"
    assert Controls(spellings, ()).split(text) == re.split(f"({each})", text)


def test_control_tokens_may_begin_with_one_another_to_any_depth():
    controls = Controls(["a" * length for length in range(1, 600)], ())
    assert controls.split("a" * 600) == ["", "a" * 599, "", "a", ""]


def test_a_template_sends_back_no_more_than_could_be_used():
    with closing(Template("{{ 'ab' * 10**7 }}")) as template:
        assert template.render("2026-01-31", {}, cut_chars=5) == "ababa"


def test_a_long_text_is_tokenized_only_until_it_cannot_fit(tmp_path, monkeypatch):
    with open_format(tmp_path, {"tokenizer.json": byte_tokenizer()}) as text_format:
        vocabulary, prompts, lengths = text_format.vocabulary, Prompts(text_format, 10**5, None), []
        assert len(prompts.raw("a" * 99_999).ids) == 99_999
        encode = vocabulary.encode_prompt
        monkeypatch.setattr(vocabulary, "encode_document", None)
        monkeypatch.setattr(
            vocabulary, "encode_prompt", lambda text: lengths.append(len(text)) or encode(text)
        )
        with pytest.raises(ContextFull, match="over 99999 tokens"):
            prompts.raw("a" * 3_000_000)
    assert sum(lengths) < 300_000
