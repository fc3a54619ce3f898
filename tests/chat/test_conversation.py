from types import SimpleNamespace

from lumabri.chat.conversation import Conversation
from lumabri.chat.voice import Outcome

TURNS = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]


def test_turns_dropped_for_a_question_return_if_it_is_abandoned():
    conversation = Conversation.of(TURNS)
    conversation.ask("a paste that fills the context")
    silence = {"role": "assistant", "content": ""}
    conversation.answer(Outcome(silence, "cancelled", 0, 0, {}, SimpleNamespace(dropped=2)))
    assert conversation.ask("c") == [*TURNS, {"role": "user", "content": "c"}]


def test_a_last_question_survives_loading_and_saving():
    messages = [{"role": "system", "content": "s"}, *TURNS, {"role": "user", "content": "c"}]
    assert Conversation.of(messages).messages() == messages


def test_with_no_question_nothing_is_taken_back():
    conversation = Conversation.of(TURNS[1:])
    assert conversation.take_back() is None
    assert conversation.messages() == TURNS[1:]
