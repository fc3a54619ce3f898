"""`continue_final` and `template_options`, in each format."""

import pytest

from lumabri.engine.prompts import Prompts
from lumabri.engine.text.controls import CUT, QUOTE
from lumabri.engine.text.events import Answer, Reasoning
from lumabri.errors import BadInput
from tests.engine.text.test_dialects import REFERENCES, WITHOUT_TEMPLATE, WRITABLE, open_model
from tests.support import conversations as cases
from tests.support.formats import byte_tokenizer, joined, open_format, read

QUESTION = cases.MULTI_TURN[:1]
EVERY_FORMAT = [
    name if name in WITHOUT_TEMPLATE else pytest.param(name, marks=pytest.mark.system)
    for name in WRITABLE
    if name != "Kimi-K2"  # which does not reason
]


def open_published(folder, name):
    return open_model(folder, name, None if name in WITHOUT_TEMPLATE else cases.templates()[name])


def prompt(format, messages, tools=None, thinking=None, **options):
    prompts = Prompts(format, 100_000, cases.DATE)
    conversation = prompts.conversation(messages, tools, None, thinking, **options)
    return prompts.chat(conversation, None, None).text


@pytest.mark.parametrize("name", EVERY_FORMAT)
@pytest.mark.parametrize("key", ["content", "reasoning_content"])
def test_a_begun_message_is_cut_where_it_ends_and_read_on_from_there(tmp_path, name, key):
    whole = cases.ANSWER if key == "content" else cases.REASONING
    begun = {"role": "assistant", "reasoning_content": cases.REASONING, key: whole[:4]}
    before, words, after = REFERENCES[name]["answering"].partition(whole[:4])
    with open_published(tmp_path, name) as format:
        thinking = True if name == "Gemma-4" else None  # It reasons only when asked to.
        text = prompt(format, [*QUESTION, begun], cases.TOOLS, thinking, continue_final=True)
        assert text.replace(CUT, "").endswith(before + words)
        assert text.startswith(prompt(format, QUESTION, cases.TOOLS, thinking))
        ids = format.vocabulary.encode_prompt(after)
        end = next((at for at, token in enumerate(ids) if token in format.stop_ids), len(ids))
        events = read(format, ids[: end + 1], text)
    rest = ("", whole[4:]) if key == "content" else (whole[4:], cases.ANSWER)
    assert (joined(events, Reasoning), joined(events, Answer)) == rest


@pytest.fixture(scope="module")
def format(tmp_path_factory):
    template = (
        "{% set local = 1 %}{{ persona }}|{{ enable_thinking }}|"
        "{% for m in messages %}<s>{{ m.content | trim }}</s>{% endfor %}"
        "{% if add_generation_prompt %}<s>{% endif %}"
    )
    files = {"tokenizer.json": byte_tokenizer(["<s>", "</s>"]), "chat_template.jinja": template}
    with open_format(tmp_path_factory.mktemp("options"), files) as format:
        yield format


@pytest.mark.parametrize("mark", ["prefix", "partial"])
def test_a_message_may_itself_ask_to_be_continued(format, mark):
    begun = {"role": "assistant", "content": "It is ", mark: True}
    assert prompt(format, [*QUESTION, begun]).endswith("</s><s>It is ")


def test_sentencepiece_keeps_the_space_before_a_continuation(format, monkeypatch):
    monkeypatch.setattr(format.vocabulary, "strips_first_space", True)
    begun = [*QUESTION, {"role": "assistant", "content": "It is"}]
    continuing = prompt(format, begun, continue_final=True)
    assert joined(read(format, b" Paris", continuing), Answer) == " Paris"
    assert joined(read(format, b" Paris", prompt(format, begun)), Answer) == "Paris"


def test_an_empty_beginning_is_a_new_message(format):
    messages = [*QUESTION, {"role": "assistant", "content": ""}]
    assert prompt(format, messages, continue_final=True) == prompt(format, QUESTION)


@pytest.mark.parametrize(
    ("last", "cause"),
    [
        (QUESTION[0], "only an assistant's message"),
        (cases.calling(cases.CALLS), "without tool calls"),
        ({"role": "assistant", "reasoning_content": "Hm"}, "last message's reasoning_content"),
    ],
)
def test_what_cannot_be_continued_is_refused(format, last, cause):
    with pytest.raises(BadInput, match=cause):
        prompt(format, [*QUESTION, last], continue_final=True)


@pytest.mark.parametrize(
    ("options", "start"),
    [
        ({"persona": "A <s> pirate"}, f"A <{QUOTE}s> pirate||"),
        ({"enable_thinking": False}, "|False|"),
        ({"thinking": True, "enable_thinking": True}, "|True|"),
        ({"reasoning_effort": "none"}, "|False|"),
        ({"preserve_thinking": True, "anything": None}, "||"),
    ],
)
def test_options_reach_the_template(format, options, start):
    assert prompt(format, QUESTION, template_options=options).startswith(start + "<s>")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"personna": "x"}, "no option 'personna'; use one of: enable_thinking, persona, reas"),
        ({"local": 2}, "no option 'local'"),
        ({"messages": []}, "no option 'messages'"),
        ({"add_generation_prompt": False}, "no option 'add_generation_prompt'"),
        ({"enable_thinking": "false"}, "use true or false"),
        ({"enable_thinking": False, "thinking": True}, "contradicts"),
        ({"enable_thinking": False, "reasoning_effort": "low"}, "contradicts"),
        ({"reasoning_effort": "low"}, "no reasoning effort 'low'"),
        ([], "give a mapping"),
    ],
)
def test_an_option_that_would_not_count_is_refused(format, options, cause):
    with pytest.raises(BadInput, match=cause):
        prompt(format, QUESTION, template_options=options)


@pytest.mark.system
@pytest.mark.parametrize(
    ("name", "options", "shown"),
    [
        ("Qwen3.6", {"preserve_thinking": True}, cases.REASONING),
        ("GLM-4.7", {"clear_thinking": False}, cases.REASONING),
        ("gpt-oss", {"model_identity": "You are Ada."}, "You are Ada."),
        ("gpt-oss", {"reasoning_effort": "high"}, "Reasoning: high"),
    ],
)
def test_publishers_own_options_work(tmp_path, name, options, shown):
    question, answer, again = cases.MULTI_TURN
    messages = [question, answer | {"reasoning_content": cases.REASONING}, again]
    with open_published(tmp_path, name) as format:
        assert shown in prompt(format, messages, template_options=options)
        assert shown not in prompt(format, messages)
