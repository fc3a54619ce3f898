from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from lumabri.limits import MAX_SPAN_CONVERSATIONS
from lumabri.peer.compute import conversations
from lumabri.peer.compute.conversations import ConversationStore, StreamStates
from lumabri.rpc.status import Overloaded
from tests.support.swarm import wait_until


def keep(store, owner, number, size_bytes):
    with store.use(owner, {number: size_bytes}) as states:
        states[number] = SimpleNamespace(size_bytes=size_bytes, length=1)


def test_the_least_recently_used_makes_room():
    store, owner = ConversationStore(100, 60), StreamStates("a")
    for number in (1, 2, 3, 1, 4):
        keep(store, owner, number, 30)
    assert list(owner.kept) == [3, 1, 4]


def test_room_is_made_before_a_state_grows():
    store, owner = ConversationStore(100, 60), StreamStates("a")
    keep(store, owner, 1, 40)
    keep(store, owner, 2, 40)
    with store.use(owner, {2: 70}) as states:
        assert (states[2].size_bytes, owner.kept) == (40, {})


def test_a_call_waits_for_room_that_another_call_is_using():
    store, first, second = ConversationStore(100, 60), StreamStates("a"), StreamStates("a")
    with ThreadPoolExecutor() as threads, store.use(first, {1: 60}):
        threads.submit(keep, store, second, 1, 60)
        wait_until(lambda: store._in_use._waiting)
        assert not second.kept
    assert second.kept


def test_a_source_with_many_streams_pushes_out_only_its_own():
    store, modest = ConversationStore(100, 60), StreamStates("a")
    keep(store, modest, 1, 30)
    greedy = [StreamStates("b") for _ in range(20)]
    for owner in greedy:
        keep(store, owner, 1, 35)
    assert modest.kept
    assert [bool(owner.kept) for owner in greedy] == [False] * 18 + [True] * 2


def test_a_newcomer_displaces_idle_conversations_but_not_replies_in_progress(monkeypatch):
    store, owners = ConversationStore(100, 60), [StreamStates(source) for source in "abc"]
    keep(store, owners[0], 1, 60)
    keep(store, owners[1], 1, 30)
    with pytest.raises(Overloaded, match="full of others"):
        keep(store, owners[2], 1, 30)
    assert [bool(owner.kept) for owner in owners] == [True, True, False]
    monkeypatch.setattr(conversations, "_ACTIVE_S", 0)
    keep(store, owners[2], 1, 30)
    assert [bool(owner.kept) for owner in owners] == [False, True, True]


def test_a_source_that_filled_the_budget_makes_way():
    store, greedy = ConversationStore(100, 60), StreamStates("a")
    for number in range(10):
        keep(store, greedy, number, 10)
    keep(store, StreamStates("b"), 1, 30)
    assert list(greedy.kept) == list(range(3, 10))


def test_a_conversation_larger_than_the_budget_is_refused_and_evicts_nobody():
    store, other = ConversationStore(100, 60), StreamStates("a")
    keep(store, other, 1, 30)
    with pytest.raises(Overloaded, match="LUMABRI_SPAN_GB"):
        keep(store, StreamStates("a"), 1, 101)
    assert other.kept


def test_tiny_conversations_are_limited_too():
    store, owner = ConversationStore(100, 60), StreamStates("a")
    for number in range(2 * MAX_SPAN_CONVERSATIONS):
        keep(store, owner, number, 0)
    assert len(owner.kept) == MAX_SPAN_CONVERSATIONS


def test_forgetting_and_failing_give_the_room_back():
    store, first, second = ConversationStore(100, 60), StreamStates("a"), StreamStates("a")
    keep(store, second, 1, 10)
    keep(store, first, 1, 45)
    keep(store, first, 2, 45)
    store.forget(first, [1])
    with pytest.raises(KeyError), store.use(first, {2: 90}):
        raise KeyError
    keep(store, second, 2, 90)
    assert (list(first.kept), list(second.kept)) == ([], [1, 2])
