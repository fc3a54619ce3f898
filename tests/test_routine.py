import math
import queue
import threading

import pytest

from lumabri import routine as module
from lumabri.errors import BadInput, Unavailable
from lumabri.routine import Routine

PATIENCE_S = 60


class Script:
    """A step that says when it begins, and then returns or raises what the test hands it."""

    def __init__(self):
        self.begun, self.results = queue.Queue(), queue.Queue()
        self.ended = threading.Event()

    def __call__(self):
        self.begun.put(None)
        result = self.results.get(timeout=PATIENCE_S)
        if isinstance(result, Exception):
            raise result
        return result

    def await_step(self):
        self.begun.get(timeout=PATIENCE_S)

    def play(self, *results):
        for result in results:
            self.await_step()
            self.results.put(result)


@pytest.fixture
def script():
    return Script()


@pytest.fixture
def routine(script, monkeypatch):
    monkeypatch.setattr(module, "LOOK_S", 0.001)
    routine = Routine("test")
    routine.start(script, at_end=script.ended.set)
    yield routine
    script.results.put(None)
    routine.stop(wait=True)


def test_a_step_chooses_the_pause_that_follows_it(routine, script, monkeypatch):
    script.play(None)
    script.await_step()
    monkeypatch.setattr(module, "LOOK_S", 1e6)
    script.results.put(0)
    script.play(0.001, math.inf)
    with pytest.raises(queue.Empty):
        script.begun.get(timeout=0.1)
    routine.wake()
    script.await_step()


def test_a_wake_during_a_step_brings_another(routine, script):
    script.await_step()
    routine.wake()
    script.results.put(math.inf)
    script.await_step()


def test_stop_waits_for_the_step_only_if_asked(routine, script):
    script.await_step()
    routine.stop()
    routine.stop(wait=True, timeout_s=0.01)
    assert routine.stopped
    assert not script.ended.is_set()
    threading.Timer(0.05, script.results.put, [math.inf]).start()
    routine.stop(wait=True)
    assert script.ended.is_set()
    assert script.begun.empty()


def test_a_step_may_stop_its_own_routine():
    routine, ended = Routine("test"), threading.Event()
    routine.start(lambda: routine.stop(wait=True), at_end=ended.set)
    assert ended.wait(PATIENCE_S)
    routine.check()


def test_a_routine_that_is_stopped_first_takes_no_step(script):
    routine = Routine("test")
    routine.stop(wait=True)
    routine.start(script, at_end=script.ended.set)
    assert script.ended.wait(PATIENCE_S)
    assert script.begun.empty()


def test_an_outage_is_told_once_and_again_when_it_returns(routine, script, caplog):
    script.play(Unavailable("no tracker"), Unavailable("no tracker"), 0, Unavailable("no tracker"))
    script.await_step()
    assert caplog.messages == ["no tracker (still trying)"] * 2


@pytest.mark.parametrize(("error", "logged"), [(BadInput("wrong"), 0), (KeyError("bug"), 1)])
def test_any_other_error_ends_the_steps(routine, script, caplog, error, logged):
    script.play(error)
    routine.stop(wait=True)
    with pytest.raises(type(error)):
        routine.check()
    assert script.begun.empty()
    assert len(caplog.records) == logged
