import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext

import pytest

from lumabri.peer.compute.ram_pool import CallRam, RamPool, answer_each
from lumabri.rpc.status import Overloaded
from tests.support.swarm import wait_until


def fits(pool, source, size_bytes):
    try:
        with pool.take(source, size_bytes, 0):
            return True
    except Overloaded:
        return False


def serve(pool, source, size_bytes):
    with pool.take(source, size_bytes):
        return "served"


def test_no_source_takes_more_than_its_share_however_large_its_claim():
    pool = RamPool(100, 0.5)
    with pool.take("a", 10**9):
        assert not fits(pool, "a", 1)
        with pool.take("b", 30):
            assert [fits(pool, "c", size) for size in (20, 21)] == [True, False]
    assert fits(pool, "a", 50)


def test_small_claims_do_not_starve_a_large_one_that_waits():
    pool = RamPool(100)
    with ThreadPoolExecutor() as threads, ExitStack() as held:
        held.enter_context(pool.take("a", 10))
        large = threads.submit(serve, pool, "b", 100)
        wait_until(lambda: not fits(pool, "c", 1), "the large claim to queue")
        held.close()
        assert large.result(60) == "served"
    assert fits(pool, "c", 100)


def test_a_source_that_waits_for_its_own_share_holds_up_nobody():
    pool = RamPool(100, 0.5)
    with ThreadPoolExecutor() as threads, pool.take("stalled", 50):
        further = threads.submit(serve, pool, "stalled", 50)
        wait_until(lambda: pool._waiting)
        assert fits(pool, "other", 50)
        assert not further.done()
    assert further.result() == "served"


def test_an_error_gives_the_bytes_back():
    pool = RamPool(100)
    with pytest.raises(KeyError), pool.take("a", 100):
        raise KeyError
    assert fits(pool, "b", 100)


def test_a_call_with_no_room_for_its_reply_keeps_none_for_its_request(monkeypatch):
    monkeypatch.setattr("lumabri.peer.compute.ram_pool._REPLY_PATIENCE_S", 0)
    ram = CallRam(400)
    with ram.for_messages("a", 10, 50), pytest.raises(Overloaded):
        ram.for_messages("a", 10, 1)
    with ram.for_messages("a", 50, 50):
        assert not fits(ram._requests, "a", 1)


def test_a_stream_that_waits_holds_no_message():
    class Message:
        def __init__(self, *_):
            alive.add(self)

    def requests():
        for _ in range(3):
            counts.append(len(alive))
            yield Message()

    alive, counts = weakref.WeakSet(), []
    replies = answer_each(requests(), lambda _: nullcontext(), Message)
    assert list(map(type, replies)) == [Message] * 3
    assert counts == [0, 0, 0]
