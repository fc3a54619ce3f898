from types import SimpleNamespace

import pytest

from lumabri.limits import MAX_SPAN_CONVERSATIONS
from lumabri.peer.compute.conversations import Conversations, Locker
from lumabri.rpc.status import Overloaded


def keep(conversations, locker, number, size_bytes):
    conversations.keep(locker, {number: SimpleNamespace(size_bytes=size_bytes)})


def test_the_least_recently_used_makes_room():
    conversations, locker = Conversations(100, 60), Locker("a")
    for number in (1, 2, 3, 1, 4):
        keep(conversations, locker, number, 30)
    assert list(locker.kept) == [3, 1, 4]


def test_a_source_with_many_streams_pushes_out_only_its_own():
    conversations, modest = Conversations(100, 60), Locker("a")
    keep(conversations, modest, 1, 30)
    greedy = [Locker("b") for _ in range(20)]
    for locker in greedy:
        keep(conversations, locker, 1, 35)
    assert modest.kept
    assert [bool(locker.kept) for locker in greedy] == [False] * 18 + [True] * 2


def test_a_conversation_larger_than_the_budget_is_refused_and_evicts_nobody():
    conversations, other = Conversations(100, 60), Locker("a")
    keep(conversations, other, 1, 30)
    with pytest.raises(Overloaded, match="LUMABRI_SPAN_GB"):
        keep(conversations, Locker("b"), 1, 101)
    assert other.kept


def test_empty_conversations_are_limited_too():
    conversations, locker = Conversations(100, 60), Locker("a")
    for number in range(2 * MAX_SPAN_CONVERSATIONS):
        keep(conversations, locker, number, 0)
    assert len(locker.kept) == MAX_SPAN_CONVERSATIONS


def test_forgetting_gives_the_room_back():
    conversations, first, second = Conversations(100, 60), Locker("a"), Locker("a")
    keep(conversations, second, 1, 10)
    keep(conversations, first, 1, 90)
    conversations.forget(first)
    keep(conversations, second, 2, 90)
    assert list(second.kept) == [1, 2]
