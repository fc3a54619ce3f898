"""The conformance suite of the Layers seam.

Subclass `LayersSuite` with two fixtures: `pack`, and `layers`, which runs all of that pack's
layers. The reference is one call on this machine, from a fresh state.
"""

import itertools
import threading
from contextlib import ExitStack, closing, contextmanager, suppress

import numpy as np
import pytest

from lumabri.engine.run.experts import LocalExperts
from lumabri.engine.run.layers import LocalLayers
from lumabri.engine.seams import EXACT_REWIND, Abandoned, Feed, Review, between_layers
from tests.support.swarm import wait_until


def text(length, seed=0):
    return np.random.default_rng(seed).integers(0, 256, length).tolist()


def bits(carry, start=0, stop=None):
    return {
        name: (array.dtype, array[start:stop].shape, array[start:stop].tobytes())
        for name, array in carry.items()
    }


@contextmanager
def abandoning_after(looks):
    counter = itertools.count()

    def check_in():
        if next(counter) >= looks:
            raise Abandoned

    before = between_layers.set(check_in)
    try:
        yield
    finally:
        between_layers.reset(before)


class Bench:
    def __init__(self, pack, layers, stack):
        self.layers, self._stack, self._woken = layers, stack, threading.Event()
        self.layer_count = pack.layer_count
        self._ends, self._reference = pack.ends(), LocalLayers(pack, LocalExperts(pack))

    def embed(self, ids):
        return self._ends.embed(np.array(ids, np.int32))

    def keep(self, state):
        return self._stack.enter_context(closing(state))

    def open(self):
        return self.keep(self.layers.open())

    def expect(self, ids, start):
        feeds = [Feed(self._reference.open(), len(ids))]
        return bits(self._reference.run(self.embed(ids), feeds), start)

    def start(self, carry, feeds):
        return self.layers.start(carry, feeds, self._woken.set)

    def wait(self, pending):
        while (carry := pending()) is None:
            assert self._woken.wait(60)
            self._woken.clear()
        return carry

    def run(self, carry, feeds):
        return self.wait(self.start(carry, feeds))

    def finish(self, state, ids):
        """Feed what the state has not seen of `ids`, and check the result."""
        assert self.layers.prepare()
        start = state.length
        carry = self.run(self.embed(ids[start:]), [Feed(state, len(ids) - start)])
        assert state.length == len(ids)
        assert bits(carry) == self.expect(ids, start)
        return state


class LayersSuite:
    has_peers = False

    @pytest.fixture
    def bench(self, pack, layers):
        with ExitStack() as stack:
            yield Bench(pack, layers, stack)

    def test_any_cut_into_calls_gives_the_same_bits(self, bench):
        ids, state = text(100), bench.open()
        for stop in (1, 2, 19, 99, 100):
            bench.finish(state, ids[:stop])

    def test_conversations_in_one_call_do_not_affect_each_other(self, bench):
        texts = [text(30, 1), text(1, 2), text(75, 3)]
        states = [bench.finish(bench.open(), texts[0][:28]), bench.open(), bench.open()]
        starts = [state.length for state in states]
        rests = [ids[start:] for ids, start in zip(texts, starts, strict=True)]
        feeds = [Feed(state, len(rest)) for state, rest in zip(states, rests, strict=True)]
        carry, row = bench.run(bench.embed([i for r in rests for i in r]), feeds), 0
        for ids, start, rest in zip(texts, starts, rests, strict=True):
            assert bits(carry, row, row := row + len(rest)) == bench.expect(ids, start)

    def test_several_passes_may_be_in_flight_even_over_one_state(self, bench):
        ids, other, state, second = text(150), text(7, 1), bench.open(), bench.open()
        pending = [
            bench.start(bench.embed(ids[:70]), [Feed(state, 70)]),
            bench.start(bench.embed(other), [Feed(second, 7)]),
            bench.start(bench.embed(ids[70:]), [Feed(state, 80)]),
        ]
        assert (state.length, second.length) == (150, 7)
        expected = [bench.expect(ids[:70], 0), bench.expect(other, 0), bench.expect(ids, 70)]
        assert [bits(bench.wait(each)) for each in pending] == expected

    def test_a_rewind_withdraws_the_rows_in_flight(self, bench):
        ids, other = text(40), text(3, 1)
        state, second = bench.finish(bench.open(), ids[:30]), bench.open()
        first = bench.start(bench.embed(ids[30:33]), [Feed(state, 3)])
        shared = bench.start(bench.embed(ids[33:35] + other), [Feed(state, 2), Feed(second, 3)])
        alone = bench.start(bench.embed(ids[35:]), [Feed(state, 5)])
        assert bits(bench.wait(first)) == bench.expect(ids[:33], 30)
        state.rewind(32)
        ids = ids[:32] + text(4, 2)
        again = bench.start(bench.embed(ids[32:]), [Feed(state, 4)])
        assert bits(bench.wait(shared), 2) == bench.expect(other, 0)
        bench.wait(alone)
        assert bits(bench.wait(again)) == bench.expect(ids, 32)

    def test_every_position_comes_to_be_checked(self, bench):
        state = bench.finish(bench.open(), text(9))
        wait_until(lambda: bench.layers.review(state, hurry=True) == Review(checked=9))

    def test_a_short_rewind_is_exact(self, bench):
        ids = text(60)
        state = bench.finish(bench.open(), ids)
        for length in (59, 60 - EXACT_REWIND):
            state.rewind(length)
            assert state.length == length
            bench.finish(state, ids := ids[:length] + text(60 - length, length))

    @pytest.mark.parametrize("length", [0, 5])
    def test_a_deep_rewind_may_forget_more(self, bench, length):
        ids = text(200)
        state = bench.finish(bench.open(), ids)
        state.rewind(length)
        assert state.length <= length
        bench.finish(state, ids[:length] + text(3, 1))

    def test_a_rewind_past_the_end_does_nothing(self, bench):
        state = bench.finish(bench.open(), text(9)[:5])
        state.rewind(8)
        assert state.length == 5
        bench.finish(state, text(9))

    def test_a_fork_is_independent_of_whatever_happens_to_its_source(self, bench):
        ids = text(50)
        trunk = bench.finish(bench.open(), ids)
        near, far = bench.keep(trunk.fork(45)), bench.keep(trunk.fork(3))
        twig = bench.keep(near.fork(99))
        assert near.length == twig.length == 45
        assert far.length <= 3
        trunk.rewind(40)
        bench.finish(trunk, ids[:40] + text(9, 1))
        trunk.close()
        bench.finish(near, ids[:45] + text(4, 2))
        bench.finish(far, ids[:3] + text(4, 3))
        bench.finish(twig, ids)

    def test_a_state_outlives_a_pass_that_is_abandoned_at_any_point(self, bench):
        ids = text(65)
        for looks in range(bench.layer_count + 2):
            long, short = (bench.finish(bench.open(), ids[:40]) for _ in range(2))
            carry = bench.embed(ids[40:60] + ids[40:43])
            with suppress(Abandoned), abandoning_after(looks):
                bench.run(carry, [Feed(long, 20), Feed(short, 3)])
                break
            for state in (long, short):
                bench.layers.recover(state)
                assert state.length == 40 or (state.length < 40 and self.has_peers)
                bench.finish(state, ids)
        assert looks

    def test_the_caller_keeps_its_arrays(self, bench):
        ids, state = text(24), bench.open()
        given = bench.embed(ids[:20])
        bench.run(given, [Feed(state, 20)])
        assert bits(given) == bits(bench.embed(ids[:20]))
        for array in given.values():
            array[...] = 0
        state.rewind(2)
        bench.finish(state, ids)
