from types import SimpleNamespace

import pytest

from lumabri.limits import MAX_SPAN_CONVERSATIONS
from lumabri.peer.compute.conversations import ConversationStore, StreamStates
from lumabri.rpc.status import Overloaded


def keep(conversations, owner, number, size_bytes):
    conversations.keep(owner, {number: SimpleNamespace(size_bytes=size_bytes)})


def test_the_least_recently_used_makes_room():
    conversations, owner = ConversationStore(100, 60), StreamStates("a")
    for number in (1, 2, 3, 1, 4):
        keep(conversations, owner, number, 30)
    assert list(owner.kept) == [3, 1, 4]


def test_a_source_with_many_streams_pushes_out_only_its_own():
    conversations, modest = ConversationStore(100, 60), StreamStates("a")
    keep(conversations, modest, 1, 30)
    greedy = [StreamStates("b") for _ in range(20)]
    for owner in greedy:
        keep(conversations, owner, 1, 35)
    assert modest.kept
    assert [bool(owner.kept) for owner in greedy] == [False] * 18 + [True] * 2


def test_a_conversation_larger_than_the_budget_is_refused_and_evicts_nobody():
    conversations, other = ConversationStore(100, 60), StreamStates("a")
    keep(conversations, other, 1, 30)
    with pytest.raises(Overloaded, match="LUMABRI_SPAN_GB"):
        keep(conversations, StreamStates("b"), 1, 101)
    assert other.kept


def test_empty_conversations_are_limited_too():
    conversations, owner = ConversationStore(100, 60), StreamStates("a")
    for number in range(2 * MAX_SPAN_CONVERSATIONS):
        keep(conversations, owner, number, 0)
    assert len(owner.kept) == MAX_SPAN_CONVERSATIONS


def test_forgetting_gives_the_room_back():
    conversations, first, second = ConversationStore(100, 60), StreamStates("a"), StreamStates("a")
    keep(conversations, second, 1, 10)
    keep(conversations, first, 1, 90)
    conversations.forget(first)
    keep(conversations, second, 2, 90)
    assert list(second.kept) == [1, 2]
