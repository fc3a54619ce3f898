from types import SimpleNamespace

from lumabri.chat.models import FinishedReply
from lumabri.chat.transcript import Transcript

TURNS = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]


def test_turns_dropped_for_a_question_return_if_it_is_abandoned():
    transcript = Transcript.of(TURNS)
    transcript.ask("a paste that fills the context")
    silence = {"role": "assistant", "content": ""}
    transcript.answer(FinishedReply(silence, "cancelled", 0, 0, {}, SimpleNamespace(dropped=2)))
    assert transcript.ask("c") == [*TURNS, {"role": "user", "content": "c"}]


def test_a_last_question_survives_loading_and_saving():
    messages = [{"role": "system", "content": "s"}, *TURNS, {"role": "user", "content": "c"}]
    assert Transcript.of(messages).messages() == messages


def test_with_no_question_nothing_is_taken_back():
    transcript = Transcript.of(TURNS[1:])
    assert transcript.take_back() is None
    assert transcript.messages() == TURNS[1:]
