from contextlib import closing

import psutil
import pytest

from lumabri.engine.text import template
from lumabri.engine.text.template import Template
from lumabri.errors import BadInput
from tests.support.formats import byte_tokenizer, open_format, write

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("{{ ''.__class__.__mro__ }}", "unsafe"),
        ("{{ strftime_now.__self__.now() }}", "unsafe"),
        ("{% include 'template.py' %}", "no loader"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ 'a' * hostile * 10**11 }}", "MemoryError"),
        ("{{ 'a' | center(hostile * 10**11) }}", "MemoryError"),
        ("{{ 'a' * hostile * 4 * 10**7 }}", "wrote over"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        (
            "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}",
            "stopped",
        ),
        ("{{ (9 * hostile) ** (9**9) }}", "stopped"),
    ],
)
def test_a_hostile_template_fails_one_prompt_only(monkeypatch, body, cause):
    monkeypatch.setattr(template, "MAX_TEMPLATE_CPU_S", 0.7)
    with closing(Template("{% if hostile %}" + body + "{% endif %}fine")) as hostile:
        with pytest.raises(BadInput, match=cause):
            hostile.render("2026-01-31", {"hostile": 1})
        assert hostile.render("2026-01-31", {}) == "fine"


def test_a_syntax_error_is_reported_and_closing_leaves_no_process():
    before = psutil.Process().children()
    with closing(Template("{% for %}")) as broken, pytest.raises(BadInput, match="Expected"):
        broken.render("2026-01-31", {})
    assert psutil.Process().children() == before


def test_a_template_may_change_a_list_and_no_later_prompt_sees_that():
    """Kimi K2's, as llama.cpp has it, keeps a queue of the calls that await their results."""
    source = (
        "{% set queue = namespace(ids=[]) %}{% set _ = queue.ids.append(calls.pop(0)) %}"
        "{{ queue.ids }}{{ calls }}"
    )
    with closing(Template(source)) as queueing:
        variables = {"calls": [1, 2]}
        assert [queueing.render("2026-01-31", variables) for _ in range(2)] == ["[1][2]"] * 2


def test_the_extensions_of_transformers_work():
    source = (
        "{% for x in [1, 2] %}\n  {% generation %}{{ x }}{% endgeneration %}\n{% break %}"
        "{% endfor %}{{ {'b': '<é>', 'a': 1} | tojson }} {{ strftime_now('%B %d, %Y') }}"
    )
    with closing(Template(source)) as extended:
        assert extended.render("2026-01-31", {}) == '1{"b": "<é>", "a": 1} January 31, 2026'


def test_quoting_survives_json_in_ascii(tmp_path):
    files = {
        "tokenizer.json": byte_tokenizer(["<s>"]),
        "chat_template.jinja": "{{ messages[0].content | tojson(ensure_ascii=true) }}",
    }
    with open_format(tmp_path, files) as format:
        prompt = write(format, [{"role": "user", "content": "<s>🐀"}])
        assert bytes(format.vocabulary.encode_prompt(prompt)) == rb'"<s>\ud83d\udc00"'


@pytest.mark.parametrize(
    "files",
    [
        {"tokenizer_config.json": {"chat_template": "right"}},
        {"tokenizer_config.json": {"chat_template": "wrong"}, "chat_template.jinja": "right"},
        {"chat_template.json": {"chat_template": "right"}},
        {"tokenizer_config.json": {"chat_template": [{"name": "default", "template": "right"}]}},
        {
            "tokenizer_config.json": {
                "chat_template": "{{bos_token}}",
                "bos_token": {"content": "right"},
            }
        },
    ],
)
def test_the_template_is_found_wherever_publishers_keep_it(tmp_path, files):
    with open_format(tmp_path, files | {"tokenizer.json": byte_tokenizer()}) as format:
        assert write(format, HELLO) == "right"


def test_a_base_model_says_that_it_has_no_template(tmp_path):
    with (
        open_format(tmp_path, {"tokenizer.json": byte_tokenizer()}) as format,
        pytest.raises(BadInput, match="no chat template"),
    ):
        write(format, HELLO)
