"""The queue's order, seen by an `Experts` that runs each pass only when the test lets it."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from lumabri.engine.seams import ExpertCall
from lumabri.errors import BadInput
from lumabri.limits import MAX_ROWS_PER_CALL, MAX_WAITING_CALLS_PER_CHATTER, MAX_WAITING_ROWS
from lumabri.peer.compute.batcher import TURN_ROWS, Batcher
from lumabri.rpc.status import Overloaded
from tests.support.swarm import wait_until

OVERFLOWS = 255


class Bench:
    """A row is one byte, a mark, and its sum is that mark."""

    def __init__(self, pool):
        self.batcher, self.passes = Batcher(self), []
        self.go, self._pool = threading.Event(), pool

    def start(self, call):
        self.passes.append(call.rows[:, 0].tolist())
        assert self.go.wait(60)
        if OVERFLOWS in call.rows:
            raise BadInput("overflow")
        return lambda: call.rows.astype(np.int64)

    def present(self):
        return len(self.passes) + sum(map(len, list(self.batcher._queues.values())))

    def submit(self, chatter, mark, layer=0, rows=1):
        before = self.present()
        future = self._pool.submit(self.batcher.run, chatter, call(mark, layer, rows))
        wait_until(lambda: self.present() > before)
        return future

    def finish(self, futures):
        self.go.set()
        return [future.result().result[:, 0].tolist() for future in futures]


def call(mark, layer=0, rows=1):
    marks = np.full((rows, 1), mark, np.uint8)
    return ExpertCall(layer, marks, np.zeros((rows, 1), np.int32), np.ones((rows, 1), np.float32))


@pytest.fixture
def bench():
    with ThreadPoolExecutor(64) as pool:
        yield (bench := Bench(pool))
        bench.go.set()


def test_waiting_rows_of_one_layer_share_a_pass_and_each_gets_its_own(bench):
    futures = [
        bench.submit("a", 1),
        bench.submit("b", 2, rows=2),
        bench.submit("c", 3, layer=1),
        bench.submit("d", 4),
    ]
    assert bench.finish(futures) == [[1], [2, 2], [3], [4]]
    assert bench.passes == [[1], [2, 2, 4], [3]]
    assert futures[2].result().queue_s > 0


def test_a_chatter_with_many_calls_gets_one_turn_in_each_round(bench):
    futures = [bench.submit("greedy", mark, layer=mark) for mark in (1, 2, 3, 4)]
    bench.finish([*futures, bench.submit("modest", 9, layer=9)])
    assert bench.passes == [[1], [2], [9], [3], [4]]


def test_a_long_prompt_lets_others_in_between_its_pieces(bench):
    futures = [
        bench.submit("a", 1),
        bench.submit("prompt", 2, layer=2, rows=3 * TURN_ROWS),
        bench.submit("reply", 3, layer=3),
    ]
    assert bench.finish(futures)[1] == [2] * 3 * TURN_ROWS
    assert [rows[0] for rows in bench.passes] == [1, 2, 3, 2, 2]


def test_a_prompt_is_not_cut_where_each_piece_would_read_the_experts_again(bench):
    bench.batcher = Batcher(bench, from_disk=True)
    bench.finish([bench.submit("a", 1), bench.submit("prompt", 2, layer=2, rows=3 * TURN_ROWS)])
    assert [len(rows) for rows in bench.passes] == [1, 3 * TURN_ROWS]


def test_a_lone_chatter_has_its_prompt_run_in_one_pass(bench):
    bench.finish([bench.submit("a", 1, rows=3 * TURN_ROWS)])
    assert len(bench.passes) == 1


def test_one_overflow_does_not_fail_the_calls_merged_with_it(bench):
    first, bad, good = bench.submit("a", 1), bench.submit("b", OVERFLOWS), bench.submit("c", 3)
    assert bench.finish([first, good]) == [[1], [3]]
    assert isinstance(bad.exception(), BadInput)


@pytest.mark.parametrize(
    ("calls", "rows"),
    [
        (MAX_WAITING_CALLS_PER_CHATTER, 1),
        (MAX_WAITING_ROWS // 2 // MAX_ROWS_PER_CALL, MAX_ROWS_PER_CALL),
    ],
)
def test_a_greedy_chatter_is_refused_at_once_and_others_are_not(bench, calls, rows):
    futures = [bench.submit("greedy", 1, rows=rows) for _ in range(calls)]
    with pytest.raises(Overloaded):
        bench.batcher.run("greedy", call(1))
    assert bench.finish([*futures, bench.submit("other", 2)])[-1] == [2]
    assert bench.batcher.run("greedy", call(3)).result == 3


def test_a_full_queue_refuses_everybody(bench):
    count = MAX_WAITING_ROWS // MAX_ROWS_PER_CALL
    futures = [bench.submit(n, 1, rows=MAX_ROWS_PER_CALL) for n in range(count)]
    with pytest.raises(Overloaded):
        bench.batcher.run("late", call(1))
    bench.finish(futures)
